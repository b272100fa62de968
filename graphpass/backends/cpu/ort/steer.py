"""The steer pass rewrites what onnxruntime's optimizer would make slower.

It would merge a residual Add into SkipLayerNormalization, which is slower than the two apart:

    sum = Add (x, skip)                ->    sum = Sum (x, skip)
    y = LayerNormalization (sum, g)          y = LayerNormalization (sum, g)

It would turn the Gathers of all rows of a tensor into a Split with a Squeeze for each piece:

    a = Gather (x, 0)                  ->    flat = Reshape (x, [4 * n, m])
    ...                                      a, b, c, d = Split (flat, [n, n, n, n])
    d = Gather (x, 3)
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_tensor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, operands, users
from graphpass.ops import versions
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.base import Context, Pass
from graphpass.passes.rewrite import replace_and_prune
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import constant_target

_MIN_UNSTACKED = 4


@dataclass(frozen=True)
class Steer(Pass):
    """Keep onnxruntime from its slow fusions: SkipLayerNormalization, and Gathers into Squeezes."""

    def run(self, context: Context) -> None:
        for scope in context.scopes():
            if scope.opset >= versions.SUM_BROADCASTS:
                context.count("residual adds disguised", _disguise_residuals(scope, context.facts))
            if scope.opset >= versions.SPLIT_BY_INPUT:
                context.count("gathers made one split", _unstack(scope, context.facts))


def _disguise_residuals(scope: Scope, facts: Facts) -> int:
    residuals = [n for n in scope.graph if _is_residual(n, facts) and _feeds_layer_norm(n)]
    for node in residuals:
        node.op_type = "Sum"
    return len(residuals)


def _is_residual(node: ir.Node, facts: Facts) -> bool:
    is_add = standard_op(node) == "Add" and facts[node.outputs[0]].dtype == ir.DataType.FLOAT
    return is_add and all(constant_tensor(value) is None for value in operands(node))


def _feeds_layer_norm(add: ir.Node) -> bool:
    """Whether a layer norm reads it, whole or in the plain ops that onnxruntime puts together."""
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
            replace_and_prune(scope, gathers[index], [piece])
        replaced += len(gathers)
    return replaced
