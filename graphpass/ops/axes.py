"""One table says what each op does to the axes of its first operand.

An op works along its own axes, and treats each position of the others alike and by itself.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from graphpass.ops import pointwise, versions
from graphpass.ops.kinds import REDUCTIONS, ROW_NORMS
from graphpass.ops.slices import sliced_axes
from graphpass.ops.standard import attribute, constant_ints, from_first, standard_op

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class Effect(enum.Enum):
    POINTWISE = "has no axes of its own, and broadcasts its operands"
    REDUCE = "folds its axes into one element"
    NORMALIZE = "reads its axes whole, and keeps the shape"
    PIECE = "cuts or joins along its axis"
    SELECT = "picks positions along its axes"
    SQUEEZE = "drops its axes, which have one element"
    PERMUTE = "moves its axes to other places"


_OwnAxes: TypeAlias = Callable[[ir.Node, int, int], Sequence[int] | None]
"""A rule gets a node, the rank of its first operand and the opset."""


def _none(node: ir.Node, rank: int, opset: int) -> Sequence[int]:
    return ()


def _one(node: ir.Node, rank: int, opset: int) -> Sequence[int]:
    return [attribute(node, "axis", 0)]


def _listed(node: ir.Node, rank: int, opset: int) -> Sequence[int] | None:
    return constant_ints(node, "axes", 1) or None


def _onwards(node: ir.Node, rank: int, opset: int) -> Sequence[int]:
    return range(from_first(attribute(node, "axis", -1), rank), rank)


def _softmax(node: ir.Node, rank: int, opset: int) -> Sequence[int]:
    if opset >= versions.SOFTMAX_ON_ONE_AXIS:
        return [attribute(node, "axis", -1)]
    return range(from_first(attribute(node, "axis", 1), rank), rank)


def _moved(node: ir.Node, rank: int, opset: int) -> Sequence[int] | None:
    order = permutation(node, rank)
    return order and [axis for place, axis in enumerate(order) if axis != place]


_TABLE: dict[str, tuple[Effect, _OwnAxes]] = {
    **dict.fromkeys(pointwise.UNARY | pointwise.ARITHMETIC, (Effect.POINTWISE, _none)),
    **dict.fromkeys(pointwise.PREDICATES | {"Cast", "Clip", "Where"}, (Effect.POINTWISE, _none)),
    **dict.fromkeys(REDUCTIONS, (Effect.REDUCE, _listed)),
    **dict.fromkeys(ROW_NORMS, (Effect.NORMALIZE, _onwards)),
    **dict.fromkeys(["LogSoftmax", "Softmax"], (Effect.NORMALIZE, _softmax)),
    **dict.fromkeys(["Concat", "Split"], (Effect.PIECE, _one)),
    "InstanceNormalization": (Effect.NORMALIZE, lambda node, rank, opset: range(2, rank)),
    "Gather": (Effect.SELECT, _one),
    "Slice": (Effect.SELECT, lambda node, rank, opset: sliced_axes(node) or None),
    "Squeeze": (Effect.SQUEEZE, _listed),
    "Transpose": (Effect.PERMUTE, _moved),
}


def ops_with(effect: Effect) -> frozenset[str]:
    return frozenset(op_type for op_type, (own, _) in _TABLE.items() if own is effect)


POINTWISE = ops_with(Effect.POINTWISE)


def effect_of(node: ir.Node) -> Effect | None:
    row = _TABLE.get(standard_op(node) or "")
    return None if row is None else row[0]


def own_axes(node: ir.Node, rank: int | None, opset: int) -> list[int] | None:
    """Return the op's axes in order, counted from the first. None means that any may be one."""
    row = _TABLE.get(standard_op(node) or "")
    axes = None if row is None or rank is None else row[1](node, rank, opset)
    return None if axes is None else sorted(from_first(axis, rank) for axis in axes)


def last_axes(node: ir.Node, rank: int | None, opset: int) -> int:
    """Return how many axes the op works along, if they are the last ones and it keeps them."""
    axes = own_axes(node, rank, opset)
    if not axes or axes[0] < 0 or not attribute(node, "keepdims", 1):
        return 0
    return len(axes) if axes == list(range(axes[0], rank or 0)) else 0


def permutation(node: ir.Node | None, rank: int | None = None) -> tuple[int, ...] | None:
    """Return the order of a valid Transpose. One that names none reverses `rank` axes."""
    if node is None or standard_op(node) != "Transpose":
        return None
    order = attribute(node, "perm", None if rank is None else range(rank)[::-1])
    return tuple(order) if order is not None and sorted(order) == [*range(len(order))] else None
