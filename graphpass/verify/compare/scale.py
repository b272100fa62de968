"""The typical size of the elements around each element of a result.

An element near zero is usually what remains of a sum, and has the rounding error of its terms. So
errors are measured against the size of an element's peers, and not only against its own. Peers are
the whole result, but for parts that are clearly of a smaller scale: logits among masks of -1e9, or
a column of scores beside boxes.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from graphpass.graph.constants import Array

_SAMPLES = 2**14
_QUANTILE = 0.4
_MIN_RATIO = 16
"""A part is of another scale only if it is this many times smaller."""
_ODDS = 1e3
"""These are the odds against a part being so small by chance."""


def typical_size(sizes: Array) -> float:
    sample = sizes.ravel()[:: sizes.size // _SAMPLES | 1]
    nonzero = np.sort(sample[sample > 0])
    return float(nonzero[int(_QUANTILE * (nonzero.size - 1))]) if nonzero.size else 1.0


def local_sizes(sizes: Array, floor: float = 0.0) -> Array:
    """For finite magnitudes, typical sizes of at least `floor` that broadcast to their shape."""
    typical = typical_size(sizes)
    local = np.asarray(typical, sizes.dtype)
    if typical > floor and sizes.any() and sizes.min() <= typical / _MIN_RATIO * 2:
        local = np.minimum(local, _by_magnitude(sizes, typical))
        for axis in range(sizes.ndim):
            local = np.minimum(local, _by_lane(sizes, axis, typical))
    return np.asarray(np.maximum(local, floor), sizes.dtype)


def _is_apart(ratio: Array, members: Array, candidates: int) -> Array:
    """Whether it is no chance that so many elements are all `ratio` times smaller than the rest."""
    surprise = members * np.log(np.maximum(ratio, 1) / 3)
    return (ratio >= _MIN_RATIO) & (surprise >= math.log(_ODDS * candidates))


def _by_magnitude(sizes: Array, typical: float) -> Array:
    """Gaps in the histogram of exponents split the elements. Zeros go with the smallest part."""
    exponents = np.frexp(sizes[sizes > 0])[1]
    lowest = int(exponents.min())
    counts = np.bincount(exponents - lowest)
    occupied, below = np.flatnonzero(counts), np.cumsum(counts)
    gaps = np.exp2(np.minimum(np.diff(occupied), 1000) - 0.5)
    ends = occupied[:-1][_is_apart(gaps, below[occupied[:-1]], 1)] + 1
    local = np.asarray(typical, sizes.dtype)
    for start, end in reversed(list(itertools.pairwise([0, *ends]))):
        members = np.cumsum(counts[start:end])
        middle = start + int(np.searchsorted(members, _QUANTILE * members[-1]))
        if (size := math.ldexp(0.75, lowest + int(middle))) * _MIN_RATIO <= typical:
            is_member = sizes < math.ldexp(0.5, lowest + int(end))
            local = np.where(is_member, np.asarray(size, sizes.dtype), local)
    return local


def _by_lane(sizes: Array, axis: int, typical: float) -> Array:
    """A lane holds the elements with one index on `axis`, as a column does."""
    others = tuple(other for other in range(sizes.ndim) if other != axis)
    lanes, members = sizes.shape[axis], sizes.size // sizes.shape[axis]
    means = sizes.mean(others, np.float64, keepdims=True)
    with np.errstate(divide="ignore", over="ignore"):
        is_small = _is_apart(typical / means, np.asarray(members), lanes) & (means > 0)
    if is_small.any():
        # A channel that a Relu has mostly silenced is small in the mean, but not in its terms.
        is_small &= 2 * np.count_nonzero(sizes, others, keepdims=True) > members
    if not is_small.any():
        return np.asarray(typical, sizes.dtype)
    return np.where(is_small, means, typical).astype(sizes.dtype)
