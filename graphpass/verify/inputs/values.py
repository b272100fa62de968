"""Drawing the values of a model's inputs."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.formats.maps import map_parts
from graphpass.graph.constants import Array
from graphpass.graph.walk import operand, users
from graphpass.ops.standard import attribute
from graphpass.runtime.setup import Feed
from graphpass.shapes.analysis import Facts
from graphpass.verify.dataflow import size_sources
from graphpass.verify.feeds import required_inputs
from graphpass.verify.inputs.hints import Hints, read_hints
from graphpass.verify.inputs.parameters import parameter_values
from graphpass.verify.inputs.sizes import Sizes
from graphpass.verify.inputs.thresholds import input_thresholds

_KNOB_SIZE = 4
"""A float input this small is likely a speed or a temperature, and is normally near 1."""
_WORDS = ("one", "Two", "three 3", "")


class Spread(enum.Enum):
    PLAIN = enum.auto()
    """Normal floats, and small positive integers."""
    WIDE = enum.auto()
    """Normal numbers of either type, times the style's scale."""
    WHOLE = enum.auto()
    """Whole numbers around 0, which often tie with each other and with constants."""
    MIXED = enum.auto()
    """Numbers whose sizes span several powers of ten."""
    THRESHOLDS = enum.auto()
    """Numbers at and around the thresholds that each input meets."""
    BEYOND = enum.auto()
    """Numbers past all those thresholds, on the side of the style's sign."""
    ZEROS = enum.auto()
    ONES = enum.auto()
    """The last resorts: integers of unknown meaning are all 0, or all such numbers are 1."""


@dataclass(frozen=True)
class Style:
    turn: int = 0
    """Picks among the values that steer a model, so that the cases take different branches."""
    spread: Spread = Spread.PLAIN
    scale: float = 1.0
    sign: int = 0
    """+1 or -1 gives every number that sign."""
    is_bold: bool = False
    """Whether the spread also applies to inputs that set the sizes of inner values."""


@dataclass(frozen=True)
class _Input:
    value: ir.Value
    hints: Hints
    thresholds: list[float]
    sets_sizes: bool


