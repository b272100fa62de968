"""Running passes, and keeping their times, counts and remarks."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass

from graphpass.errors import GraphpassError, InternalError
from graphpass.graph.collector import collector_paused
from graphpass.passes.base import Context, Remark
from graphpass.pipeline.spec import Step


@dataclass(frozen=True)
class PassRecord:
    name: str
    seconds: float
    counts: dict[str, int]
    """What the pass changed. The keys are labels for people, and may be reworded."""
    remarks: tuple[Remark, ...]
    """Why it left nodes alone."""


@collector_paused()
def run_pass(context: Context, step: Step) -> PassRecord:
    context.counts, context.remarks = Counter(), []
    start = time.perf_counter()
    try:
        step.action.run(context)
    except (GraphpassError, MemoryError):
        raise
    except Exception as error:
        raise InternalError(
            f"the pass {step.name} failed with {error!r}. `--skip {step.name}` leaves it out"
        ) from error
    seconds = time.perf_counter() - start
    return PassRecord(step.name, seconds, dict(context.counts), tuple(context.remarks))
