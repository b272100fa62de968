"""The steer pass."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_tensor
from graphpass.graph.edit import remove_orphans, replace_node
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, operands, users
from graphpass.ops.purity import is_pure
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.base import Context, Pass
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import constant_target

_SUM_BROADCASTS_SINCE = 8
_SPLIT_BY_INPUT_SINCE = 13
_MIN_UNSTACKED = 4


@dataclass(frozen=True)
class Steer(Pass):
    """Keep onnxruntime from its slow fusions: SkipLayerNormalization, and Gathers into Squeezes."""

    def run(self, context: Context) -> None:
        for scope in context.scopes():
            for node in scope.graph if scope.opset >= _SUM_BROADCASTS_SINCE else ():
                if _is_residual(node, context.facts) and _feeds_layer_norm(node):
                    node.op_type = "Sum"
                    context.count("residual adds disguised")
            if scope.opset >= _SPLIT_BY_INPUT_SINCE:
                context.count("gathers made one split", _unstack(scope, context.facts))


def _is_residual(node: ir.Node, facts: Facts) -> bool:
    is_add = standard_op(node) == "Add" and facts[node.outputs[0]].dtype == ir.DataType.FLOAT
    return is_add and all(constant_tensor(value) is None for value in operands(node))


def _feeds_layer_norm(add: ir.Node) -> bool:
    """Whole, or in the plain ops that onnxruntime puts together."""
    readers = {standard_op(user) for user in users(add.outputs[0])}
    return "LayerNormalization" in readers or {"ReduceMean", "Sub"} <= readers


def _unstack(scope: Scope, facts: Facts) -> int:
    """Gathers of every row of a tensor become one Split, which needs no Squeeze after it."""
    picks: dict[ir.Value, dict[int, ir.Node]] = defaultdict(dict)
    for node in scope.graph:
        if standard_op(node) == "Gather" and attribute(node, "axis", 0) == 0:
            pick = facts[operand(node, 1)]
            if pick.rank == 0 and pick.ints is not None:
                picks[operand(node, 0)].setdefault(pick.ints[0], node)
    replaced = 0
    for gathers in picks.values():
        first = next(iter(gathers.values()))
        source = operand(first, 0)
        count, *row = facts[source].shape or (0,)
        if len(gathers) < _MIN_UNSTACKED or not row or sorted(gathers) != list(range(len(gathers))):
            continue
        target = constant_target((count * row[0], *row[1:]))
        if target is None or count != len(gathers):
            continue
        builder = Builder(scope, before=first)
        flat = builder.op("Reshape", source, builder.ints(target))
        if isinstance(row[0], int):
            sizes = builder.ints([row[0]] * len(gathers))
        else:
            sizes = builder.op("Expand", builder.dim(source, 1), builder.ints([len(gathers)]))
        for index, piece in enumerate(builder.split_by(flat, 0, sizes, len(gathers))):
            facts.assume(piece, facts[gathers[index].outputs[0]])
            former = operands(gathers[index])
            replace_node(scope, gathers[index], [piece])
            remove_orphans(former, is_pure)
        replaced += len(gathers)
    return replaced
