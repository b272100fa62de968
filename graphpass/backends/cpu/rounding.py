"""Rounding a block of weights to the integers of a product's format.

    weights[item, column] = factors[item] * (rotation.T @ integers)[item, column] * scales[column]

A kernel multiplies its input by the factors, and rotates it. So neither the unit of a feature nor
an outlier among the features sets the step to which the others are rounded.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from graphpass.backends.cpu.formats import ROTATED_LINE, ProductFormat
from graphpass.graph.constants import Array

_COLUMNS_AT_ONCE = 1024
"""So many stay in the cache, and BLAS starts no threads for them."""
_LARGE_COLUMN, _MOST_OUTLYING = 16, 4
_LEAST_FACTOR, _LEAST_SCALE = 2.0**-112, 2.0**-80
"""The weights of a dead channel can be far smaller, and would lead to slow subnormals."""


@dataclass(frozen=True)
class RoundedBlock:
    factors: Array
    integers: Array
    scales: Array
    """Like the factors, they are float32 whose lower half is 0, which ONNX's ops can decode."""


def round_block(
    weights: Array, product: ProductFormat, is_left: bool, input_sizes: Array | None = None
) -> RoundedBlock:
    """The weights are finite, and [item, column]."""
    sizes = _sizes_of_items(weights)
    if input_sizes is not None and product.is_rotated:
        sizes /= _damping(sizes.astype(np.float64) * input_sizes)
    factors = _as_factors(sizes, product.bits, is_left)
    integers = np.empty(weights.shape, product.dtype.numpy())
    scales = np.empty(weights.shape[1], np.float32)
    for first in range(0, len(scales), _COLUMNS_AT_ONCE):
        own = slice(first, first + _COLUMNS_AT_ONCE)
        balanced = weights[:, own] / _nonzero(factors)[:, None]
        integers[:, own], scales[own] = _round_columns(balanced, product, is_left)
    return RoundedBlock(factors, integers, scales)


@functools.cache
def rotation(lines: int) -> Array:
    """Return the orthogonal matrix that mixes the lines of a block. See `product/rotation.h`."""
    matrix, first = np.zeros((lines, lines), np.float32), 0
    while first < lines:
        group = np.arange(1 << (lines - first).bit_length() - 1)
        flips = np.bitwise_count(group[:, None] & group) + np.bitwise_count(group & group >> 1 & 5)
        own = slice(first, first + len(group))
        matrix[own, own] = (-1.0) ** flips / np.sqrt(len(group))
        first += len(group)
    return matrix


def _sizes_of_items(weights: Array) -> Array:
    """Return the size of each item's weights. A column in far larger units does not count more."""
    peaks = np.abs(weights).max(axis=1)
    squares = weights / _nonzero(peaks)[:, None]
    np.square(squares, out=squares)
    columns = squares.sum(axis=0)
    most = _typical(columns) * _LARGE_COLUMN**2
    rows = np.einsum("ij,j->i", squares, most / np.maximum(columns, most))
    return np.asarray(peaks * np.sqrt(rows / _nonzero(rows.max())))


def _damping(terms: Array) -> Array:
    """An item whose terms are larger than most gives the root of that excess to its weights.

    That leaves the least error. The others get no more, as other inputs may well have them larger.
    """
    usual = max(_typical(terms), float(np.sqrt(np.mean(np.square(terms)))) / _MOST_OUTLYING)
    return np.asarray(np.sqrt(np.maximum(terms / usual, 1)))


def _as_factors(sizes: Array, bits: int, is_left: bool) -> Array:
    # An input then overflows only if one of its products does. The scales of the left operand are
    # applied last, so they have to be about 1 or more.
    factors = sizes * 2.0 ** (-bits if is_left else 3 - bits)
    least = np.clip(factors.max() * 2.0**-26, np.finfo(np.float32).tiny, _LEAST_FACTOR)
    return np.where(sizes > 0, _rounded_up(np.maximum(factors, least)), 0)


def _round_columns(weights: Array, product: ProductFormat, is_left: bool) -> tuple[Array, Array]:
    """Every weight keeps its sign, so that an infinite input gives what it does in float32."""
    turn = rotation(len(weights) // ROTATED_LINE) if product.is_rotated else None
    integers, scales = np.empty_like(weights), np.zeros(weights.shape[1], np.float32)
    open_columns = np.arange(len(scales))
    while len(open_columns):
        rotated = weights if turn is None else _rotated(turn, weights)
        least = np.maximum(product.least_scales(rotated, is_left), _LEAST_SCALE)
        steps = scales[open_columns] = np.maximum(_rounded_up(least), scales[open_columns])
        rounded = np.rint(rotated / steps)
        if turn is None:
            return np.where(rounded == 0, np.sign(weights), rounded), scales
        integers[:, open_columns] = rounded
        # What a rotation restores is 0, or at least a quarter.
        is_lost = (_rotated(turn.T, rounded) * np.sign(weights) < 0.1) & (weights != 0)
        again = is_lost.any(axis=0)
        weights, is_lost, open_columns = weights[:, again], is_lost[:, again], open_columns[again]
        weights = weights + is_lost * np.sign(weights) * (steps[again] / 2)
    return integers, scales


def _rotated(turn: Array, items: Array) -> Array:
    by_lane = items.reshape(len(turn), ROTATED_LINE, -1).swapaxes(0, 1)
    rotated = np.empty(items.shape, np.float32)
    np.matmul(turn, by_lane, out=rotated.reshape(len(turn), ROTATED_LINE, -1).swapaxes(0, 1))
    return rotated


def _typical(sizes: Array) -> float:
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0


def _nonzero(sizes: Array) -> Array:
    return np.where(sizes > 0, sizes, 1)


def _rounded_up(scales: Array) -> Array:
    """Return the next float32 whose lower half is 0."""
    bits = (scales.astype(np.float32).view(np.uint32) | 0xFFFF) + 1
    return np.asarray(bits.view(np.float32))
