"""An input is described by the kind of values that it takes, and is sampled from that."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.formats.maps import map_parts
from graphpass.graph.constants import Array
from graphpass.shapes.dims import Dim, Shape
from graphpass.verify.inputs.parameters import parameter_values
from graphpass.verify.inputs.readers import Reader
from graphpass.verify.inputs.sizes import Sizes
from graphpass.verify.inputs.styles import Padding, Spread, Style

WORDS = ("one", "Two", "three 3", "")
_SETTING_SIZE = 4
"""A float input this small is likely a speed or a temperature, and is normally near 1."""


@dataclass(frozen=True)
class Draw:
    """What one array is drawn for."""

    dtype: ir.DataType
    shape: tuple[int, ...]
    sizes: Sizes
    style: Style
    random: np.random.Generator

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def pattern(self) -> Array:
        return self.style.padding.pattern(self.shape, self.random)

    def choice(self, options: Any) -> Any:
        return self.random.choice(options, self.shape)

    def share(self, chance: float) -> Any:
        return self.random.random(self.shape) < chance


@dataclass(frozen=True)
class Number:
    """Data, which may take any value."""

    thresholds: tuple[float, ...] = ()
    """The values at which a model changes its behaviour."""
    categories: tuple[float, ...] = ()
    """The numbers that an encoder knows."""
    not_finite: tuple[float, ...] = ()
    """The NaN and the infinities that the model tests for."""
    is_divisor: bool = False
    """Whether it divides as an integer, which makes a 0 an error."""
    sets_sizes: bool = False

    def sample(self, draw: Draw) -> Any:
        if draw.dtype == ir.DataType.BOOL:
            return draw.share(0.7)
        data = self._numbers(draw)
        if not draw.dtype.is_floating_point():
            data = np.rint(data)
        elif self.not_finite and draw.style.spread == Spread.WHOLE:
            data = np.where(draw.share(0.2), draw.choice(self.not_finite), data)
        if self.is_divisor:
            data = np.where(np.abs(data) < 1, np.where(data < 0, -1, 1) + data, data)
        return data

    def _numbers(self, draw: Draw) -> Any:
        style, is_float = draw.style, draw.dtype.is_floating_point()
        spread = style.spread
        if spread == Spread.ONES or (spread == Spread.ZEROS and not is_float):
            return np.full(draw.shape, int(spread == Spread.ONES))
        if spread.is_ordinary or spread == Spread.ZEROS or (self.sets_sizes and not style.is_bold):
            return self._ordinary(draw)
        normal = draw.random.standard_normal(draw.shape)
        if style.sign or not draw.dtype.is_signed():
            normal = np.abs(normal) * (style.sign or 1)
        if spread == Spread.WHOLE:
            has_empty_rows = style.padding == Padding.WHOLE_ROW and len(draw.shape) > 1
            return np.rint(normal * 2 * style.scale) * (draw.pattern() if has_empty_rows else 1)
        if spread == Spread.MIXED:
            return normal * 10 ** draw.random.uniform(-3 if is_float else 0, 2, draw.shape)
        if spread == Spread.THRESHOLDS:
            thresholds = draw.choice(self.thresholds or [0.0])
            distances = draw.choice([0, 0.01, 0.3, 1])
            return thresholds + normal * distances * np.maximum(np.abs(thresholds), 2)
        if spread == Spread.BEYOND:
            last = (max if style.sign > 0 else min)(self.thresholds, default=0.0)
            return last + normal * max(abs(last) / 4, 2)
        return normal * (style.scale if is_float else max(style.scale, 2))

    def _ordinary(self, draw: Draw) -> Any:
        dtype, style, is_small = draw.dtype, draw.style, draw.count <= _SETTING_SIZE
        if self.categories and style.spread.is_ordinary:
            return draw.choice(self.categories)
        if dtype.is_floating_point():
            is_setting = is_small and len(draw.shape) <= 1
            if is_setting and (style.spread != Spread.PLAIN or self.sets_sizes):
                return draw.random.uniform(0.5, 1.5, draw.shape) * (style.sign or 1)
            normal = draw.random.standard_normal(draw.shape)
            return np.abs(normal) * style.sign if style.sign else normal
        if style.spread == Spread.MASKS and not is_small:
            return draw.pattern()
        if dtype.itemsize == 1:  # These are pixels or quantized data.
            return draw.random.integers(int(dtype.min), int(dtype.max), draw.shape, endpoint=True)
        return draw.random.integers(1, 4 if is_small else 10, draw.shape)


@dataclass(frozen=True)
class Mask:
    """Zeros hide positions, and other values show them."""

    numbers: Number | None = None
    """What else the input may be, if its use leaves a doubt."""

    def sample(self, draw: Draw) -> Any:
        if self.numbers is None or draw.style.spread.is_ordinary:
            return draw.pattern()
        return self.numbers.sample(draw)


@dataclass(frozen=True)
class Bias:
    """Numbers that are added to the scores of a softmax, where the lowest hide a position."""

    numbers: Number

    def sample(self, draw: Draw) -> Any:
        data = self.numbers.sample(draw)
        if draw.style.spread != Spread.MASKS or not draw.shape:
            return data
        lowest = draw.random.choice([-np.inf, float(draw.dtype.min)], (*draw.shape[:-1], 1))
        return np.where(draw.pattern(), data, lowest)


@dataclass(frozen=True)
class Choice:
    """A single value that picks what the model does."""

    options: tuple[int, ...]
    numbers: Number | None = None

    def sample(self, draw: Draw) -> Any:
        if self.numbers is not None and not draw.style.spread.is_ordinary:
            return self.numbers.sample(draw)
        if draw.style.option is None:
            return draw.choice(self.options)
        return self.options[draw.style.option % len(self.options)]


@dataclass(frozen=True)
class Index:
    """Positions in one or more tables."""

    tables: tuple[tuple[Dim, Reader], ...]
    """The size of each, and the op that looks the input up in it."""
    numbers: Number
    tested: tuple[int, ...]
    """The indices that the model looks for, such as that of a padding token."""

    def sample(self, draw: Draw) -> Any:
        spread = draw.style.spread
        if spread.is_last_resort:
            return self.numbers.sample(draw)
        low, high = self._bounds(draw.sizes)
        indices = draw.random.integers(low, high, draw.shape, endpoint=True)
        if spread == Spread.MASKS and (tokens := [n for n in self.tested if low <= n <= high]):
            return np.where(draw.pattern(), indices, draw.random.choice(tokens))
        if spread != Spread.THRESHOLDS:
            return indices
        special = [low, high, *(n for n in self.numbers.thresholds if low <= n <= high)]
        return np.where(draw.share(0.5), draw.choice(special), indices)

    def _bounds(self, sizes: Sizes) -> tuple[int, int]:
        """Return the least and the greatest value that stays inside every table of known size."""
        lows, highs = [], []
        for table, reader in self.tables:
            if (size := sizes.concrete.size(table)) is not None:
                first, last = sorted([reader.source_of(0), reader.source_of(size - 1)])
                lows.append(math.ceil(first))
                highs.append(math.floor(last))
        low, high = max(lows, default=0), min(highs, default=1)
        low = max(low, 0) if high >= 0 else low
        return low, max(low, high)


@dataclass(frozen=True)
class Length:
    """For each row of a batch, how many of its positions count."""

    longest: Dim | None
    numbers: Number

    def sample(self, draw: Draw) -> Any:
        if draw.style.spread.is_last_resort:
            return self.numbers.sample(draw)
        longest = self.longest and draw.sizes.concrete.size(self.longest)
        padding = draw.style.padding
        if padding not in (Padding.NONE, Padding.WHOLE_ROW):
            padding = Padding.RIGHT
        rows = padding.pattern((draw.count, longest or draw.sizes.tokens), draw.random)
        return rows.sum(-1).reshape(draw.shape)


@dataclass(frozen=True)
class Attended:
    """The length of the cache and the new tokens together, as GroupQueryAttention takes it."""

    short_by: int
    numbers = None

    def sample(self, draw: Draw) -> Any:
        return draw.sizes.past + draw.sizes.tokens - self.short_by


@dataclass(frozen=True)
class Parameter:
    """What an op takes as a shape, as axes or the like."""

    reader: Reader
    data: Shape | None
    """The shape of the op's first operand."""
    numbers: Number

    def sample(self, draw: Draw) -> Any:
        data = draw.sizes.concrete.shape(self.data)
        values = parameter_values(self.reader.node, self.reader.index, draw.count, data)
        if values is None or draw.style.spread.is_last_resort:
            return self.numbers.sample(draw)
        return np.reshape(values, draw.shape)


