"""Comparing one result with the reference's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphpass.graph.constants import Array
from graphpass.verify.report import Difference, Verdict
from graphpass.verify.tolerance import NOISE_FACTOR, Tolerance, drowns

_SCALE_SAMPLES = 2**14


@dataclass(frozen=True)
class _Errors:
    expected: Array
    actual: Array
    absolute: Array
    relative: Array
    """Over the expected size plus the typical size, so neither zeros nor outliers distort it."""
    misplaced: int
    """The elements that are NaN or infinite on one side, and not the same on the other."""


def compare(
    name: str, expected: Any, actual: Any, tolerance: Tolerance, noise: float | None = None
) -> Difference:
    """`noise` is the `distance` of the reference from itself."""
    given = tolerance.given(name)
    noise = None if given else noise
    is_drowned = drowns(noise)
    if (problem := _form_problem(expected, actual)) is not None:
        verdict = Verdict.INCONCLUSIVE if is_drowned and noise == math.inf else Verdict.MISMATCH
        return Difference(name=name, verdict=verdict, problem=problem, noise=noise, share_off=1.0)

    want, got = _flat(expected), _flat(actual)
    base = tolerance.base(want.dtype)
    limit = None if given else base + NOISE_FACTOR * (noise or 0.0)
    if want.tobytes() == got.tobytes():
        return Difference(name=name, verdict=Verdict.MATCH, tolerance=limit, noise=noise)
    errors = _errors(want, got, tolerance)
    if given is None:
        is_off = errors.relative > limit
    else:
        is_off = errors.absolute > given[1] + given[0] * np.abs(errors.expected)
    off = int(is_off.sum()) + errors.misplaced
    max_rel = float(errors.relative.max(initial=0))
    verdict = Verdict.INCONCLUSIVE if is_drowned and max_rel > base else Verdict.MATCH
    return Difference(
        name=name,
        verdict=Verdict.MISMATCH if off else verdict,
        problem=f"NaN or Inf differs at {errors.misplaced} places" if errors.misplaced else None,
        max_abs=float(errors.absolute.max(initial=0)),
        max_rel=max_rel,
        share_off=off / want.size,
        cosine=_cosine(errors.expected, errors.actual),
        tolerance=limit,
        noise=noise,
        histogram=_histogram(errors.absolute) if off else (),
    )


def distance(expected: Any, actual: Any, tolerance: Tolerance) -> float:
    """The largest relative error, which is infinite between results of different forms."""
    if _form_problem(expected, actual) is not None:
        return math.inf
    return float(_errors(_flat(expected), _flat(actual), tolerance).relative.max(initial=0))


def _form_problem(expected: Any, actual: Any) -> str | None:
    want, got = list(_leaves(expected)), list(_leaves(actual))
    if type(expected) is not type(actual) or len(want) != len(got):
        return f"{_form(actual)} in place of {_form(expected)}"
    for a, b in zip(want, got, strict=True):
        if a.dtype != b.dtype or a.shape != b.shape:
            return f"{_form(b)} in place of {_form(a)}"
        if a.dtype.kind in "OU" and not np.array_equal(a, b):
            return "the strings differ"
    return None


def _form(result: Any) -> str:
    if isinstance(result, np.ndarray):
        return f"{result.dtype}{list(result.shape)}"
    return "nothing" if result is None else f"a {type(result).__name__} of {len(result)}"


def _leaves(result: Any) -> Iterator[Array]:
    """The arrays in a tensor, sequence, map or optional."""
    if isinstance(result, Mapping):
        yield np.array([str(key) for key in result], object)
        yield np.array(list(result.values()), np.float32)
    elif isinstance(result, list):
        for item in result:
            yield from _leaves(item)
    elif result is not None:
        yield np.asarray(result)


def _flat(result: Any) -> Array:
    numeric = [leaf.ravel() for leaf in _leaves(result) if leaf.dtype.kind not in "OU"]
    return numeric[0] if len(numeric) == 1 else np.concatenate(numeric or [np.zeros(0)])


def _errors(expected: Array, actual: Array, tolerance: Tolerance) -> _Errors:
    misplaced = 0
    if expected.dtype.kind == "f":
        finite = np.isfinite(expected) & np.isfinite(actual)
        if not finite.all():
            a, b = expected[~finite], actual[~finite]
            misplaced = int(((a != b) & ~(np.isnan(a) & np.isnan(b))).sum())
            expected, actual = expected[finite], actual[finite]
    differs = expected != actual
    wide: Any = np.float32 if expected.dtype in (np.float16, np.float32) else np.float64
    want, got = expected.astype(wide, copy=False), actual.astype(wide, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        absolute = np.abs(got - want)
        if expected.dtype.kind != "f":  # large integers may differ by less than a float resolves
            absolute = np.maximum(absolute, differs)
        sizes = np.abs(want)
        relative = absolute / (sizes + max(_typical(sizes), tolerance.least_scale))
    return _Errors(want, got, absolute, np.nan_to_num(relative, nan=np.inf), misplaced)


def _typical(sizes: Array) -> float:
    sample = sizes[:: sizes.size // _SCALE_SAMPLES | 1]
    nonzero = sample[sample > 0]
    # A low quantile, because masked scores are huge and may be the majority.
    return float(np.quantile(nonzero, 0.4, method="lower")) if nonzero.size else 1.0


def _cosine(a: Array, b: Array) -> float:
    peak = max(float(np.abs(a).max(initial=0)), float(np.abs(b).max(initial=0))) or 1.0
    a, b = np.divide(a, peak, dtype=np.float64), np.divide(b, peak, dtype=np.float64)
    norms = math.sqrt(float(a @ a) * float(b @ b))
    return min(float(a @ b) / norms, 1.0) if norms else float(not (a.any() or b.any()))


def _histogram(errors: Array) -> tuple[tuple[float, int], ...]:
    """Counts by power of ten, with the smallest errors in the first bin."""
    positive = errors[errors > 0]
    if not positive.size:
        return ()
    top = math.ceil(math.log10(min(float(positive.max()), 1e300)))
    bounds = [10.0**power for power in range(top - 6, top + 1)]
    counts = np.bincount(np.searchsorted(bounds[:-1], errors), minlength=len(bounds))
    return tuple(zip(bounds, map(int, counts), strict=True))
