"""Timing several ways of doing one thing, interleaved so that noise hits them alike."""

from __future__ import annotations

import functools
import hashlib
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

BUSY = "no speed-up is given, as the cores were not free. Stop other jobs, or use fewer --threads"

_MIN_SAMPLE_SECONDS = 0.005
_LOAD_TEST_SECONDS, _FREE_SHARE = 0.1, 0.8


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]
    """Seconds per call, one figure for each round."""
    is_disturbed: bool = False
    """Whether other jobs took a part of the time that was measured."""
    has_host_copies: bool = False
    """Whether a call on a GPU includes moving its inputs there and its outputs back."""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def speedup_over(self, baseline: Timing) -> float:
        """The median of the ratios within each round, which cancels slow drift."""
        return statistics.median(b / s for b, s in zip(baseline.samples, self.samples, strict=True))


def time_interleaved(
    calls: Sequence[Callable[[], object]],
    seconds: float,
    min_rounds: int = 3,
    clock: Callable[[], float] = time.perf_counter,
) -> list[Timing]:
    """Warm up, then time the calls in turn for about `seconds` in all."""

    def run(call: Callable[[], object], times: int) -> float:
        start = clock()
        for _ in range(times):
            call()
        return (clock() - start) / times

    # The samples of all calls are equally long, so that they are interrupted equally often.
    repeats = []
    for call in calls:
        is_short = run(call, 1) < 20 * _MIN_SAMPLE_SECONDS
        repeats.append(max(1, int(_MIN_SAMPLE_SECONDS / run(call, 1))) if is_short else 1)

    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < max(min_rounds, 1) or time.perf_counter() < deadline:
        for turn in range(len(calls)):
            index = (turn + rounds) % len(calls)
            samples[index].append(run(calls[index], repeats[index]))
        rounds += 1
    return [Timing(tuple(series)) for series in samples]


def time_beside_other_jobs(
    calls: Sequence[Callable[[], object]],
    seconds: float,
    min_rounds: int,
    threads: int,
    waits: bool,
) -> list[Timing]:
    """Time calls that compute on this many threads, and that may wait for a device.

    A thread's own clock stands still while other jobs have its core. Where that clock does not
    serve, the cores have to be free.
    """
    if threads == 1 and not waits and _has_fine_thread_clock():
        return time_interleaved(calls, seconds, min_rounds, time.thread_time)
    were_free = _are_free(threads)
    timings = time_interleaved(calls, seconds, min_rounds)
    is_disturbed = not (were_free and _are_free(threads))
    return [replace(timing, is_disturbed=is_disturbed) for timing in timings]


@functools.cache
def _has_fine_thread_clock() -> bool:
    """The clock of Windows, and of some sandboxes, ticks only every few milliseconds."""
    start = time.thread_time()
    while (now := time.thread_time()) == start:
        pass
    return now - start < _MIN_SAMPLE_SECONDS / 50


def _are_free(cores: int) -> bool:
    """Whether this many threads that all work get their cores for nearly all of the time."""
    block, cores = bytes(2**18), max(cores, 1)

    def work() -> None:
        while time.perf_counter() < start + _LOAD_TEST_SECONDS:
            hashlib.sha256(block)  # Other Python threads run meanwhile.

    with ThreadPoolExecutor(cores) as pool:
        start, used = time.perf_counter(), time.process_time()
        for _ in range(cores):
            pool.submit(work)
    return time.process_time() - used > _FREE_SHARE * cores * (time.perf_counter() - start)
