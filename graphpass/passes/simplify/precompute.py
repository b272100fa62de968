"""This module computes the results that folding stores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.graph.constants import Array, constant_tensor
from graphpass.graph.walk import is_read_only_by, operands
from graphpass.runtime.evaluate import evaluate
from graphpass.shapes.analysis import Facts


def precompute(nodes: Sequence[ir.Node], facts: Facts, opset: int) -> dict[ir.Node, list[Array]]:
    """Return the results of those nodes that something else reads.

    A node that fails is left out. It then fails at run time, or is never reached.
    """
    members, known = set(nodes), _constants(nodes)
    last = [node for node in nodes if not is_read_only_by(node, members)]
    if not last:
        return {}
    try:
        known |= evaluate(nodes, known, _results(last, facts), opset)
    except RunError:
        last = [node for node in nodes if _add_results(node, known, known, facts, opset)]
    return {node: [known[value] for value in node.outputs] for node in last}


def _constants(nodes: Iterable[ir.Node]) -> dict[ir.Value, Array]:
    tensors = {value: constant_tensor(value) for node in nodes for value in operands(node)}
    return {value: tensor.numpy() for value, tensor in tensors.items() if tensor is not None}


def _results(nodes: Iterable[ir.Node], facts: Facts) -> dict[ir.Value, ir.DataType | None]:
    return {value: facts[value].dtype for node in nodes for value in node.outputs}


def _add_results(
    node: ir.Node,
    known: Mapping[ir.Value, Array],
    results: dict[ir.Value, Array],
    facts: Facts,
    opset: int,
) -> bool:
    """Run one node on its own, and tell whether that worked."""
    if not all(value in known for value in operands(node)):
        return False
    inputs = {value: known[value] for value in operands(node)}
    try:
        results.update(evaluate([node], inputs, _results([node], facts), opset))
    except RunError:
        return False
    return True
