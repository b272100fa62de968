"""This module reads the parameters of a Slice, where they are constants."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from graphpass.ops.standard import constant_ints, from_first, has_parameter


class AxisSlice(NamedTuple):
    start: int
    end: int
    step: int


def sliced_axes(node: ir.Node) -> list[int] | None:
    if has_parameter(node, "axes", 3):
        return constant_ints(node, "axes", 3)
    starts = constant_ints(node, "starts", 1)
    return None if starts is None else list(range(len(starts)))


def slices_of(node: ir.Node, rank: int | None) -> dict[int, AxisSlice] | None:
    """Return the slice of each axis, with the axes counted from the first."""
    starts, ends = constant_ints(node, "starts", 1), constant_ints(node, "ends", 2)
    if not starts or not ends:
        return None
    count = len(starts)
    axes = sliced_axes(node)
    steps = constant_ints(node, "steps", 4) if has_parameter(node, "steps", 4) else [1] * count
    if axes is None or steps is None or not count == len(ends) == len(axes) == len(steps):
        return None
    axes = [from_first(axis, rank) for axis in axes]
    slices = dict(zip(axes, map(AxisSlice, starts, ends, steps), strict=True))
    return slices if len(slices) == count and min(slices) >= 0 else None