class Values:
    def __init__(
        self, models: Sequence[ir.Model], facts: Facts, random: np.random.Generator
    ) -> None:
        """The inputs are those of the first model, and the thresholds those of all."""
        self._model, self._facts, self._random = models[0], facts, random
        sources = size_sources(self._model)
        self._inputs = [
            _Input(
                value,
                read_hints(value, self._model, facts),
                input_thresholds(value.name or "", models),
                value in sources,
            )
            for value in required_inputs(self._model)
        ]

    @property
    def can_vary(self) -> bool:
        """Whether any input is free to take values of another scale."""
        return any(
            not (i.sets_sizes or i.hints.is_mask or i.hints.tables or i.hints.is_position)
            for i in self._inputs
        )

    @property
    def have_thresholds(self) -> bool:
        return any(i.thresholds and not i.hints.is_mask for i in self._inputs)

    def feed(self, sizes: Sizes, style: Style) -> Feed:
        feed: Feed = {}
        for entry in self._inputs:
            name, kind = entry.value.name or "", entry.value.type
            while isinstance(kind, ir.OptionalType):
                kind = kind.elem_type
            if (parts := map_parts(kind)) is not None:
                feed[name] = self._map(entry, *parts, style)
                continue
            if kind is None or kind.dtype is None:
                raise RunError(f"the type of its input {name!r} is not declared")
            if isinstance(kind, ir.SequenceType):
                feed[name] = [self._array(entry, kind.dtype, sizes, style) for _ in range(2)]
            else:
                feed[name] = self._array(entry, kind.dtype, sizes, style)
        if style.turn == 1:  # An optimizer must not have taken a default for a constant.
            for value in self._model.graph.inputs:
                if value.const_value is not None and value.const_value.dtype.is_floating_point():
                    default = value.const_value.numpy()
                    feed[value.name or ""] = np.asarray(default * 1.25, default.dtype)
        return feed

    def _map(
        self, entry: _Input, key_type: ir.DataType, item: ir.Value, style: Style
    ) -> dict[Any, Any]:
        """The keys are those of the DictVectorizer that reads the map."""
        keys: list[Any] = list(_WORDS if key_type == ir.DataType.STRING else range(4))
        for node in users(entry.value):
            keys = attribute(node, "string_vocabulary") or attribute(node, "int64_vocabulary", keys)
        dtype = item.dtype or ir.DataType.FLOAT
        if dtype == ir.DataType.STRING:
            items = self._random.choice(_WORDS, len(keys))
        else:
            items = self._numbers(entry, dtype, (len(keys),), style).astype(dtype.numpy())
        return dict(zip(keys, items.tolist(), strict=True))

    def _array(self, entry: _Input, dtype: ir.DataType, sizes: Sizes, style: Style) -> Array:
        shape = sizes.shapes[entry.value.name or ""]
        if dtype == ir.DataType.STRING:
            return np.array(self._words(entry, shape, style), object)
        if dtype == ir.DataType.BOOL:
            data = self._flags(entry, shape, sizes, style)
        else:
            data = self._meaningful(entry, dtype, shape, sizes, style)
            if data is None:
                data = self._numbers(entry, dtype, shape, style)
            if not dtype.is_floating_point():
                data = np.rint(data)
            elif entry.hints.not_finite and style.spread == Spread.WHOLE:
                special = self._random.choice(entry.hints.not_finite, shape)
                data = np.where(self._random.random(shape) < 0.2, special, data)
            if entry.hints.is_divisor:
                data = np.where(np.abs(data) < 1, np.where(data < 0, -1, 1) + data, data)
            if dtype.is_integer() or dtype == ir.DataType.FLOAT16:
                clipped = np.clip(data, float(dtype.min), float(dtype.max))
                data = np.where(np.isfinite(data), clipped, data)
        return np.broadcast_to(data, shape).astype(dtype.numpy())

    def _words(self, entry: _Input, shape: tuple[int, ...], style: Style) -> Any:
        """An encoder may refuse words that it does not know, so only some cases have those."""
        known = [word for word in entry.hints.categories if isinstance(word, str)]
        is_plain = known and style.spread != Spread.MIXED
        return self._random.choice(known if is_plain else [*known, *_WORDS], shape)

    def _flags(self, entry: _Input, shape: tuple[int, ...], sizes: Sizes, style: Style) -> Any:
        if math.prod(shape) == 1:
            return style.turn % 2 == 0 if style.turn < 4 else self._random.random() < 0.5
        if entry.hints.is_mask:
            return self._mask(shape, sizes, style)
        return self._random.random(shape) < 0.7

    def _meaningful(
        self, entry: _Input, dtype: ir.DataType, shape: tuple[int, ...], sizes: Sizes, style: Style
    ) -> Any:
        """Values for an input whose meaning is known, or else None."""
        hints, count = entry.hints, math.prod(shape)
        is_last_resort = style.spread in (Spread.ZEROS, Spread.ONES)
        if hints.parameter is not None and not is_last_resort:
            node, index = hints.parameter.node, hints.parameter.index
            data = sizes.concrete.shape(self._facts[operand(node, 0)].shape)
            if (numbers := parameter_values(node, index, count, data)) is not None:
                return np.reshape(numbers, shape)
        if hints.is_mask and (style.turn < 3 or "mask" in (entry.value.name or "").lower()):
            return self._mask(shape, sizes, style)
        keys = [key for key in hints.categories if not isinstance(key, str)]
        if keys and style.spread == Spread.PLAIN:
            return self._random.choice(keys, shape)
        if dtype.is_floating_point() and not hints.tables:
            return None
        if hints.attended is not None:
            return sizes.past + _row_length(sizes) - hints.attended
        if is_last_resort:
            return None
        if hints.is_position and shape and style.turn < 3:
            return np.minimum(sizes.past + np.arange(shape[-1]), _bounds(hints, sizes)[1])
        if hints.tables:
            return self._indices(entry, shape, sizes, style)
        if hints.tested and count == 1 and style.spread == Spread.PLAIN:
            choices = [*hints.tested, hints.tested[0] // 2, hints.tested[-1] + 1]
            return choices[style.turn % len(choices)]
        if hints.is_length:
            longest = hints.max_length and sizes.concrete.size(hints.max_length)
            return np.maximum((longest or _row_length(sizes)) - np.arange(count), 1).reshape(shape)
        return None

    def _indices(self, entry: _Input, shape: tuple[int, ...], sizes: Sizes, style: Style) -> Any:
        low, high = _bounds(entry.hints, sizes)
        if high == math.inf:
            high = low + 1
        indices = self._random.integers(low, int(max(low, high)), shape, endpoint=True)
        if style.spread != Spread.THRESHOLDS:
            return indices
        special = [low, high, *(number for number in entry.thresholds if low <= number <= high)]
        return np.where(
            self._random.random(shape) < 0.5, self._random.choice(special, shape), indices
        )

    def _mask(self, shape: tuple[int, ...], sizes: Sizes, style: Style) -> Array:
        """Ones, with padding at the end of the last row, or holes, in some of the cases."""
        mask = np.ones(shape)
        if not mask.size or not shape or style.turn == 0:
            return mask
        rows, length = mask.reshape(-1, shape[-1]), shape[-1]
        if style.turn == 1:
            rows[-1, length - length // 4 :] = 0
        elif 2 < sizes.past < length:
            rows[-1, 1 : sizes.past : 3] = 0
        elif style.turn > 2:  # A row that hides everything has no defined result.
            rows[:, 1:] = self._random.random((len(rows), length - 1)) < 0.7
        return mask

    def _numbers(
        self, entry: _Input, dtype: ir.DataType, shape: tuple[int, ...], style: Style
    ) -> Any:
        spread, is_float = style.spread, dtype.is_floating_point()
        if spread == Spread.ONES or (spread == Spread.ZEROS and not is_float):
            return np.full(shape, int(spread == Spread.ONES))
        if spread in (Spread.PLAIN, Spread.ZEROS) or (entry.sets_sizes and not style.is_bold):
            return self._plain(entry, dtype, shape, style)
        normal = self._random.standard_normal(shape)
        if style.sign or not dtype.is_signed():
            normal = np.abs(normal) * (style.sign or 1)
        if spread == Spread.WHOLE:
            return np.rint(normal * 2 * style.scale)
        if spread == Spread.MIXED:
            return normal * 10 ** self._random.uniform(-3 if is_float else 0, 2, shape)
        if spread == Spread.THRESHOLDS:
            thresholds = self._random.choice(entry.thresholds or [0.0], shape)
            distances = self._random.choice([0, 0.01, 0.3, 1], shape)
            return thresholds + normal * distances * np.maximum(np.abs(thresholds), 2)
        if spread == Spread.BEYOND:
            last = (max if style.sign > 0 else min)(entry.thresholds, default=0.0)
            return last + normal * max(abs(last) / 4, 2)
        return normal * (style.scale if is_float else max(style.scale, 2))

    def _plain(
        self, entry: _Input, dtype: ir.DataType, shape: tuple[int, ...], style: Style
    ) -> Any:
        is_small = math.prod(shape) <= _KNOB_SIZE
        if not dtype.is_floating_point():
            if dtype.itemsize == 1:  # These are pixels or quantized data.
                return self._random.integers(int(dtype.min), int(dtype.max), shape, endpoint=True)
            return self._random.integers(1, 4 if is_small else 10, shape)
        if is_small and len(shape) <= 1 and (style.turn < 2 or entry.sets_sizes):
            return self._random.uniform(0.5, 1.5, shape) * (style.sign or 1)
        normal = self._random.standard_normal(shape)
        return np.abs(normal) * style.sign if style.sign else normal


def _bounds(hints: Hints, sizes: Sizes) -> tuple[int, float]:
    """The least and the greatest value that stays inside every table of known size."""
    lows, high = [], math.inf
    for table, reader in hints.tables:
        if (size := sizes.concrete.size(table)) is not None:
            first, last = sorted([reader.source_of(0), reader.source_of(size - 1)])
            lows.append(math.ceil(first))
            high = min(high, math.floor(last))
    low = max(lows, default=0)
    return (max(low, 0) if high >= 0 else low), high


def _row_length(sizes: Sizes) -> int:
    """The number of tokens: the second axis of the first input that has one."""
    return next((shape[1] for shape in sizes.shapes.values() if len(shape) > 1), 1)
