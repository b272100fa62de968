"""Timing several ways of doing one thing, interleaved so that noise hits them alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_MIN_SAMPLE_SECONDS = 0.005


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]
    """Seconds per call, one figure for each round."""
    has_host_copies: bool = False
    """Whether a call on a GPU includes moving its inputs there and its outputs back."""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def speedup_over(self, baseline: Timing) -> float:
        """The median of the ratios within each round, which cancels slow drift."""
        return statistics.median(b / s for b, s in zip(baseline.samples, self.samples, strict=True))


def time_interleaved(
    calls: Sequence[Callable[[], object]], seconds: float, min_rounds: int = 3
) -> list[Timing]:
    """Warm up, then time the calls in turn for about `seconds` in all."""
    first, *_ = (_time(call, 1) for call in calls)
    is_short = first < 20 * _MIN_SAMPLE_SECONDS
    repeats = max(1, int(_MIN_SAMPLE_SECONDS / _time(calls[0], 1))) if is_short else 1
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < max(min_rounds, 1) or time.perf_counter() < deadline:
        for turn in range(len(calls)):
            index = (turn + rounds) % len(calls)
            samples[index].append(_time(calls[index], repeats))
        rounds += 1
    return [Timing(tuple(series)) for series in samples]


def _time(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
