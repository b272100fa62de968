"""Values for an input that an op reads as a parameter: a shape, scales, axes or a count."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.walk import users
from graphpass.ops import kinds, pointwise
from graphpass.ops.standard import attribute


@dataclass(frozen=True)
class _Use:
    node: ir.Node
    count: int
    """How many elements the parameter has."""
    data: tuple[int, ...]
    """The shape of the op's first operand, which is empty if it is not known."""
    result: list[int | None]
    """The declared shape of the op's result, which is empty if there is none."""

    def pairs(self) -> list[tuple[int, int | None]]:
        """The size of each axis that the op works on, before it and, if declared, after."""
        result = self.result if len(self.result) == len(self.data) else [None] * len(self.data)
        axes = attribute(self.node, "axes") or range(len(self.data))
        return [(self.data[axis], result[axis]) for axis in axes if self.data]


_Rule = Callable[[_Use], Sequence[float]]


def is_parameter(node: ir.Node, index: int) -> bool:
    return (node.op_type, index) in _RULES


def parameter_length(node: ir.Node, index: int, rank: int) -> int | None:
    """How many elements the parameter needs, where the op's first operand has this rank."""
    key = node.op_type, index
    if key not in _RULES or key == ("Resize", 1):
        return None
    if _RULES[key] in (_reshaped, _declared_shape):
        return len(_declared_result(node)) or rank or 2
    if _RULES[key] in (_scales, _resized, _repeats):
        return len(attribute(node, "axes", ())) or rank
    return {("Pad", 1): 2 * rank, ("Split", 1): len(node.outputs)}.get(key, 1)


def parameter_values(
    node: ir.Node, index: int, count: int, data: tuple[int, ...] | None
) -> Sequence[float] | None:
    """None if the op and its declared result do not tell."""
    values = _RULES[node.op_type, index](_Use(node, count, data or (), _declared_result(node)))
    return values if len(values) == count else None


def _declared_result(node: ir.Node) -> list[int | None]:
    value = node.outputs[0]
    while value.shape is None:
        same_shape = [user for user in users(value) if user.op_type in pointwise.UNARY]
        if not same_shape:
            return []
        value = same_shape[0].outputs[0]
    return [dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape]


def _declared_shape(use: _Use) -> Sequence[float]:
    sizes = ((2,) * use.count + use.data)[-use.count :]
    if use.node.op_type != "Expand":
        sizes = (2,) * use.count
    if len(use.result) != use.count:
        return sizes
    return [own if size is None else size for size, own in zip(use.result, sizes, strict=True)]


def _reshaped(use: _Use) -> Sequence[float]:
    result = use.result if len(use.result) == use.count else [None] * use.count
    if None not in result and use.data and math.prod(filter(None, result)) != math.prod(use.data):
        result = [None] * use.count
    sizes = [1 if size is None else size for size in result]
    if None in result:
        sizes[result.index(None)] = -1
    return sizes


def _scales(use: _Use) -> Sequence[float]:
    pairs = use.pairs() or [(1, None)] * use.count
    spatial = len(pairs) - 2  # onnxruntime interpolates along the last two axes.
    return [
        after / before if before and after else 1 + (axis >= spatial)
        for axis, (before, after) in enumerate(pairs)
    ]


def _resized(use: _Use) -> Sequence[float]:
    return [round(size * scale) for (size, _), scale in zip(use.pairs(), _scales(use))]  # noqa: B905


def _region_or_scales(use: _Use) -> Sequence[float]:
    if len(use.node.inputs) == 2:  # Opset 10 has no region.
        return _scales(use)
    return [0.0] * (use.count // 2) + [1.0] * (use.count // 2)


def _repeats(use: _Use) -> Sequence[float]:
    return [after // before if before and after else 2 for before, after in use.pairs()]


def _pads(use: _Use) -> Sequence[float]:
    growth = [min(2, size - 1) if after is None else after - size for size, after in use.pairs()]
    return [n // 2 for n in growth] + [n - n // 2 for n in growth]


def _parts(use: _Use) -> Sequence[float]:
    if not use.data or not use.count:
        return []
    share, rest = divmod(use.data[attribute(use.node, "axis", 0)], use.count)
    return [share] * (use.count - 1) + [share + rest]


def _top_count(use: _Use) -> Sequence[float]:
    if not use.data:
        return [1]
    before, after = use.pairs()[attribute(use.node, "axis", -1)]
    return [after or min(before, 3)]


def _last_axes(use: _Use) -> Sequence[float]:
    rank = max(len(use.data), use.count)
    return range(rank - use.count, rank)


def _unit_axes(use: _Use) -> Sequence[float]:
    return [axis for axis, size in enumerate(use.data) if size == 1][: use.count]


def _new_axes(use: _Use) -> Sequence[float]:
    declared = [axis for axis, size in enumerate(use.result) if size == 1]
    return declared[: use.count] or range(use.count)


def _all(number: float) -> _Rule:
    return lambda use: [number] * use.count


_RULES: dict[tuple[str, int], _Rule] = {
    **{(op_type, 1): _last_axes for op_type in (*kinds.REDUCTIONS, "CumSum")},
    ("AffineGrid", 1): lambda use: [*use.data[:1], 1, *(size or 4 for size in use.result[1:-1])],
    ("CenterCropPad", 1): _resized,
    ("ConstantOfShape", 0): _declared_shape,
    ("Dropout", 1): _all(0.25),
    ("Expand", 1): _declared_shape,
    ("NonMaxSuppression", 3): _all(0.5),
    ("NonMaxSuppression", 4): _all(0.25),
    ("OneHot", 1): _all(10),
    ("Pad", 1): _pads,
    ("Pad", 3): _last_axes,
    ("Range", 1): _all(12),
    ("Reshape", 1): _reshaped,
    ("Resize", 1): _region_or_scales,
    ("Resize", 2): _scales,
    ("Resize", 3): _resized,
    ("Slice", 1): _all(0),
    ("Slice", 3): _last_axes,
    ("Split", 1): _parts,
    ("Squeeze", 1): _unit_axes,
    ("Tile", 1): _repeats,
    ("TopK", 1): _top_count,
    ("Unsqueeze", 1): _new_axes,
    ("Upsample", 1): _scales,
}