@dataclass(frozen=True)
class Text:
    known: tuple[str, ...]
    numbers = None

    def sample(self, draw: Draw) -> Any:
        # An encoder may refuse words that it does not know, so only some cases have those.
        is_plain = self.known and draw.style.spread != Spread.MIXED
        return draw.choice(self.known if is_plain else [*self.known, *WORDS])


Kind: TypeAlias = Number | Mask | Bias | Choice | Index | Length | Attended | Parameter | Text
"""Each samples something that broadcasts to the draw's shape, and converts to its type."""


@dataclass(frozen=True, eq=False)
class InputSpec:
    """The description of one input."""

    value: ir.Value
    kind: Kind
    keys: tuple[Any, ...] = ()
    """Those of a map."""

    @property
    def name(self) -> str:
        return self.value.name or ""

    @property
    def is_weight(self) -> bool:
        """Whether it holds floats that only enter arithmetic."""
        is_float = self.value.dtype is not None and self.value.dtype.is_floating_point()
        return is_float and isinstance(self.kind, Number | Bias) and self.is_data

    @property
    def numbers(self) -> Number | None:
        """What the input takes in the cases that explore other values."""
        return self.kind if isinstance(self.kind, Number) else self.kind.numbers

    @property
    def is_data(self) -> bool:
        """Whether it is free to take values of another scale."""
        is_free = not isinstance(self.kind, Index | Parameter)
        return is_free and self.numbers is not None and not self.numbers.sets_sizes

    @property
    def may_be_padded(self) -> bool:
        if isinstance(self.kind, Number):
            return self.value.dtype is not None and self.value.dtype.is_integer()
        if isinstance(self.kind, Index):
            return bool(self.kind.tested)
        return isinstance(self.kind, Mask | Bias | Length)

    def sample(self, sizes: Sizes, style: Style, random: np.random.Generator) -> Any:
        declared, default = self.value.type, self.value.const_value
        while isinstance(declared, ir.OptionalType):
            declared = declared.elem_type
        if (parts := map_parts(declared)) is not None:
            draw = Draw(
                parts[1].dtype or ir.DataType.FLOAT, (len(self.keys),), sizes, style, random
            )
            return dict(zip(self.keys, self._array(draw).tolist(), strict=True))
        if declared is None or declared.dtype is None:
            raise RunError(f"the type of its input {self.name!r} is not declared")
        stored = () if default is None else tuple(default.shape.numpy())
        draw = Draw(declared.dtype, sizes.shapes.get(self.name, stored), sizes, style, random)
        if isinstance(declared, ir.SequenceType):
            return [self._array(draw) for _ in range(2)]
        if (
            self.is_weight
            and default is not None
            and stored == draw.shape
            and default.numpy().any()
        ):
            # Weights stay near their defaults, so that the model stays in its working range.
            factors = 1 + random.random(stored, np.float32) / 4
            return np.asarray(default.numpy() * factors, draw.dtype.numpy())
        return self._array(draw)

    def _array(self, draw: Draw) -> Array:
        dtype = draw.dtype
        if dtype == ir.DataType.STRING:
            return np.array(self.kind.sample(draw), object)
        data = self.kind.sample(draw)
        if dtype.is_integer() or dtype == ir.DataType.FLOAT16:
            clipped = np.clip(data, float(dtype.min), float(dtype.max))
            data = np.where(np.isfinite(data), clipped, data)
        return np.broadcast_to(data, draw.shape).astype(dtype.numpy())
