"""A chain of ops that only move or convert elements is often one such op, or none."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphpass.graph.constants import constant_tensor
from graphpass.graph.walk import flattened, operand, operands, sole_user
from graphpass.ops import versions
from graphpass.ops.axes import permutation
from graphpass.ops.kinds import RESHAPES
from graphpass.ops.slices import AxisSlice, slices_of
from graphpass.ops.standard import attribute, constant_ints, from_first, produced_by, standard_op
from graphpass.passes.base import Context, Pass
from graphpass.passes.rewrite import Rewrite, Rewriter, apply_rules, single_use_producer
from graphpass.passes.simplify.transposes import cancel_transposes, moves_only_unit_axes
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import constant_target, is_positive

_MIN_STACKED = 3


@dataclass(frozen=True)
class Chains(Pass):
    """Shorten chains of Reshape, Squeeze, Unsqueeze, Transpose, Slice, Cast and Concat.

    Before:  a = Transpose<perm=[1,0]>(x); b = Elu(a); y = Transpose<perm=[1,0]>(b)
    After:   y = Elu(x)
    """

    def run(self, context: Context) -> None:
        apply_rules(context, _RULES, "chains shortened")
        for scope in context.scopes():
            context.count("chains shortened", cancel_transposes(scope, context.facts))


def _is_reshape(node: ir.Node, facts: Facts) -> bool:
    return standard_op(node) in RESHAPES or moves_only_unit_axes(node, facts)


def _reshape_of_reshape(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    facts, inner = rewriter.facts, operand(node, 0).producer()
    if inner is None or not _is_reshape(inner, facts) or not _is_reshape(node, facts):
        return None
    source, shape = operand(inner, 0), facts[node.outputs[0]].shape
    if shape is not None and facts[source].shape == shape:
        return source
    if node.op_type == "Reshape" and (entries := facts[operand(node, 1)].contents) is not None:
        # An entry of 0 copies a size from the source, which is about to be another.
        never_copies = all(
            item is not None and (item == -1 or is_positive(item)) for item in entries
        )
        if never_copies or attribute(node, "allowzero"):
            return rewriter.like(node, [source, node.inputs[1]]).outputs[0]
    if sole_user(operand(node, 0)) and (target := constant_target(shape)) is not None:
        return rewriter.op("Reshape", source, rewriter.ints(target))
    return None


def _axes(node: ir.Node, rank: int | None) -> list[int] | None:
    """Return the axes of a Squeeze or an Unsqueeze. `rank` is that of the side that has them."""
    axes = constant_ints(node, "axes", 1)
    if not axes or (rank is None and min(axes) < 0):
        return None
    return sorted({from_first(axis, rank) for axis in axes})


def _repeated_squeeze(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    """Merge two Squeezes in a row, or two Unsqueezes."""
    inner = produced_by(node.inputs[0], node.op_type)
    if inner is None:
        return None
    is_adding = node.op_type == "Unsqueeze"
    longer, shorter = (node, inner) if is_adding else (inner, node)
    ranks = [
        rewriter.facts[n.outputs[0] if is_adding else operand(n, 0)].rank for n in (longer, shorter)
    ]
    first, second = _axes(longer, ranks[0]), _axes(shorter, ranks[1])
    if first is None or second is None:
        return None
    others = [axis for axis in range(len(first) + max(second) + 1) if axis not in first]
    axes = sorted([*first, *(others[axis] for axis in second)])
    return (rewriter.unsqueeze if is_adding else rewriter.squeeze)(operand(inner, 0), axes)


def _undone_squeeze(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    inner = produced_by(node.inputs[0], "Squeeze" if node.op_type == "Unsqueeze" else "Unsqueeze")
    axes = constant_ints(node, "axes", 1)
    return inner.inputs[0] if inner and axes and axes == constant_ints(inner, "axes", 1) else None


def _transposes(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    inner = produced_by(node.inputs[0], "Transpose")
    if inner is None:
        return None
    rank = rewriter.facts[operand(inner, 0)].rank
    first, second = permutation(inner, rank), permutation(node, rank)
    if first is None or second is None or len(first) != len(second):
        return None
    return rewriter.op("Transpose", inner.inputs[0], perm=[first[axis] for axis in second])


def _slices(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    inner = single_use_producer(node.inputs[0], "Slice")
    if inner is None or rewriter.scope.opset < versions.SLICE_BY_INPUTS:
        return None
    rank = rewriter.facts[operand(inner, 0)].rank
    first, second = slices_of(inner, rank), slices_of(node, rank)
    if first is None or second is None:
        return None
    for axis, cut in second.items():
        if (earlier := first.get(axis)) is None:
            first[axis] = cut
        elif earlier.step == cut.step == 1 and min(*earlier, *cut) >= 0:
            start, end = (min(earlier.start + n, earlier.end) for n in (cut.start, cut.end))
            first[axis] = AxisSlice(start, end, 1)
        else:
            return None
    starts, ends, steps = map(rewriter.ints, zip(*first.values(), strict=True))
    return rewriter.op("Slice", inner.inputs[0], starts, ends, rewriter.ints(list(first)), steps)


def _holds_exactly(holder: ir.DataType | None, held: ir.DataType | None) -> bool:
    if holder is None or held is None or ir.DataType.STRING in (holder, held):
        return False
    source, target = held.numpy(), holder.numpy()
    if source.kind in "iu" and target.kind == "f":  # numpy calls int64 to float64 safe
        return source.itemsize < target.itemsize
    return source.kind in "biuf" and target.kind in "biuf" and bool(np.can_cast(source, target))


def _casts(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    inner = produced_by(node.inputs[0], "Cast")
    if inner is None:
        return None
    first, middle, last = (
        rewriter.facts[v].dtype for v in (operand(inner, 0), operand(node, 0), node.outputs[0])
    )
    # Out of range, a float and an integer convert differently, and a string shows the type.
    is_direct = (
        last == first
        or _holds_exactly(last, first)
        or last in (ir.DataType.FLOAT, ir.DataType.BOOL)
    )
    if not is_direct or not _holds_exactly(middle, first):
        return None
    return rewriter.like(node, inner.inputs).outputs[0]


def _axis(rewriter: Rewriter, node: ir.Node) -> int:
    return from_first(attribute(node, "axis", 0), rewriter.facts[node.outputs[0]].rank)


def _is_nested_concat(rewriter: Rewriter, value: ir.Value) -> bool:
    """Tell whether a Concat gives the value to nothing but another on the same axis."""
    inner, outer = produced_by(value, "Concat"), sole_user(value)
    if inner is None or outer is None or standard_op(outer) != "Concat":
        return False
    return _axis(rewriter, inner) == _axis(rewriter, outer)


def _flat_concat(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    # Flattening a long chain at each of its links would take quadratic time.
    if _is_nested_concat(rewriter, node.outputs[0]):
        return None
    parts = flattened(node, lambda value: _is_nested_concat(rewriter, value))
    filled = [v for v in parts if rewriter.facts[v].shape != (0,) or constant_tensor(v) is None]
    if not filled or filled == operands(node):
        return None
    return rewriter.like(node, filled).outputs[0]


def _concat_of_split(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    split = produced_by(node.inputs[0], "Split")
    if split is None or list(split.outputs) != list(node.inputs):
        return None
    return split.inputs[0] if _axis(rewriter, split) == _axis(rewriter, node) else None


def _stack(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    """Stacking equal shapes is concatenating them, with one Reshape in place of many Unsqueezes."""
    facts, axis, whole = rewriter.facts, _axis(rewriter, node), rewriter.facts[node.outputs[0]]
    wrappers = [n for value in node.inputs if (n := single_use_producer(value, "Unsqueeze"))]
    if len(wrappers) < max(len(node.inputs), _MIN_STACKED) or axis + 1 >= (whole.rank or 0):
        return None
    parts, target = [operand(n, 0) for n in wrappers], constant_target(whole.shape)
    is_stack = all(_axes(n, whole.rank) == [axis] for n in wrappers)
    if target is None or not is_stack or len({facts[part].shape for part in parts}) > 1:
        return None
    return rewriter.op("Reshape", rewriter.concat(parts, axis), rewriter.ints(target))


def _negated_condition(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    inner = single_use_producer(node.inputs[0], "Not")
    if inner is None:
        return None
    return rewriter.op("Where", inner.inputs[0], node.inputs[2], node.inputs[1])


def _idempotent(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    return node.inputs[0] if produced_by(node.inputs[0], node.op_type) else None


_RULES: dict[str, list[Rewrite]] = {
    **{
        name: [_undone_squeeze, _repeated_squeeze, _reshape_of_reshape]
        for name in ("Squeeze", "Unsqueeze")
    },
    **{name: [_reshape_of_reshape] for name in ("Reshape", "Flatten")},
    **{name: [_idempotent] for name in ("Abs", "Ceil", "Floor", "Relu", "Round")},
    "Cast": [_casts],
    "Concat": [_concat_of_split, _flat_concat, _stack],
    "Slice": [_slices],
    "Transpose": [_transposes, _reshape_of_reshape],
    "Where": [_negated_condition],
}
