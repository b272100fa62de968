"""Timing an optimized model against the original."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphpass.driver import speed
from graphpass.driver.bench import typical_cases
from graphpass.driver.compilation import Compilation, StagedModel
from graphpass.driver.resolve import candidate_setup, timing_setup
from graphpass.errors import InputError, RunError
from graphpass.libraries.manifest import has_kernels_for
from graphpass.runtime.sessions import Session
from graphpass.runtime.timing import BUSY
from graphpass.verify.feeds import Case
from graphpass.verify.inputs.infer import hidden_shares

_SECONDS, _MIN_ROUNDS = 1.5, 1
_MAX_CASES = 5


@dataclass(frozen=True, kw_only=True)
class Latency:
    """Median seconds under ORT_ENABLE_ALL on the first inputs, with the models timed in turn."""

    shapes: dict[str, tuple[int, ...]]
    provider: str
    threads: int
    original: float
    without_library: float
    with_library: float | None
    slower_on: dict[str, float]
    """For each set of inputs on which the result clearly loses, its time over the original's."""
    large: Latency | None = None
    """The same on the largest of the other inputs."""
    padding: float = 0.0
    """The share of the positions that the inputs' masks hide."""

    @property
    def speedup(self) -> float:
        return self.original / (self.with_library or self.without_library)


def cases_to_time(job: Compilation) -> list[Case]:
    """Return the user's inputs, or typical ones, or none if the model runs on none."""
    if job.cases:
        return _of_all_sizes(job.cases)
    setup = candidate_setup(job.settings, job.source.path)
    try:
        return typical_cases(job.source.load(), setup, job.settings.seed)
    except InputError:
        return []


def _of_all_sizes(cases: Sequence[Case]) -> list[Case]:
    """Of many sets, keep the first, and others from the smallest to the largest."""
    if len(cases) <= _MAX_CASES:
        return list(cases)
    first, *others = cases
    others.sort(key=_size)
    steps = _MAX_CASES - 2
    return [first, *(others[step * (len(others) - 1) // steps] for step in range(steps + 1))]


def _size(case: Case) -> int:
    return sum(map(math.prod, case.shapes.values()))


def measure_latency(job: Compilation, staged: StagedModel, cases: Sequence[Case]) -> Latency | None:
    settings = job.settings
    settings.progress("measuring")
    setups = [timing_setup(settings, job.source.path), timing_setup(settings, staged.runnable)]
    if staged.loadable is not None and has_kernels_for(staged.loadable, settings.provider):
        setups.append(timing_setup(settings, staged.runnable, staged.loadable))
    large = max(cases, key=_size)
    shown = cases[:1] if _size(large) == _size(cases[0]) else [cases[0], large]
    paddings = hidden_shares(job.source.load(), [case.feed for case in shown])
    try:
        with contextlib.ExitStack() as stack:
            sessions = [stack.enter_context(Session(setup)) for setup in setups]
            timed = {
                case: _time(job, sessions, case, padding)
                for case, padding in zip(shown, paddings, strict=True)
            }
            losses = {
                case.label: speed.clear_slowdown(sessions[-1], sessions[0], [case.feed])
                for case in cases
                if (latency := timed.get(case)) is None or latency.speedup < 1
            }
    except RunError:  # onnxruntime's optimizer fails on the original
        return None
    first, *others = timed.values()
    if first is None or None in others:
        job.notes.append(BUSY)
        return None
    slower_on = {label: loss for label, loss in losses.items() if loss is not None}
    return replace(first, slower_on=slower_on, large=next(iter(others), None))


def _time(
    job: Compilation, sessions: Sequence[Session], case: Case, padding: float
) -> Latency | None:
    baseline, *others = speed.time_in_turn(sessions, case.feed, _SECONDS, _MIN_ROUNDS)
    if baseline.is_disturbed:
        return None
    seconds = [baseline.median / timing.speedup_over(baseline) for timing in others]
    return Latency(
        shapes=case.shapes,
        provider=job.settings.provider,
        threads=job.settings.threads,
        original=baseline.median,
        without_library=seconds[0],
        with_library=seconds[1] if seconds[1:] else None,
        slower_on={},
        padding=padding,
    )


def slower_note(job: Compilation, latency: Latency) -> str:
    losses = ", ".join(f"{loss:.2f}x as long on {on}" for on, loss in latency.slower_on.items())
    ways_out = ["Keep the original"]
    if job.target.has_kernels:
        if job.settings.library and not job.settings.tune:
            ways_out.append("try --tune")
        ways_out.append("leave all fusion to onnxruntime with --target portable")
    if not job.cases:
        ways_out.append("time your own inputs with --inputs")
    return f"the result is SLOWER than the original: it takes {losses}. {', or '.join(ways_out)}"
