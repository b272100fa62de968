"""The number types of rounded products. Each is a row here, and `csrc/product/NAME.c` in C."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.isa import BYTE_PAIRS, VECTORS, Needs
from graphpass.graph.constants import Array
from graphpass.passes.precision import NumberType, mark_of

_SHORTS_IN_BLOCK, _BYTES_IN_BLOCK = 256, 64
_ROW_LENGTH, _COLUMN_LENGTH, _BYTES_LENGTH = 32750, 65500, 178


@dataclass(frozen=True, kw_only=True)
class ProductFormat(NumberType):
    """Where a format may be None, that stands for float32, in which nothing is rounded."""

    dtype: ir.DataType
    block: int
    """So many items of the depth share a scale, at most."""
    least_scales: Callable[[Array, bool], Array] = field(repr=False)
    """Takes a block as [matrix, word, item in the word, column], and whether it is on the left."""
    has_sums: bool = False
    """Whether the weights store their sums, because the other operand is unsigned."""
    constants: dict[str, int] = field(repr=False, compare=False)
    """The layout relies on these constants of the C."""
    needs: Needs = field(repr=False)
    max_overhead: float = field(repr=False)
    """A product gains as long as rounding and scaling add at most this share to its work."""


def _short_scales(words: Array, is_left: bool) -> Array:
    peaks = np.abs(words).max(axis=(1, 2))
    lengths = np.sqrt(np.square(words).sum(axis=1).sum(axis=1))
    most = _ROW_LENGTH if is_left else _COLUMN_LENGTH
    return np.asarray(np.maximum(peaks / _ROW_LENGTH, lengths / most))


def _byte_scales(words: Array, is_left: bool) -> Array:
    peaks, squares = np.abs(words).max(axis=(1, 2)), np.square(words).sum(axis=1)
    # Two neighbours, each times up to 255, have to add up within 16 bits.
    pairs = np.abs(words[:, :, 0::2] + words[:, :, 1::2]).max(axis=(1, 2))
    halves = np.sqrt(squares[:, 0::2] + squares[:, 1::2]).max(axis=1)
    return np.asarray(np.max([peaks / 127, pairs / 127, halves / _BYTES_LENGTH], axis=0))


INT16 = ProductFormat(
    name="int16",
    bits=16,
    dtype=ir.DataType.INT16,
    block=_SHORTS_IN_BLOCK,
    least_scales=_short_scales,
    constants={
        "GP_SHORTS_IN_BLOCK": _SHORTS_IN_BLOCK,
        "GP_ROW_LENGTH": _ROW_LENGTH,
        "GP_COLUMN_LENGTH": _COLUMN_LENGTH,
    },
    needs=VECTORS,
    max_overhead=0.3,
)
INT8 = ProductFormat(
    name="int8",
    bits=8,
    dtype=ir.DataType.INT8,
    block=_BYTES_IN_BLOCK,
    least_scales=_byte_scales,
    has_sums=True,
    constants={"GP_BYTES_IN_BLOCK": _BYTES_IN_BLOCK, "GP_BYTES_LENGTH": _BYTES_LENGTH},
    needs=BYTE_PAIRS,
    max_overhead=0.5,
)

FORMATS = (INT16, INT8)
"""The most exact comes first."""


def take_format(holder: ir.Node | ir.Value, *, weights_right: bool = True) -> ProductFormat | None:
    """Return the format of a layer's kernel, and note in the layer's mark that it was taken.

    Only int16 can round a right operand while the model runs.
    """
    if (mark := mark_of(holder)) is None:
        return None
    assert isinstance(mark.wanted, ProductFormat)
    taken = mark.taken = mark.wanted if weights_right else INT16
    return taken
