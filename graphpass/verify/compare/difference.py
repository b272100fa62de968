"""Comparing one result with the reference's."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphpass.graph.constants import Array
from graphpass.verify.compare.budget import Budget, dot, least_cosine, relative_error
from graphpass.verify.compare.results import form_problem, numbers
from graphpass.verify.compare.scale import local_sizes
from graphpass.verify.compare.tolerance import (
    GROSS_ERROR,
    NOISE_FACTOR,
    Tolerance,
    noise_hides_errors,
)
from graphpass.verify.report import Difference, Verdict


@dataclass(frozen=True)
class Noise:
    """How far the reference is from itself, when only its rounding changes."""

    size: float = 0.0
    """The largest relative error, which is infinite between results of different forms."""
    unstable: frozenset[int] = frozenset()
    """The flat indices at which rounding decides whether the result is finite."""
    overall: float = 0.0
    """The relative L2 error."""

    def __or__(self, other: Noise) -> Noise:
        size, overall = max(self.size, other.size), max(self.overall, other.overall)
        return Noise(size, self.unstable | other.unstable, overall)


@dataclass(frozen=True)
class _Errors:
    """The arrays are flat, and hold zeros where either result is not finite."""

    expected: Array
    actual: Array
    absolute: Array
    relative: Array
    misplaced: Array
    """The indices at which one result is NaN or infinite, and the other is not the same."""


def compare(
    name: str, expected: Any, actual: Any, tolerance: Tolerance, noise: Noise | None = None
) -> Difference:
    if tolerance.budget.covers(name):
        return _within_budget(name, expected, actual, tolerance)
    given = tolerance.given(name)
    level = None if given or noise is None else noise.size
    if (problem := form_problem(expected, actual)) is not None:
        verdict = Verdict.INCONCLUSIVE if level == math.inf else Verdict.MISMATCH
        return Difference(name=name, verdict=verdict, problem=problem, noise=level, share_off=1.0)

    want, got = numbers(expected), numbers(actual)
    base = tolerance.base(name, want.dtype)
    limit = None if given else base + NOISE_FACTOR * (level or 0.0)
    if want.tobytes() == got.tobytes():
        return Difference(name=name, verdict=Verdict.MATCH, tolerance=limit, noise=level)
    errors = _errors(want, got, tolerance.floor(name, want.dtype))
    if given is None:
        is_off = errors.relative > limit
    else:
        is_off = errors.absolute > given[1] + given[0] * np.abs(errors.expected)
    unstable = [] if noise is None else list(noise.unstable)
    misplaced = np.setdiff1d(errors.misplaced, unstable, assume_unique=True).size
    off = int(is_off.sum()) + misplaced
    max_rel = float(errors.relative.max(initial=0))
    verdict = Verdict.MATCH
    is_large = max_rel > max(base, tolerance.meaningful)
    if off:
        verdict = Verdict.MISMATCH
    elif errors.misplaced.size or (noise_hides_errors(level) and is_large):
        verdict = Verdict.INCONCLUSIVE  # Noise explains the difference, but so would a fault.
    if errors.misplaced.size:
        problem = f"NaN or Inf differs at {errors.misplaced.size} places"
    # The noise of a few elements is no excuse for a result that is wrong as a whole.
    is_gross = noise_hides_errors(level) and is_large and _is_gross(errors, noise or Noise())
    if is_gross:
        verdict = Verdict.MISMATCH
    return Difference(
        name=name,
        verdict=verdict,
        problem=problem,
        misplaced=misplaced,
        max_abs=float(errors.absolute.max(initial=0)),
        max_rel=max_rel,
        share_off=off / want.size,
        cosine=_cosine(errors.expected, errors.actual),
        tolerance=limit,
        noise=level,
        beyond_noise=is_gross,
        histogram=_histogram(errors.absolute) if off or is_gross else (),
    )


def _is_gross(errors: _Errors, noise: Noise) -> bool:
    overall = relative_error(errors.expected, errors.actual)
    return overall > max(GROSS_ERROR, NOISE_FACTOR / 2 * noise.overall)


def error_of(expected: Any, actual: Any) -> float:
    """Return what a budget bounds. It is infinite if the forms, or the NaNs and Infs, differ."""
    if form_problem(expected, actual) is not None:
        return math.inf
    want, got, misplaced = _finite(numbers(expected), numbers(actual))
    return math.inf if misplaced.size else relative_error(want, got)


def _within_budget(name: str, expected: Any, actual: Any, tolerance: Tolerance) -> Difference:
    budget, given = tolerance.budget, tolerance.given(name)
    by_element = compare(name, expected, actual, replace(tolerance, budget=Budget()))
    found = replace(by_element, error=error_of(expected, actual), budget=budget.error_allowed(name))
    if found.problem is not None or (given and found.verdict == Verdict.MISMATCH):
        return found
    want, got, _ = _finite(numbers(expected), numbers(actual))
    problem = budget.breach(name, want, got)
    problem = problem or budget.breach_of_ranks(name, numbers(expected), numbers(actual))
    return replace(
        found,
        verdict=Verdict.MATCH if problem is None else Verdict.MISMATCH,
        problem=problem,
        cosine=least_cosine(want, got),
        share_off=0.0,
        tolerance=None,
        histogram=(),
    )


def distance(name: str, expected: Any, actual: Any, tolerance: Tolerance) -> Noise:
    if form_problem(expected, actual) is not None:
        return Noise(math.inf, overall=math.inf)
    want, got = numbers(expected), numbers(actual)
    if want.tobytes() == got.tobytes():
        return Noise()
    errors = _errors(want, got, tolerance.floor(name, want.dtype))
    size = float(errors.relative.max(initial=0))
    overall = relative_error(errors.expected, errors.actual) if noise_hides_errors(size) else size
    return Noise(size, frozenset(errors.misplaced.tolist()), overall)


def _finite(expected: Array, actual: Array) -> tuple[Array, Array, Array]:
    """Put zeros where either is not finite. Also return the flat indices that differ there."""
    if expected.dtype.kind != "f" or (finite := np.isfinite(expected) & np.isfinite(actual)).all():
        return expected, actual, np.zeros(0, np.int64)
    is_same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    misplaced = np.flatnonzero(~finite & ~is_same)
    return np.where(finite, expected, 0), np.where(finite, actual, 0), misplaced


def _errors(expected: Array, actual: Array, floor: float) -> _Errors:
    shape, is_float = expected.shape, expected.dtype.kind == "f"
    expected, actual, misplaced = _finite(expected.ravel(), actual.ravel())
    wide: Any = np.float32 if expected.dtype in (np.float16, np.float32) else np.float64
    want, got = expected.astype(wide, copy=False), actual.astype(wide, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        absolute = np.abs(got - want)
        if not is_float:  # Large integers may differ by less than a float resolves.
            absolute = np.maximum(absolute, expected != actual)
        sizes = np.abs(want).reshape(shape)
        # Halving keeps the sum of two huge sizes finite.
        scale = sizes / 2 + local_sizes(sizes, floor) / 2
        relative = absolute / 2 / scale.ravel()
    return _Errors(want, got, absolute, np.nan_to_num(relative, nan=np.inf), misplaced)


def _cosine(a: Array, b: Array) -> float:
    peak = max(float(np.abs(a).max(initial=0)), float(np.abs(b).max(initial=0))) or 1.0
    a, b = np.divide(a, peak, dtype=np.float64), np.divide(b, peak, dtype=np.float64)
    norms = math.sqrt(dot(a, a) * dot(b, b))
    return min(dot(a, b) / norms, 1.0) if norms else float(not (a.any() or b.any()))


def _histogram(errors: Array) -> tuple[tuple[float, int], ...]:
    """Counts by power of ten, with the smallest errors in the first bin."""
    positive = errors[errors > 0]
    if not positive.size:
        return ()
    top = math.ceil(math.log10(min(float(positive.max()), 1e300)))
    bounds = [10.0**power for power in range(top - 6, top + 1)]
    counts = np.bincount(np.searchsorted(bounds[:-1], errors), minlength=len(bounds))
    return tuple(zip(bounds, map(int, counts), strict=True))
