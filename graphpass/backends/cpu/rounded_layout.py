"""The order in which rounded weights are stored, and the ops that make floats of them again."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.formats import ROTATED_LINE, ProductFormat
from graphpass.backends.cpu.rounding import rotation, round_block
from graphpass.graph.builder import Builder
from graphpass.graph.constants import Array
from graphpass.kernels.types import ElementType, element_type


@dataclass(frozen=True)
class Round:
    """Turn finite [matrix, depth, column] into [word, item in the word].

    The words are [panel, matrix, block, line, column in the panel], and then the depth's factors.
    """

    shape: tuple[int, int, int]
    format: ProductFormat
    width: int
    """The columns of a panel. With only one, the weights are the rows of the left operand."""

    @property
    def element(self) -> ElementType:
        return element_type(self.format.dtype)

    @property
    def result(self) -> tuple[int, int]:
        return self._words + self._blocks * self._items + ROTATED_LINE, self._per_word

    @property
    def _is_left(self) -> bool:
        return self.width == 1

    @property
    def _blocks(self) -> int:
        return math.ceil(self.shape[1] / self.format.block)

    @property
    def _items(self) -> int:
        unit = ROTATED_LINE if self.format.is_rotated else 8
        return unit * math.ceil(self.shape[1] / self._blocks / unit)

    @property
    def _per_word(self) -> int:
        return 32 // self.format.bits

    @property
    def _header(self) -> int:
        return 2 if self.format.offsets and not self._is_left else 1

    @property
    def _lines(self) -> int:
        return self._header + self._items // self._per_word

    @property
    def _panels(self) -> tuple[int, int, int, int, int]:
        matrices, _, columns = self.shape
        return math.ceil(columns / self.width), matrices, self._blocks, self._lines, self.width

    @property
    def _words(self) -> int:
        return math.prod(self._panels)

    def on_array(self, array: Array) -> Array:
        (matrices, depth, columns), dtype = self.shape, self.element.onnx.numpy()
        packed, panels = np.zeros(self.result, dtype), self._panels[0]
        blocks = packed[: self._words].reshape(*self._panels, -1)
        factors = packed[self._words :].view(np.float32)[:, 0]
        if (sizes := self.format.input_sizes) is not None:
            sizes = np.pad(sizes, (0, self._blocks * self._items - depth))
        for block, start in enumerate(range(0, depth, self._items)):
            own = slice(start, start + self._items)
            floats = np.zeros((self._items, matrices, panels * self.width), np.float32)
            floats[: depth - start, :, :columns] = array[:, own].swapaxes(0, 1)
            weights = floats.reshape(self._items, -1)
            own_sizes = None if sizes is None else sizes[own]
            rounded = round_block(weights, self.format, self._is_left, own_sizes)
            factors[own] = rounded.factors
            lines = np.empty((self._lines, len(rounded.scales), self._per_word), dtype)
            lines[0] = rounded.scales[:, None].view(dtype)
            integers = rounded.integers
            if self.format.offsets and self._is_left:
                integers = integers ^ np.int8(-128)
            elif self.format.offsets:
                lines[1] = self.format.offsets(integers).view(dtype)
            for item in range(self._per_word):
                lines[self._header :, :, item] = integers[item :: self._per_word]
            lines = lines.reshape(self._lines, matrices, panels, self.width, -1)
            blocks[:, :, block] = lines.swapaxes(0, 2)
        return packed

    def on_value(self, builder: Builder, value: ir.Value) -> ir.Value:
        raise AssertionError("rounded weights are always stored")

    def undo(self, builder: Builder, value: ir.Value) -> ir.Value:
        columns, panels = self.shape[2], self._panels[0]
        words, factors = builder.split(value, 0, [self._words, self.result[0] - self._words])
        by_panel = builder.reshape(words, (panels, -1, self.width * self._per_word))
        lines = builder.op("Transpose", by_panel, perm=(1, 0, 2))
        floats = self._decoded(builder, lines, factors)
        return builder.slice(floats, 2, 0, columns) if columns % self.width else floats

    def look_up(self, builder: Builder, value: ir.Value, columns: ir.Value) -> ir.Value:
        """Return the columns of a lone matrix that a vector of numbers picks, as rows."""
        lines = self._blocks * self._lines
        starts = np.arange(lines, dtype=np.int64)[:, None] * self.width
        first = start_in_panels(builder, columns, lines, self.width)
        words = builder.op("Gather", value, builder.op("Add", builder.constant(starts), first))
        factors = builder.slice(value, 0, self._words, self.result[0])
        return builder.op("Transpose", builder.squeeze(self._decoded(builder, words, factors), [0]))

    def _decoded(self, builder: Builder, lines: ir.Value, factors: ir.Value) -> ir.Value:
        """Turn the lines of any number of columns into [matrix, depth, column]."""
        (matrices, depth, _), blocks, items = self.shape, self._blocks, self._items
        lines = builder.reshape(lines, (matrices * blocks, self._lines, -1, self._per_word))
        words = builder.slice(lines, 1, self._header, self._lines)
        integers = builder.op("Transpose", words, perm=(0, 1, 3, 2))
        by_item = matrices, blocks, items, -1
        if self.format.is_rotated:
            integers = builder.reshape(integers, (matrices * blocks, items // ROTATED_LINE, -1))
        else:
            integers = builder.reshape(integers, by_item)
        if self.format.offsets and self._is_left:
            unsigned = builder.op("Cast", integers, to=ir.DataType.UINT8)
            floats = builder.op("Sub", _as_float(builder, unsigned), _number(builder, 128))
        else:
            floats = _as_float(builder, integers)
        if self.format.is_rotated:
            back = builder.constant(rotation(items // ROTATED_LINE).T.copy())
            floats = builder.reshape(builder.op("MatMul", back, floats), by_item)
        scales = self._floats_in(builder, _pick(builder, lines, 1, 0), rank=3)
        floats = builder.op("Mul", floats, builder.reshape(scales, (matrices, blocks, 1, -1)))
        factors = self._floats_in(builder, builder.slice(factors, 0, 0, blocks * items), rank=2)
        floats = builder.op("Mul", floats, builder.reshape(factors, (blocks, items, 1)))
        whole = builder.reshape(floats, (matrices, blocks * items, -1))
        return builder.slice(whole, 1, 0, depth) if blocks * items > depth else whole

    def _floats_in(self, builder: Builder, words: ir.Value, rank: int) -> ir.Value:
        """Return the floats with the bits of these words. Each is 0, or normal and positive."""
        upper = _as_float(builder, _pick(builder, words, rank - 1, self._per_word - 1))
        if self.element.bytes == 1:
            lower = builder.op("Cast", _pick(builder, words, rank - 1, 2), to=ir.DataType.UINT8)
            shifted = builder.op("Mul", upper, _number(builder, 256))
            upper = builder.op("Add", shifted, _as_float(builder, lower))
        number = builder.op("Div", upper, _number(builder, 128))
        exponent = builder.op("Floor", number)
        leading = builder.op("Min", exponent, _number(builder, 1))
        digits = builder.op("Add", builder.op("Sub", number, exponent), leading)
        unbiased = builder.op("Sub", exponent, _number(builder, 127))
        return builder.op("Mul", digits, builder.op("Pow", _number(builder, 2), unbiased))


def start_in_panels(builder: Builder, columns: ir.Value, lines: int, width: int) -> ir.Value:
    """Return where each column starts, among panels of so many lines."""
    across, size = (builder.scalar(n, ir.DataType.INT64) for n in (width, lines * width))
    panel = builder.op("Mul", builder.op("Div", columns, across), size)
    return builder.op("Add", panel, builder.op("Mod", columns, across))


def _pick(builder: Builder, value: ir.Value, axis: int, index: int) -> ir.Value:
    return builder.op("Gather", value, builder.scalar(index, ir.DataType.INT64), axis=axis)


def _number(builder: Builder, value: float) -> ir.Value:
    return builder.scalar(value, ir.DataType.FLOAT)


def _as_float(builder: Builder, value: ir.Value) -> ir.Value:
    return builder.op("Cast", value, to=ir.DataType.FLOAT)
