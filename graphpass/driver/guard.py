"""The guard leaves the kernels that clearly lose to their bodies out of the library.

A kernel that loses in isolation is only a suspect, since a body gains or loses by its neighbours.
The whole model decides. Nothing but the library changes, so no timing reaches the model's bytes.
"""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphpass.driver import speed
from graphpass.driver.compilation import Compilation, StagedModel
from graphpass.driver.isolation import Isolator, Suspect
from graphpass.driver.resolve import timing_setup
from graphpass.errors import RunError
from graphpass.graph.layers import layer_of
from graphpass.runtime.sessions import Session
from graphpass.verify.feeds import Case

_MIN_WASTE = 0.02
"""A smaller gain would not show in the time of the whole model."""
_TRIAL_SECONDS = 30
"""No further suspects are tried once their trials have taken this long."""


@dataclass(frozen=True, kw_only=True)
class SlowKernel:
    """A kernel that was left out of the library."""

    name: str
    variant: str
    layers: tuple[str, ...]
    """The layer of each of its calls that has one."""
    slowdown: float | None
    """The kernel's time over its body's in isolation, or None if it lost only with all others."""
    model_slowdown: float
    """The model's time with it and those that were left out together with it, over that without."""


class Guard:
    def __init__(self, job: Compilation, staged: StagedModel, cases: Sequence[Case]) -> None:
        self._job, self._staged = job, staged
        self._feeds = [case.feed for case in cases]
        self._session = self._session_with(staged.loadable)
        self._slow: list[SlowKernel] = []
        self._isolator = Isolator(self._session.setup)

    def run(self) -> tuple[StagedModel, tuple[SlowKernel, ...]]:
        """Return the model with the library that is to be checked, and what that library lacks."""
        # A model that does not run is for the check to report.
        with contextlib.suppress(RunError):
            self._job.settings.progress("timing the kernels")
            self._try_suspects(self._isolator.suspects(self._feeds))
            if self._staged.kernels:
                # Bodies that each lose can win together, by keeping to a blocked layout.
                self._leave_out_if_slower(dict.fromkeys(self._staged.kernels))
        self._session.close()
        return self._staged, tuple(self._slow)

    def _try_suspects(self, suspects: Iterable[Suspect]) -> None:
        """Try those of each family together, and where that gains nothing, their worse half."""
        families: dict[str, list[Suspect]] = defaultdict(list)
        for suspect in sorted(suspects, key=lambda suspect: -suspect.waste):
            families[self._staged.kernels[suspect.name].family].append(suspect)
        pending = deque(sorted(families.values(), key=_waste, reverse=True))
        deadline = time.monotonic() + _TRIAL_SECONDS
        while pending and time.monotonic() < deadline:
            batch = pending.popleft()
            if _waste(batch) < _MIN_WASTE:
                continue
            if not self._leave_out_if_slower({each.name: each.slowdown for each in batch}):
                pending.append(batch[: len(batch) // 2])

    def _leave_out_if_slower(self, slowdowns: Mapping[str, float | None]) -> bool:
        """Take the kernels to try, each with its slowdown in isolation."""
        self._job.settings.progress(f"timing without {len(slowdowns)} of the kernels")
        kept = self._staged.kernels
        rest = replace(self._staged, kernels={n: kept[n] for n in kept if n not in slowdowns})
        library = self._job.builder.to_run(rest.contents)
        with contextlib.ExitStack() as loser:
            rival = loser.enter_context(self._session_with(library))
            loss = speed.clear_slowdown(self._session, rival, self._feeds)
            if loss is None:
                return False
            loser.pop_all()
            loser.enter_context(self._session)
        for name, slowdown in slowdowns.items():
            layers = filter(None, map(layer_of, self._isolator.calls[name]))
            slow = SlowKernel(
                name=name,
                variant=kept[name].variant,
                layers=tuple(dict.fromkeys(layers)),
                slowdown=slowdown,
                model_slowdown=loss,
            )
            self._slow.append(slow)
        self._staged, self._session = replace(rest, loadable=library), rival
        return True

    def _session_with(self, library: Path | None) -> Session:
        return Session(timing_setup(self._job.settings, self._staged.runnable, library))


def _waste(suspects: Collection[Suspect]) -> float:
    return sum(suspect.waste for suspect in suspects)
