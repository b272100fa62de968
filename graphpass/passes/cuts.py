"""A Slice and a Split both take runs of positions along one axis. Passes read them alike."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from graphpass.graph.walk import operand
from graphpass.ops.slices import slices_of
from graphpass.ops.standard import attribute, from_first, produced_by
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Dim


class Cut(NamedTuple):
    source: ir.Value
    axis: int
    """The axis is counted from the first."""
    start: int
    length: Dim


def cut_of(value: ir.Value, facts: Facts) -> Cut | None:
    """Return the run of another tensor that `value` is, if it is known where that starts."""
    node = produced_by(value, "Slice") or produced_by(value, "Split")
    if node is None or not (shape := facts[operand(node, 0)].shape) or not facts[value].shape:
        return None
    if node.op_type == "Split":
        axis = from_first(attribute(node, "axis", 0), len(shape))
        pieces = ((facts[piece].shape or ())[axis : axis + 1] for piece in node.outputs)
        lengths = [size for sizes in pieces for size in sizes if isinstance(size, int)]
        if len(lengths) < len(node.outputs):
            return None
        start = sum(lengths[: value.index()])
        is_known = shape[axis] == sum(lengths) or not isinstance(shape[axis], int)
    else:
        slices = slices_of(node, len(shape)) or {}
        if len(slices) != 1:
            return None
        axis, (start, end, step) = slices.popitem()
        if step == 1 and isinstance(size := shape[axis], int):
            start = slice(start, end).indices(size)[0]
        is_known = step == 1 and start >= 0
    length = (facts[value].shape or ())[axis]
    return Cut(operand(node, 0), axis, start, length) if is_known else None
