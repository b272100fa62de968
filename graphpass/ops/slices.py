"""The parameters of a Slice, where they are constants."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from graphpass.ops.standard import constant_ints, has_parameter


class Cut(NamedTuple):
    start: int
    end: int
    step: int


def cuts_of(node: ir.Node, rank: int | None) -> dict[int, Cut] | None:
    """By axis, counted from the first."""
    starts, ends = constant_ints(node, "starts", 1), constant_ints(node, "ends", 2)
    if not starts or not ends:
        return None
    count = len(starts)
    axes = constant_ints(node, "axes", 3) if has_parameter(node, "axes", 3) else range(count)
    steps = constant_ints(node, "steps", 4) if has_parameter(node, "steps", 4) else [1] * count
    if axes is None or steps is None or not count == len(ends) == len(axes) == len(steps):
        return None
    cuts = {
        axis + (rank or 0) * (axis < 0): Cut(*cut)
        for axis, *cut in zip(axes, starts, ends, steps, strict=True)
    }
    return cuts if len(cuts) == count and min(cuts) >= 0 else None
