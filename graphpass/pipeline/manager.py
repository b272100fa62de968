"""Running passes, and keeping their times and counts."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from graphpass.errors import GraphpassError, InternalError
from graphpass.passes.base import Context
from graphpass.pipeline.spec import Step


@dataclass(frozen=True)
class PassRecord:
    name: str
    seconds: float
    counts: Mapping[str, int]
    """What the pass changed. The keys are labels for people, and may be reworded."""


def run_passes(
    context: Context, steps: Iterable[Step], on_start: Callable[[str], None] = lambda name: None
) -> list[PassRecord]:
    records = []
    for name, action in steps:
        on_start(name)
        context.counts = Counter()
        start = time.perf_counter()
        try:
            action.run(context)
        except (GraphpassError, MemoryError):
            raise
        except Exception as error:
            raise InternalError(
                f"the pass {name} failed with {error!r}. `--skip {name}` leaves it out"
            ) from error
        records.append(PassRecord(name, time.perf_counter() - start, dict(context.counts)))
    return records
