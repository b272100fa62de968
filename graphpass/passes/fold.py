"""The fold pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.graph.builder import Builder
from graphpass.graph.constants import Array, constant_tensor
from graphpass.graph.edit import remove_nodes, replace_node
from graphpass.graph.inline import inline_branch
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_read_only_by, is_used, operand, operands, users
from graphpass.ops.purity import is_pure
from graphpass.ops.standard import QUANTIZATION_MARKERS, attribute, standard_op
from graphpass.passes.base import Context, Pass, option
from graphpass.runtime.evaluate import EXCHANGEABLE_DTYPES, evaluate
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import static_size

DEFAULT_MAX_GROWTH = 512 * 1024

_GROWTH = "graphpass.fold_growth"
_NODE_SHARE = 8
"""One node may use this fraction of the cap, so that it cannot starve the rest."""
_FREE_BYTES = 64
"""A result of this size takes no more room than the node that computes it."""


@dataclass(frozen=True)
class Fold(Pass):
    """Compute what does not depend on the inputs, and take the branch of a constant If."""

    max_growth: int = option(DEFAULT_MAX_GROWTH, "bytes by which folding may enlarge the model")

    def run(self, context: Context) -> None:
        for scope in context.scopes():
            _resolve_branches(context, scope)
            _lift_constants(context, scope)
            _fold_tracked(context, scope)
            nodes = self._plan(context, scope)
            for node, results in _evaluate(nodes, scope.opset).items():
                _replace_with_constants(scope, node, results)
                context.count("nodes folded")
            for node in reversed(nodes):
                if node.graph is not None and not any(map(is_used, node.outputs)):
                    remove_nodes(scope.graph, [node])
                    context.count("nodes folded")

    def _plan(self, context: Context, scope: Scope) -> list[ir.Node]:
        """The nodes to compute. Sizes are settled first, so nothing huge is ever built."""
        planned: dict[ir.Node, None] = {}
        grown = context.model.meta.get(_GROWTH, 0)
        for node in scope.graph:
            inputs = operands(node)
            if not _is_foldable(node) or not all(
                value.producer() in planned or constant_tensor(value) is not None
                for value in inputs
            ):
                continue
            sizes = {value: _bytes(context.facts, value) for value in (*inputs, *node.outputs)}
            if None in sizes.values():
                continue
            freed = {v for v in inputs if not v.is_graph_output() and set(users(v)) == {node}}
            growth = sum(sizes[v] or 0 for v in node.outputs) - sum(sizes[v] or 0 for v in freed)
            if growth > _FREE_BYTES:
                if growth > min(self.max_growth // _NODE_SHARE, self.max_growth - grown):
                    continue
                grown += growth
            planned[node] = None
        context.model.meta[_GROWTH] = grown
        return list(planned)


def _is_foldable(node: ir.Node) -> bool:
    if not is_pure(node) or node.op_type == "Constant" or node.op_type in QUANTIZATION_MARKERS:
        return False
    # A constant output needs a node to carry its name.
    if node.op_type == "Identity" and node.outputs[0].is_graph_output():
        return False
    return all(value.name for value in node.outputs) and any(map(is_used, node.outputs))


def _bytes(facts: Facts, value: ir.Value) -> int | None:
    fact = facts[value]
    size = static_size(fact.shape)
    if size is None or fact.dtype not in EXCHANGEABLE_DTYPES:
        return None
    return size * int(fact.dtype.itemsize)


def _resolve_branches(context: Context, scope: Scope) -> None:
    for node in list(scope.graph):
        if standard_op(node) == "If":
            condition = context.facts[operand(node, 0)].ints
            if condition is not None and len(condition) == 1:
                taken = attribute(node, "then_branch" if condition[0] else "else_branch")
                inline_branch(scope, node, taken)
                context.count("branches taken")


def _lift_constants(context: Context, scope: Scope) -> None:
    if scope.in_function:
        return
    for node in scope.graph:
        if standard_op(node) == "Constant" and not node.outputs[0].is_graph_output():
            tensor = constant_tensor(node.outputs[0])
            if tensor is not None:
                replace_node(scope, node, [Builder(scope).constant(tensor)])
                context.count("constants lifted")


def _fold_tracked(context: Context, scope: Scope) -> None:
    """Fold what shape analysis has computed, whether or not its inputs are constant."""
    for node in scope.graph:
        if len(node.outputs) == 1 and _is_foldable(node):
            fact = context.facts[node.outputs[0]]
            if fact.ints is not None and fact.dtype is not None:
                array = np.array(fact.ints, fact.dtype.numpy())
                _replace_with_constants(scope, node, [array if fact.rank else array.reshape(())])
                context.count("nodes folded")


def _replace_with_constants(scope: Scope, node: ir.Node, results: Sequence[Array]) -> None:
    builder = Builder(scope, before=node)
    replace_node(scope, node, [builder.constant(array) for array in results])


def _evaluate(nodes: Sequence[ir.Node], opset: int) -> dict[ir.Node, list[Array]]:
    """The results of those nodes that something else reads."""
    if not nodes:
        return {}
    members = set(nodes)
    known = {
        value: tensor.numpy()
        for node in nodes
        for value in operands(node)
        if (tensor := constant_tensor(value)) is not None
    }
    last = [node for node in nodes if not is_read_only_by(node, members)]
    wanted = [value for node in last for value in node.outputs]
    try:
        known.update(zip(wanted, evaluate(nodes, known, wanted, opset), strict=True))
    except RunError:
        last = _evaluate_each(nodes, known, opset)
    return {node: [known[value] for value in node.outputs] for node in last}


def _evaluate_each(
    nodes: Sequence[ir.Node], known: dict[ir.Value, Array], opset: int
) -> list[ir.Node]:
    """Add to `known` all that runs. A node that fails is left to fail, or never to be reached."""
    done = []
    for node in nodes:
        if all(value in known for value in operands(node)):
            inputs = {value: known[value] for value in operands(node)}
            try:
                results = evaluate([node], inputs, node.outputs, opset)
            except RunError:
                continue
            known.update(zip(node.outputs, results, strict=True))
            done.append(node)
    return done
