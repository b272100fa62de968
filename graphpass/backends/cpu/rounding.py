"""Rounding weights to the integers of a narrow product. `csrc/narrow/format.h` has the format."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import Array
from graphpass.kernels.types import ElementType, element_type

_ITEMS_IN_BLOCK = {16: 256, 8: 64}
_ROW_LENGTH, _COLUMN_LENGTH, _BYTES_LENGTH = 32750, 65500, 178
_LEAST_SCALE = 2.0**-100

CONSTANTS = {
    "GP_SHORTS_IN_BLOCK": _ITEMS_IN_BLOCK[16],
    "GP_BYTES_IN_BLOCK": _ITEMS_IN_BLOCK[8],
    "GP_ROW_LENGTH": _ROW_LENGTH,
    "GP_COLUMN_LENGTH": _COLUMN_LENGTH,
    "GP_BYTES_LENGTH": _BYTES_LENGTH,
}


@dataclass(frozen=True)
class Round:
    """Turn finite [matrix, depth, column] into [matrix, line, column, item in the word].

    A scale is a float32 whose lower half is 0, which a function's body can decode.
    """

    shape: tuple[int, int, int]
    bits: int
    as_rows: bool = False
    """Whether the weights are the left operand of the product, whose lengths are shorter."""

    @property
    def element(self) -> ElementType:
        return element_type(ir.DataType.INT8 if self.bits == 8 else ir.DataType.INT16)

    @property
    def result(self) -> tuple[int, int, int, int]:
        matrices, _, columns = self.shape
        return matrices, self._blocks * self._lines, columns, self._per_word

    @property
    def _blocks(self) -> int:
        return math.ceil(self.shape[1] / _ITEMS_IN_BLOCK[self.bits])

    @property
    def _items(self) -> int:
        return 8 * math.ceil(self.shape[1] / self._blocks / 8)

    @property
    def _per_word(self) -> int:
        return 32 // self.bits

    @property
    def _header(self) -> int:
        return 2 if self.bits == 8 else 1

    @property
    def _lines(self) -> int:
        return self._header + self._items // self._per_word

    def on_array(self, array: Array) -> Array:
        matrices, depth, columns = self.shape
        dtype = self.element.onnx.numpy()
        packed = np.empty((matrices, self._blocks, self._lines, columns, self._per_word), dtype)
        for block, start in enumerate(range(0, depth, self._items)):
            floats = np.zeros((matrices, self._items, columns))
            floats[:, : depth - start] = array[:, start : start + self._items]
            words = floats.reshape(matrices, -1, self._per_word, columns)
            scales = _rounded_up(np.maximum(self._least_scales(words), _LEAST_SCALE))
            integers = np.rint(words / scales[:, None, None]).swapaxes(2, 3)
            packed[:, block, 0] = scales[..., None].view(dtype)
            packed[:, block, self._header :] = integers
            if self.bits == 8:
                sums = integers.sum(axis=1).reshape(matrices, columns, 2, 2).sum(axis=3)
                packed[:, block, 1] = (-sums).astype(np.int16, order="C").view(dtype)
        return packed

    def _least_scales(self, words: Array) -> Array:
        """`words` is one block, as [matrix, word, item in the word, column]."""
        peaks, squares = np.abs(words).max(axis=(1, 2)), np.square(words).sum(axis=1)
        if self.bits == 16:
            length = _ROW_LENGTH if self.as_rows else _COLUMN_LENGTH
            bounds = [peaks / _ROW_LENGTH, np.sqrt(squares.sum(axis=1)) / length]
        else:
            # Two neighbours, each times up to 255, have to add up within 16 bits.
            pairs = np.abs(words[:, :, 0::2] + words[:, :, 1::2]).max(axis=(1, 2))
            halves = np.sqrt(squares[:, 0::2] + squares[:, 1::2]).max(axis=1)
            bounds = [peaks / 127, pairs / 127, halves / _BYTES_LENGTH]
        return np.asarray(np.max(bounds, axis=0))

    def on_value(self, builder: Builder, value: ir.Value) -> ir.Value:
        raise AssertionError("rounded weights are always stored")

    def undo(self, builder: Builder, value: ir.Value) -> ir.Value:
        matrices, depth, columns = self.shape
        blocks = builder.reshape(value, (-1, self._lines, columns, self._per_word))
        words = builder.slice(blocks, 1, self._header, self._lines)
        integers = builder.op("Transpose", words, perm=(0, 1, 3, 2))
        scales = self._decoded(builder, builder.slice(blocks, 1, 0, 1))
        floats = builder.op("Mul", _as_float(builder, integers), scales)
        whole = builder.reshape(floats, (matrices, self._blocks * self._items, columns))
        return builder.slice(whole, 1, 0, depth) if self._blocks * self._items > depth else whole

    def _decoded(self, builder: Builder, words: ir.Value) -> ir.Value:
        """Return the floats that have the bits of these words, as [block, 1, 1, column]."""

        def number(value: float) -> ir.Value:
            return builder.scalar(value, ir.DataType.FLOAT)

        upper = _as_float(builder, builder.slice(words, 3, self._per_word - 1, self._per_word))
        if self.bits == 8:
            lower = builder.op("Cast", builder.slice(words, 3, 2, 3), to=ir.DataType.UINT8)
            shifted = builder.op("Mul", upper, number(256))
            upper = builder.op("Add", shifted, _as_float(builder, lower))
        exponent = builder.op("Floor", builder.op("Div", upper, number(128)))
        fraction = builder.op("Sub", builder.op("Div", upper, number(128)), exponent)
        power = builder.op("Pow", number(2), builder.op("Sub", exponent, number(127)))
        scales = builder.op("Mul", builder.op("Add", fraction, number(1)), power)
        return builder.reshape(scales, (-1, 1, 1, self.shape[2]))


def _rounded_up(scales: Array) -> Array:
    """Return the next float32 whose lower half is 0."""
    bits = (scales.astype(np.float32).view(np.uint32) | 0xFFFF) + 1
    return np.ascontiguousarray(bits).view(np.float32)


def _as_float(builder: Builder, value: ir.Value) -> ir.Value:
    return builder.op("Cast", value, to=ir.DataType.FLOAT)
