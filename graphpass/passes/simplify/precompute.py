"""This module computes the results that folding stores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.graph.constants import Array, constant_tensor
from graphpass.graph.walk import is_read_only_by, operand, operands
from graphpass.runtime.evaluate import evaluate
from graphpass.shapes.analysis import Facts

_HALF = np.finfo(np.float16)
_MAX_SETTINGS = 64
"""A longer tensor is taken for weights, in which a tiny item is lost among the others."""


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


def beyond_float16(
    nodes: Sequence[ir.Node], results: Mapping[ir.Node, list[Array]], facts: Facts, opset: int
) -> list[ir.Node]:
    """Return the nodes whose results are not what they would be if float16 were float32.

    onnxruntime carries most float16 values in float32 from one op to the next. There a result may
    lie outside float16's range, but once stored it would be Inf or 0.
    """
    if ir.DataType.FLOAT16 not in _results(nodes, facts).values():
        return []
    wide = _constants(nodes)
    for node in nodes:
        inputs = {value: _widened(wide[value]) for value in operands(node) if value in wide}
        is_narrowing = (
            node.op_type == "Cast" and facts[node.outputs[0]].dtype == ir.DataType.FLOAT16
        )
        if is_narrowing and inputs:
            with np.errstate(over="ignore"):
                wide[node.outputs[0]] = inputs[operand(node, 0)].astype(np.float32)
        else:
            _add_results(node, inputs, wide, facts, opset)
    return [
        node
        for node, arrays in results.items()
        for value, array in zip(node.outputs, arrays, strict=True)
        if value in wide and not _is_rounding_of(array, wide[value])
    ]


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


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _is_rounding_of(stored: Array, wide: Array) -> bool:
    floor = float(_HALF.smallest_subnormal) if stored.size > _MAX_SETTINGS else 0.0
    stored, wide = stored.astype(np.float64), wide.astype(np.float64)
    if floor and np.abs(wide).max() < _HALF.smallest_normal:
        floor = 0.0
    if stored.shape != wide.shape:
        return False
    return np.allclose(stored, wide, rtol=2 * float(_HALF.eps), atol=floor, equal_nan=True)
