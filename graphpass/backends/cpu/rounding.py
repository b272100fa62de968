"""Rounding weights to the integers of a product's format, in blocks that each have a scale."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.formats import ProductFormat
from graphpass.graph.builder import Builder
from graphpass.graph.constants import Array
from graphpass.kernels.types import ElementType, element_type

_LEAST_SCALE = 2.0**-100


@dataclass(frozen=True)
class Round:
    """Turn finite [matrix, depth, column] into [matrix, line, column, item in the word].

    A scale is a float32 whose lower half is 0, which a function's body can decode.
    """

    shape: tuple[int, int, int]
    format: ProductFormat
    as_rows: bool = False
    """Whether the weights are the left operand of the product, whose lengths are shorter."""

    @property
    def element(self) -> ElementType:
        return element_type(self.format.dtype)

    @property
    def result(self) -> tuple[int, int, int, int]:
        matrices, _, columns = self.shape
        return matrices, self._blocks * self._lines, columns, self._per_word

    @property
    def _blocks(self) -> int:
        return math.ceil(self.shape[1] / self.format.block)

    @property
    def _items(self) -> int:
        return 8 * math.ceil(self.shape[1] / self._blocks / 8)

    @property
    def _per_word(self) -> int:
        return 32 // self.format.bits

    @property
    def _header(self) -> int:
        return 2 if self.format.has_sums else 1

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
            least = self.format.least_scales(words, self.as_rows)
            scales = _rounded_up(np.maximum(least, _LEAST_SCALE))
            integers = np.rint(words / scales[:, None, None]).swapaxes(2, 3)
            packed[:, block, 0] = scales[..., None].view(dtype)
            packed[:, block, self._header :] = integers
            if self.format.has_sums:
                sums = integers.sum(axis=1).reshape(matrices, columns, 2, 2).sum(axis=3)
                packed[:, block, 1] = (-sums).astype(np.int16, order="C").view(dtype)
        return packed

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
        if self.element.bytes == 1:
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
