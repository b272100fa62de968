"""How much of its budget a result uses. Up to 1 is inside, and it is in proportion to the error."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphpass.graph.constants import Array
from graphpass.verify.compare.budget import Budget, as_rows, least_cosine, relative_error
from graphpass.verify.compare.difference import error_of
from graphpass.verify.compare.results import numbers

_FEW_ELEMENTS = 16


def budget_used(budget: Budget, name: str, expected: Any, actual: Any, batch: int | None) -> float:
    """Each item along the axis `batch` is held to the budget by itself."""
    if not math.isfinite(error := error_of(expected, actual)):
        return math.inf
    want, got = numbers(expected), numbers(actual)
    if not error or not want.size:
        return 0.0
    is_float, shares = want.dtype.kind == "f", [0.0]
    if (k := budget.top_k_of(name)) is not None:
        shares.append(_share_of_lead(want, got, k) if is_float else math.inf)
    if is_float:  # Both have their NaNs and Infs in the same places.
        want, got = (np.nan_to_num(data, posinf=0, neginf=0) for data in (want, got))
    if (least := budget.cosine_required(name)) is not None:
        shares.append(math.sqrt(_share(1 - least_cosine(want, got), 1 - least)))
    if batch is not None and is_float:
        error = max(error, _worst_item(np.moveaxis(want, batch, 0), np.moveaxis(got, batch, 0)))
    if (most := budget.error_allowed(name)) is not None:
        shares.append(_share(error, most))
    return max(shares)


def _share(used: float, allowed: float) -> float:
    if used <= 0:
        return 0.0
    return used / allowed if allowed else math.inf


def _worst_item(want: Array, got: Array) -> float:
    """A few numbers, such as one logit, can all be near 0. They count as a typical item then."""
    if want[0].size >= _FEW_ELEMENTS:
        return max(map(relative_error, want, got))
    want, got = (data.reshape(len(data), -1).astype(np.float64) for data in (want, got))
    sizes, distances = (np.linalg.norm(data, axis=1) for data in (want, got - want))
    sizes = np.maximum(sizes, np.sqrt(np.mean(np.square(sizes))))
    return max(map(_share, distances.tolist(), sizes.tolist()))


def _share_of_lead(want: Array, got: Array, k: int) -> float:
    """Each row's largest element leads the k-th of the others. Return its largest change."""
    want, got = (as_rows(np.nan_to_num(data)).astype(np.float64) for data in (want, got))
    if k >= want.shape[1]:
        return 0.0
    is_top = want == want.max(axis=1, keepdims=True)

    def lead(rows: Array) -> Array:
        others = np.partition(np.where(is_top, -np.inf, rows), -k, axis=1)[:, -k]
        return np.asarray(rows.max(axis=1, where=is_top, initial=-np.inf) - others)

    with np.errstate(invalid="ignore"):
        return float(np.nan_to_num(np.abs(1 - lead(got) / lead(want))).max())
