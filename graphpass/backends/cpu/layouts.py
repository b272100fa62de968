"""The orders in which kernels read their weights. docs/layouts.md has a picture of each."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.formats import ProductFormat
from graphpass.backends.cpu.rounded_layout import Round
from graphpass.graph.builder import Builder
from graphpass.graph.constants import Array
from graphpass.kernels.types import BFLOAT16, FLOAT, FLOAT16, ElementType
from graphpass.ops import versions

PANEL = 16
"""A panel is this many columns wide, on every instruction set. The C calls it `GP_PANEL`."""

Dims: TypeAlias = tuple[int, ...]

_PIECE = 2**16
_BYTE_VALUES = np.array([[1], [2**8], [2**16], [2**24]], np.int32)


@dataclass(frozen=True)
class Pad:
    """Add `zeros` zeros to the end of one axis."""

    shape: Dims
    axis: int
    zeros: int
    element: ElementType

    @property
    def result(self) -> Dims:
        return self._with_size(self.shape[self.axis] + self.zeros)

    def on_array(self, array: Array) -> Array:
        return np.concatenate(
            [array, np.zeros(self._with_size(self.zeros), array.dtype)], self.axis
        )

    def on_value(self, builder: Builder, value: ir.Value) -> ir.Value:
        zeros = np.zeros(self._with_size(self.zeros), self.element.onnx.numpy())
        return builder.concat([value, builder.constant(zeros)], self.axis)

    def undo(self, builder: Builder, value: ir.Value) -> ir.Value:
        return builder.slice(value, self.axis, 0, self.shape[self.axis])

    def _with_size(self, size: int) -> Dims:
        return (*self.shape[: self.axis], size, *self.shape[self.axis + 1 :])


@dataclass(frozen=True)
class Permute:
    """Put the axes in another order."""

    shape: Dims
    order: Dims

    @property
    def result(self) -> Dims:
        return tuple(self.shape[axis] for axis in self.order)

    def on_array(self, array: Array) -> Array:
        return array.transpose(self.order)

    def on_value(self, builder: Builder, value: ir.Value) -> ir.Value:
        return builder.op("Transpose", value, perm=self.order)

    def undo(self, builder: Builder, value: ir.Value) -> ir.Value:
        return builder.op("Transpose", value, perm=np.argsort(self.order).tolist())


@dataclass(frozen=True)
class Convert:
    """Store the weights in another type, which holds each exactly once `offset` is added."""

    shape: Dims
    source: ElementType
    target: ElementType
    offset: int = 0

    @property
    def result(self) -> Dims:
        return self.shape

    def on_array(self, array: Array) -> Array:
        shifted = array.astype(np.int32) + self.offset if self.offset else array
        return shifted.astype(self.target.onnx.numpy())

    def on_value(self, builder: Builder, value: ir.Value) -> ir.Value:
        return _converted(builder, value, self.target, self.offset)

    def undo(self, builder: Builder, value: ir.Value) -> ir.Value:
        return _converted(builder, value, self.source, -self.offset)


def _converted(builder: Builder, value: ir.Value, target: ElementType, offset: int) -> ir.Value:
    if offset:
        wide = builder.op("Cast", value, to=ir.DataType.INT32)
        value = builder.op("Add", wide, builder.scalar(offset, ir.DataType.INT32))
    return builder.op("Cast", value, to=target.onnx)


@dataclass(frozen=True)
class AppendSums:
    """Below a matrix of int8, add four rows with the bytes of each column's sum, lowest first.

    Each weight counts 128 more than it is, so that no sum is negative.
    """

    shape: Dims

    @property
    def result(self) -> Dims:
        return self.shape[0] + len(_BYTE_VALUES), self.shape[1]

    def on_array(self, array: Array) -> Array:
        sums = array.sum(axis=0, dtype=np.int32) + 128 * len(array)
        return np.concatenate([array, (sums // _BYTE_VALUES).astype(np.int8)])

    def on_value(self, builder: Builder, value: ir.Value) -> ir.Value:
        wide = builder.op("Cast", value, to=ir.DataType.INT32)
        raised = builder.op("Add", wide, builder.scalar(128, ir.DataType.INT32))
        sums = builder.op("MatMul", builder.constant(np.ones((1, self.shape[0]), np.int32)), raised)
        shifted = builder.op("Div", sums, builder.constant(_BYTE_VALUES))
        return builder.concat([value, builder.op("Cast", shifted, to=ir.DataType.INT8)], 0)

    def undo(self, builder: Builder, value: ir.Value) -> ir.Value:
        return builder.slice(value, 0, 0, self.shape[0])


@dataclass(frozen=True)
class Layout:
    """A layout packs an array of weights, and builds the ops that unpack it again.

    The layout is a field of its anchor, so another layout gives the kernel another name.
    """

    shape: Dims
    """The weights have this shape in ONNX."""
    moves: tuple[Pad | Permute | Convert | AppendSums | Round, ...] = ()
    """Each first reshapes the weights to its own `shape`."""
    element: ElementType = FLOAT
    """The packed weights have this type."""
    panel_width: int | None = None
    is_flat: bool = False
    """Whether the packed weights are stored as a vector, so that a Gather can pick from them."""

    @property
    def packed_shape(self) -> Dims:
        shape = self._shapes[-1]
        return (math.prod(shape),) if self.is_flat else shape

    @property
    def format(self) -> ProductFormat | None:
        return next((move.format for move in self.moves if isinstance(move, Round)), None)

    def constants(self) -> dict[str, int]:
        """Return the constants of the C that the layout relies on, with their values."""
        panel = {} if self.panel_width is None else {"GP_PANEL": self.panel_width}
        return panel | (self.format.constants if self.format else {})

    def rounded(
        self, shape: tuple[int, int, int], product: ProductFormat, width: int = PANEL
    ) -> Layout:
        """View the weights as [matrix, depth, column], and round them in panels."""
        move = Round(shape, product, width)
        panel_width = PANEL if width == PANEL else None
        return Layout(self.shape, (*self.moves, move), move.element, panel_width)

    def permuted(self, shape: Dims, order: Dims) -> Layout:
        return replace(self, moves=(*self.moves, Permute(shape, order)))

    def converted(self, target: ElementType, offset: int = 0) -> Layout:
        move = Convert(self._shapes[-1], self.element, target, offset)
        return replace(self, moves=(*self.moves, move), element=target)

    def with_sums(self) -> Layout:
        return replace(self, moves=(*self.moves, AppendSums(self._shapes[-1])))

    def padded(self, shape: Dims, axis: int, unit: int) -> Layout:
        """View the weights as `shape`, and make one axis a multiple of `unit`."""
        zeros = -shape[axis] % unit
        return (
            replace(self, moves=(*self.moves, Pad(shape, axis, zeros, self.element)))
            if zeros
            else self
        )

    def in_panels(self, shape: Dims, axis: int, order: Dims) -> Layout:
        """View the weights as `shape`, cut one axis in two, [panel, PANEL], and permute them."""
        panels = math.ceil(shape[axis] / PANEL)
        cut = (*shape[:axis], panels, PANEL, *shape[axis + 1 :])
        return replace(self.padded(shape, axis, PANEL).permuted(cut, order), panel_width=PANEL)

    def pack(self, weights: Array) -> Array:
        for move in self.moves:
            weights = move.on_array(weights.reshape(move.shape))
        return weights.reshape(self.packed_shape)

    def build_pack(self, builder: Builder, weights: ir.Value) -> ir.Value:
        """Build the ops that do what `pack` does."""
        for move in self.moves:
            weights = move.on_value(builder, builder.reshape(weights, move.shape))
        return builder.reshape(weights, self.packed_shape) if self.is_flat else weights

    def build_unpack(self, builder: Builder, packed: ir.Value) -> ir.Value:
        """Build the ops that give the weights back as ONNX has them."""
        if self.is_flat:
            packed = builder.reshape(packed, self._shapes[-1])
        for move, earlier in reversed(list(zip(self.moves, self._shapes, strict=False))):
            packed = move.undo(builder, packed)
            if earlier != move.shape:
                packed = builder.reshape(packed, earlier)
        return packed

    @property
    def _shapes(self) -> list[Dims]:
        """The weights have these shapes before each move, and after the last."""
        return [self.shape, *(move.result for move in self.moves)]

    def __str__(self) -> str:
        return f"{self.element.name}{list(self.shape)} as {list(self.packed_shape)}"


def exact_half(weights: Array, opset: int) -> ElementType | None:
    """Return a type of 16 bits that holds each weight, as one does in many files of float32."""
    elements = [BFLOAT16, FLOAT16] if opset >= versions.BFLOAT16 else [FLOAT16]
    return next((element for element in elements if _holds_exactly(element, weights)), None)


def _holds_exactly(element: ElementType, weights: Array) -> bool:
    """Compare bits, a piece at a time, as the first piece settles it for most weights."""
    flat = weights.reshape(-1)
    with np.errstate(over="ignore", invalid="ignore"):
        return all(
            piece.astype(element.onnx.numpy()).astype(np.float32).tobytes() == piece.tobytes()
            for piece in np.array_split(flat, math.ceil(flat.size / _PIECE))
        )
