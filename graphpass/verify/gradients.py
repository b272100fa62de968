"""Holding gradients against finite differences of the original model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphpass.graph.constants import Array
from graphpass.runtime.setup import Feed

_STEPS = (1e-3, 1e-4, 1e-2, 1e-5, 3e-3, 3e-4, 3e-2, 1e-6)
"""Relative to the tensor. Rounding spoils the small ones, and curves and kinks the large."""
_TOLERANCE = {2: 5e-2, 4: 5e-3, 8: 1e-5}
_NOISE_ULPS, _NOISE_FACTOR = 8, 4


@dataclass(frozen=True, kw_only=True)
class GradientCheck:
    """The derivative of a random projection of the outputs, along one direction of one tensor."""

    name: str
    inputs: str
    expected: float
    """By central differences, at the step that agrees best."""
    actual: float
    error: float
    """Relative, after what rounding and curvature explain."""
    passed: bool


@dataclass(frozen=True)
class Probe:
    """The original model around one point, seen through a weighted sum of its outputs."""

    point: Array
    outputs: Feed
    outputs_at: Callable[[Array], Feed]
    seeds: Mapping[str, Array]

    def difference(self, ends: Sequence[Array], epsilon: float) -> tuple[float, float]:
        """By how much the sum changes, and how much of that may be rounding or curvature."""
        above, below = (self._terms(self.outputs_at(end)) for end in ends)
        centre = self._terms(self.outputs)
        bend = float(np.linalg.norm(above + below - 2 * centre))
        rounding = _NOISE_ULPS * epsilon * float(np.linalg.norm(centre))
        return float(np.sum(above - below)), _NOISE_FACTOR * bend + rounding

    def _terms(self, outputs: Feed) -> Array:
        if any(outputs[name].shape != seed.shape for name, seed in self.seeds.items()):
            return np.full(1, math.nan)
        seeds = self.seeds.items()
        terms = (np.where(seed == 0, 0, outputs[n].astype(np.float64)) * seed for n, seed in seeds)
        return np.concatenate([np.ravel(term) for term in terms])


class _Attempt(NamedTuple):
    error: float
    noise: float
    expected: float
    actual: float


def check_gradient(
    name: str, label: str, probe: Probe, gradients: Sequence[Array]
) -> GradientCheck:
    """`gradients` has one for each way of running, and the worst is reported."""
    dtype = min((a.dtype for a in (probe.point, *probe.seeds.values())), key=lambda t: t.itemsize)
    tolerance, attempts = _TOLERANCE[dtype.itemsize], []
    if any(gradient.shape != probe.point.shape for gradient in gradients):
        attempts.append(_Attempt(math.inf, 0, math.nan, math.nan))
    else:
        for attempt in _attempts(probe, gradients, float(np.finfo(dtype).eps)):
            attempts.append(attempt)
            if max(attempt.error, attempt.noise) <= tolerance:
                break
    # A step that drowns in noise agrees with anything, so it counts only if they all do.
    clearest = max(tolerance, 2 * min((attempt.noise for attempt in attempts), default=0))
    undefined = _Attempt(0, 0, math.nan, math.nan)
    best = min((attempt for attempt in attempts if attempt.noise <= clearest), default=undefined)
    return GradientCheck(
        name=name,
        inputs=label,
        expected=best.expected,
        actual=best.actual,
        error=best.error,
        passed=best.error <= tolerance,
    )


def _attempts(probe: Probe, gradients: Sequence[Array], epsilon: float) -> Iterator[_Attempt]:
    """One for each step around which the model's outputs are finite."""
    point, known = probe.point, np.nan_to_num(gradients[0], posinf=0, neginf=0)
    # Along the gradient a wrong scale shows, and along a random direction a missing part.
    direction = np.random.default_rng(0).standard_normal(point.shape, np.float32)
    direction = direction + known / (_rms(known) or 1)
    direction *= (_rms(point) or 1) / max(np.abs(direction).max(initial=0) / 8, 1)
    for step in _STEPS:
        ends = [np.asarray(point + sign * step * direction, point.dtype) for sign in (1, -1)]
        expected, noise = probe.difference(ends, epsilon)
        moved = ends[0].astype(np.float64) - ends[1]
        changes = (float(np.vdot(gradient, moved)) for gradient in gradients)
        actual = max(changes, key=lambda change: np.nan_to_num(abs(change - expected), nan=np.inf))
        scale = max(abs(expected), abs(actual), float(np.linalg.norm(known * moved))) or 1
        error = (
            max(abs(actual - expected) - noise, 0) / scale if math.isfinite(actual) else math.inf
        )
        if math.isfinite(expected):
            yield _Attempt(error, noise / scale, expected / (2 * step), actual / (2 * step))


def _rms(array: Array) -> float:
    return math.sqrt(float(np.square(array, dtype=np.float64).mean())) if array.size else 0.0
