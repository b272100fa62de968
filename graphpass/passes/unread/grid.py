"""The tokens of a batch form a grid, of sequences by positions.

A packed value has the live rows of that grid on the axis of the positions, and a batch of 1. So it
keeps its rank and its axes, and an op that works row by row runs on it as it is.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from graphpass.passes.unread.emitter import Emitter
from graphpass.shapes import dims
from graphpass.shapes.dims import Dim, Shape
from graphpass.shapes.follow import Axes, Axis, resized


@dataclass(frozen=True)
class Grid:
    batch: Dim
    length: Dim

    def axes(self, shape: Shape, batch: int | None, position: int | None) -> Axes | None:
        """Return the axes in these dims, the positions first. A batch of 1 needs none."""
        if position is None or shape[position] != self.length:
            return None
        if self.batch == 1:
            return (Axis(position, self.length),)
        if batch is None or (inner := dims.exact_quotient(shape[batch], self.batch)) is None:
            return None
        return Axis(position, self.length), Axis(batch, self.batch, inner)


@dataclass(frozen=True)
class Layout:
    """Where the grid lies in a value, all of whose other sizes are numbers."""

    shape: Shape
    axes: Axes

    @property
    def index(self) -> int:
        return self.axes[0].index

    @property
    def packed(self) -> list[int]:
        """Return the target of a Reshape to the packed shape."""
        return [-1 if index == self.index else size for index, size in enumerate(self._row)]

    @property
    def can_pack(self) -> bool:
        """Tell whether the other sizes are numbers, and the rows get a dim to themselves."""
        return len(self._row) == len(self.shape) and self._row[self.index] == 1 and all(self._row)

    def without_features(self, kept: range | list[int] = range(0)) -> Layout:
        """Return the layout with size 1 in each dim that is not kept, and holds no axis."""
        indices = {*kept, *(axis.index for axis in self.axes)}
        return replace(
            self, shape=tuple(d if i in indices else 1 for i, d in enumerate(self.shape))
        )

    def merge(self, emitter: Emitter, value: ir.Value, target: list[int] | None = None) -> ir.Value:
        """Pack all rows of a value, one sequence after the other."""
        if moved := self._transposition():
            view, order = moved
            value = emitter.op("Reshape", value, emitter.vector(view))
            value = emitter.op("Transpose", value, perm=order)
        return emitter.reshape(value, target or self.packed)

    def split(self, emitter: Emitter, value: ir.Value) -> ir.Value:
        """Undo `merge`."""
        if moved := self._transposition():
            view, order = moved
            value = emitter.op("Reshape", value, emitter.vector([view[axis] for axis in order]))
            value = emitter.op("Transpose", value, perm=[order.index(axis) for axis in range(5)])
        return emitter.op("Reshape", value, emitter.vector(self.shape))

    def broadcast(self, emitter: Emitter, value: ir.Value, shape: Shape) -> tuple[ir.Value, Layout]:
        """Expand a value that broadcasts with this one, until it has the whole grid."""
        grid = self.without_features().shape
        wide = dims.broadcast([shape, grid])
        if wide != shape:
            value = emitter.op("Expand", value, emitter.vector(grid))
        return value, replace(self, shape=wide)

    def largest(self, emitter: Emitter, value: ir.Value, shape: Shape) -> ir.Value:
        """Return the vector of each row's maximum, in a value that broadcasts with this one."""
        grid, rank = self.without_features().shape, len(self.shape)
        others = [index for index in range(-len(shape), 0) if grid[index] == 1 != shape[index]]
        if others:
            value = emitter.reduce("Max", value, others, keepdims=True)
            shape = tuple(1 if i - len(shape) in others else dim for i, dim in enumerate(shape))
        value, layout = self.broadcast(emitter, value, shape)
        if dims.product(layout._row) == 1:
            return layout.merge(emitter, value, [-1])
        others = [index for index in range(rank) if index != self.index]
        return emitter.reduce("Max", layout.merge(emitter, value), others)

    @property
    def _row(self) -> list[int]:
        shape = resized(self.shape, self.axes, [1] * len(self.axes))
        return [size for size in shape if isinstance(size, int)]

    def _transposition(self) -> tuple[list[Dim], list[int]] | None:
        """Return a view in five dims, and the order that puts the batch before the positions."""
        if len(self.axes) == 1:
            return None
        positions, batch = self.axes
        row = self._row
        # The positions have their dim to themselves, but for the batch.
        is_batch_first = batch.index < positions.index or (
            batch.index == positions.index and positions.inner == 1
        )
        after_positions = dims.product(row[positions.index + 1 :])
        inner = 1 if batch.index == positions.index else batch.inner
        after_batch = inner * dims.product(row[batch.index + 1 :])
        early, late = (after_batch, after_positions)[:: 1 if is_batch_first else -1]
        before, between = (
            dims.floor_divide(dims.product(row), early),
            dims.floor_divide(early, late),
        )
        if not is_batch_first:
            return [before, -1, between, batch.size, late], [0, 3, 1, 2, 4]
        if between == 1:
            return None
        return [before, batch.size, between, -1, late], [0, 2, 1, 3, 4]
