"""The number types of rounded products. Each is a row here, and `csrc/product/NAME.c` in C."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.isa import BYTE_PAIRS, VECTORS, Feature, Needs
from graphpass.graph.constants import Array
from graphpass.passes.precision import NumberType, mark_of

ROTATED_LINE = 16
_LONG_BLOCK, _SHORT_BLOCK = 256, 64
_ROW_LENGTH, _COLUMN_LENGTH, _HALF_LENGTH = 32750, 65500, 178


@dataclass(frozen=True, kw_only=True)
class ProductFormat(NumberType):
    """Where a format may be None, that stands for float32, in which nothing is rounded."""

    dtype: ir.DataType
    block: int
    """So many items of the depth share a scale, at most."""
    least_scales: Callable[[Array, bool], Array] = field(repr=False)
    """Takes a block as [item, column], and whether it is the left operand."""
    offsets: Callable[[Array], Array] | None = field(default=None, repr=False)
    """With this, the left operand has 128 added. It gives the word of a column that undoes that."""
    is_rotated: bool = False
    rounds_columns: bool = True
    """Whether the right operand can be rounded while the model runs."""
    constants: dict[str, int] = field(repr=False, compare=False)
    """The layout relies on these constants of the C."""
    needs: Needs = field(repr=False)
    times: dict[Feature, float] = field(repr=False, compare=False)
    """The time of a multiply-add against float32, by the best feature of a CPU that gains."""


def _short_scales(items: Array, is_left: bool) -> Array:
    peaks, lengths = np.abs(items).max(axis=0), np.sqrt(np.square(items).sum(axis=0, dtype=float))
    most = _ROW_LENGTH if is_left else _COLUMN_LENGTH
    return np.asarray(np.maximum(peaks / _ROW_LENGTH, lengths / most))


def _byte_scales(items: Array, is_left: bool) -> Array:
    return np.asarray(np.abs(items).max(axis=0) / 127)


def _byte_offsets(integers: Array) -> Array:
    return np.asarray(-128 * integers.sum(axis=0, dtype=np.int32))[:, None]


def _sums_of_halves(items: Array) -> Array:
    """A half has the first two items of each word, or the last two."""
    return np.asarray(items.reshape(-1, 2, 2, items.shape[1]).sum(axis=(0, 2)))


def _pair_scales(items: Array, is_left: bool) -> Array:
    # Two neighbours, each times up to 255, have to add up within 16 bits.
    pairs = _byte_scales(items[0::2] + items[1::2], is_left)
    halves = np.sqrt(_sums_of_halves(np.square(items))).max(axis=0) / _HALF_LENGTH
    return np.asarray(np.max([_byte_scales(items, is_left), pairs, halves], axis=0))


def _pair_offsets(integers: Array) -> Array:
    return (-_sums_of_halves(integers)).T.astype(np.int16, order="C")


_LINE = {"GP_ROTATED_LINE": ROTATED_LINE}

INT16 = ProductFormat(
    name="int16",
    bits=16,
    dtype=ir.DataType.INT16,
    block=_LONG_BLOCK,
    least_scales=_short_scales,
    constants=_LINE
    | {
        "GP_LONG_BLOCK": _LONG_BLOCK,
        "GP_ROW_LENGTH": _ROW_LENGTH,
        "GP_COLUMN_LENGTH": _COLUMN_LENGTH,
    },
    needs=VECTORS,
    times={Feature.VNNI: 0.5, Feature.AVX512: 0.8, Feature.AVX2: 0.55},
)
INT8 = ProductFormat(
    name="int8",
    bits=8,
    dtype=ir.DataType.INT8,
    block=_LONG_BLOCK,
    least_scales=_byte_scales,
    offsets=_byte_offsets,
    is_rotated=True,
    constants=_LINE | {"GP_LONG_BLOCK": _LONG_BLOCK},
    needs=BYTE_PAIRS,
    times={Feature.VNNI: 0.25, Feature.DOTPROD: 0.25},
)
INT8_PAIRS = ProductFormat(
    name="int8_pairs",
    bits=8,
    dtype=ir.DataType.INT8,
    block=_SHORT_BLOCK,
    least_scales=_pair_scales,
    offsets=_pair_offsets,
    is_rotated=True,
    rounds_columns=False,
    constants=_LINE | {"GP_SHORT_BLOCK": _SHORT_BLOCK, "GP_HALF_LENGTH": _HALF_LENGTH},
    needs=BYTE_PAIRS,
    times={Feature.AVX512: 0.4, Feature.AVX2: 0.28},
)

FORMATS = (INT16, INT8, INT8_PAIRS)
"""The most exact comes first."""


def take_format(holder: ir.Node | ir.Value, *, weights_right: bool = True) -> ProductFormat | None:
    """Return the format of a layer's kernel, and note in the layer's mark that it was taken."""
    if (mark := mark_of(holder)) is None:
        return None
    assert isinstance(mark.wanted, ProductFormat)
    taken = mark.taken = mark.wanted if weights_right or mark.wanted.rounds_columns else INT16
    return taken
