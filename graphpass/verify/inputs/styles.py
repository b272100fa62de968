"""A style says what the values of one set of generated inputs should look like."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np

from graphpass.graph.constants import Array


class Spread(enum.Enum):
    TYPICAL = enum.auto()
    """Like `PLAIN`, but a float input of a few elements, such as a temperature, is near 1."""
    PLAIN = enum.auto()
    """Normal floats, and small positive integers."""
    MASKS = enum.auto()
    """Like `TYPICAL`, but every input that could be a mask is one."""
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

    @property
    def is_ordinary(self) -> bool:
        return self in (Spread.TYPICAL, Spread.PLAIN, Spread.MASKS)

    @property
    def is_last_resort(self) -> bool:
        return self in (Spread.ZEROS, Spread.ONES)


class Padding(enum.Enum):
    """Which positions a mask hides."""

    NONE = enum.auto()
    RIGHT = enum.auto()
    LEFT = enum.auto()
    HOLES = enum.auto()
    WHOLE_ROW = enum.auto()
    NUMBERED = enum.auto()
    """Documents that share a row are numbered from 1, and padding follows them."""

    def pattern(self, shape: tuple[int, ...], random: np.random.Generator) -> Array:
        """Return zeros where a position is hidden. Rows run along the last axis of several."""
        length = next((size for size in reversed(shape) if size != 1), 1)
        mask = np.ones(shape)
        if self == Padding.NONE or not mask.size:
            return mask
        rows, position = mask.reshape(-1, length), np.arange(length)
        # Each row has a length of its own. As in a real batch, one is full and one is short.
        kept = random.integers(1 + length // 8, max(length, 2), (len(rows), 1))
        kept[-1] = min(kept[-1, 0], (length + 1) // 2)
        if len(rows) > 1:
            kept[0] = length
        if self == Padding.LEFT:
            rows[:] = position >= length - kept
        elif self == Padding.HOLES:
            rows[:, 1:] = random.random((len(rows), length - 1)) < 0.7
            rows[-1, 1:2], rows[-1, 2:3] = 0, 1
        elif self == Padding.NUMBERED:
            rows[:] = (position < kept) * (1 + (3 * position + 2) // (kept + 1))
        else:
            rows[:] = position < kept
        if self == Padding.WHOLE_ROW:
            rows[::-3] = 0
        return mask


@dataclass(frozen=True)
class Style:
    spread: Spread = Spread.PLAIN
    scale: float = 1.0
    sign: int = 0
    """+1 or -1 gives every number that sign."""
    padding: Padding = Padding.HOLES
    option: int | None = None
    """The option that every `Choice` takes. Without one, each draws its own."""
    overridden: frozenset[str] = frozenset()
    """The inputs with a default that are fed."""
    is_bold: bool = False
    """Whether the spread also applies to inputs that set the sizes of inner values."""
