"""Timing an optimized model against the original."""

from __future__ import annotations

from dataclasses import dataclass, replace

from graphpass.driver.compilation import Compilation, StagedModel
from graphpass.errors import RunError
from graphpass.runtime.sessions import time_setups
from graphpass.verify.feeds import Case

_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class Latency:
    """Median seconds on one thread under ORT_ENABLE_ALL, with the models timed in turn."""

    shapes: dict[str, tuple[int, ...]]
    original: float
    without_library: float
    with_library: float | None


def measure_latency(job: Compilation, staged: StagedModel, case: Case) -> Latency | None:
    job.settings.progress("measuring")
    plain = replace(job.setup_of(staged), optimized=True, threads=1)
    setups = [replace(plain, model=job.source.path), plain]
    if staged.loadable is not None:
        setups.append(replace(plain, libraries=(*plain.libraries, staged.loadable)))
    try:
        baseline, *others = time_setups(setups, case.feed, _SECONDS, min_rounds=1)
    except RunError:  # onnxruntime's optimizer fails on the original
        return None
    seconds = [baseline.median / timing.speedup_over(baseline) for timing in others]
    return Latency(
        shapes=case.shapes,
        original=baseline.median,
        without_library=seconds[0],
        with_library=seconds[1] if staged.loadable else None,
    )
