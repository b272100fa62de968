"""This module finds the cheapest way to put the operands of several matmuls side by side."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.walk import operand, operands
from graphpass.ops.axes import permutation
from graphpass.ops.quantization import borders_quantization
from graphpass.ops.slices import slices_of
from graphpass.ops.standard import attribute, produced_by, standard_op
from graphpass.passes.weights import stored_weight, weight_reader
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Shape

ROWS, COLUMNS = -2, -1


def is_matrix_product(node: ir.Node | None, facts: Facts) -> bool:
    """Tell whether the node is a MatMul of (batches of) matrices that may be regrouped."""
    if node is None or standard_op(node) != "MatMul" or borders_quantization(node):
        return False
    is_wide = facts[node.outputs[0]].dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    return is_wide and all((facts[value].rank or 0) >= 2 for value in operands(node))


def shape_of(value: ir.Value, facts: Facts) -> Shape:
    shape = facts[value].shape
    assert shape is not None
    return shape


@dataclass(frozen=True)
class _Part:
    source: ir.Value
    start: int
    stop: int


def _part_of(value: ir.Value, axis: int, facts: Facts) -> _Part | None:
    """Return the stretch of another tensor along a negative `axis` that `value` is."""
    node = value.producer()
    if node is None or standard_op(node) not in ("Split", "Slice"):
        return None
    source = operand(node, 0)
    shape = facts[source].shape
    if shape is None or not isinstance(size := shape[axis], int):
        return None
    if node.op_type == "Split":
        lengths = [shape_of(piece, facts)[axis] for piece in node.outputs]
        known = [length for length in lengths if isinstance(length, int)]
        if attribute(node, "axis", 0) not in (axis, axis + len(shape)) or known != lengths:
            return None
        index = node.outputs.index(value)
        return _Part(source, sum(known[:index]), sum(known[: index + 1]))
    slices = slices_of(node, len(shape)) or {}
    own = slices.get(axis + len(shape))
    if own is None or own.step != 1 or len(slices) > 1:
        return None
    start, stop, _ = slice(own.start, own.end).indices(size)
    return _Part(source, start, stop) if start <= stop else None


class Joiner:
    """A joiner concatenates operands within one graph, and reuses the weights that it joins."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._weights: dict[tuple[tuple[ir.Value, ...], int], ir.Value] = {}

    def order(self, values: Sequence[ir.Value], axis: int) -> list[int]:
        """Return the order in which the values make up one tensor, or else the order given."""
        parts = [_part_of(value, axis, self.facts) for value in values]
        starts = [part.start for part in parts if part is not None]
        if len(starts) == len(values):
            order = sorted(range(len(values)), key=starts.__getitem__)
            if self._whole([values[index] for index in order], axis) is not None:
                return order
        return list(range(len(values)))

    def is_free(self, values: Sequence[ir.Value], axis: int) -> bool:
        """Tell whether joining the values leaves nothing to do at run time."""
        return all(map(stored_weight, values)) or self._whole(values, axis) is not None

    def join(self, builder: Builder, values: Sequence[ir.Value], axis: int) -> ir.Value:
        if (whole := self._whole(values, axis)) is not None:
            return whole
        if not all(map(stored_weight, values)):
            return self._concat(builder, values, axis)
        key = (tuple(values), axis)
        # In a function the result is a node, which an earlier reader could not use.
        if key not in self._weights or builder.scope.in_function:
            joined = np.concatenate([weight_reader(value)() for value in values], axis)
            self._weights[key] = builder.constant(np.ascontiguousarray(joined))
        return self._weights[key]

    def _concat(self, builder: Builder, values: Sequence[ir.Value], axis: int) -> ir.Value:
        """Transposed matrices are joined first, so that one Transpose is left."""
        rank = len(shape_of(values[0], self.facts))
        flips = [node for value in values if (node := produced_by(value, "Transpose"))]
        are_flipped = all(permutation(node, 2) == (1, 0) for node in flips)
        if rank == 2 and len(flips) == len(values) and are_flipped:
            sources = builder.concat([operand(node, 0) for node in flips], -1 - axis)
            return builder.op("Transpose", sources, perm=[1, 0])
        return builder.concat(values, axis + rank)

    def _whole(self, values: Sequence[ir.Value], axis: int) -> ir.Value | None:
        parts = [part for value in values if (part := _part_of(value, axis, self.facts))]
        if len(parts) < len(values) or len({part.source for part in parts}) != 1:
            return None
        source = parts[0].source
        adjacent = all(a.stop == b.start for a, b in itertools.pairwise(parts))
        covers = parts[0].start == 0 and parts[-1].stop == shape_of(source, self.facts)[axis]
        return source if adjacent and covers else None
