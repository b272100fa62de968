"""Deciding on the branches that no input has run, which are no evidence by themselves.

Such a branch is forced in both models, and their results are compared. A difference then proves
nothing, as no real input may take the branch. Agreement does.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphpass.errors import RunError
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.verify.branches import Body, Site
from graphpass.verify.compare.difference import Noise, compare
from graphpass.verify.compare.noise import NoiseMeter
from graphpass.verify.compare.results import numbers
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.feeds import Case
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.report import Verdict

_MAX_CASES, _PROBES = 2, 4


@dataclass(frozen=True)
class ForcedRun:
    """What the reference gives on a case if a body is made to run."""

    body: Body
    case: Case
    outputs: Feed
    noise: dict[str, Noise]


def untried(subject: ModelUnderTest, cases: Sequence[Case]) -> Iterator[tuple[Body, list[Case]]]:
    """Yield each body that has not run, with the cases that get as far as its node."""
    if not subject.has_bodies:
        return
    branches = subject.branches
    ran = dict(zip(cases, branches.run_by(cases), strict=True))
    for body in branches.missed_by(cases):
        parent = branches.sites[body].parent
        yield body, [case for case in cases if parent is None or parent in ran[case]]


def force(
    reference: ModelUnderTest, body: Body, cases: Sequence[Case], tolerance: Tolerance
) -> list[ForcedRun]:
    """Leave out the cases on which the reference then fails."""
    branches, runs = reference.branches, []
    results = dict(itertools.islice(_forced(reference, reference.setup, body, cases), _MAX_CASES))
    setup = replace(reference.setup, model=branches.path)
    with ModelUnderTest(reference.label, setup, branches.model, reference.scratch) as copy:
        meter = NoiseMeter(copy, tolerance)
        for case, outputs in results.items():
            forcing = replace(case, feed=branches.forcing(case.feed, body))
            runs.append(ForcedRun(body, case, outputs, meter.measure(forcing, _PROBES, outputs)))
    return runs


@dataclass(frozen=True)
class Coverage:
    candidate: ModelUnderTest
    setups: Sequence[SessionSetup]
    """The ways of running the candidate."""
    tolerance: Tolerance
    forced: Callable[[Body, Sequence[Case]], list[ForcedRun]]
    """Gives the reference's results."""
    unforced: Callable[[Body, Case], ForcedRun]

    def holds(self, owner: ModelUnderTest, body: Body, cases: Sequence[Case]) -> bool:
        """Whether a body of the reference or of the candidate is shown to be harmless."""
        site = owner.branches.sites[body]
        results = itertools.islice(_forced(owner, owner.setup, body, cases), _MAX_CASES)
        if not (running := [case for case, _ in results]):
            return site.is_guard  # The side that it guards against is an error.
        runs = self.forced(body, running)
        if not runs and site.is_switch:  # Stored outputs have to come out on either side of it.
            runs = [self.unforced(body, case) for case in running]
        if not runs:
            return site.is_guard and site.bound <= 1
        return all(_tells_something(run.outputs, site) for run in runs) and all(
            self._agrees(run, setup) for setup in self.setups for run in runs
        )

    def _agrees(self, run: ForcedRun, setup: SessionSetup) -> bool:
        for _, actual in _forced(self.candidate, setup, run.body, [run.case]):
            differences = (
                compare(name, data, actual[name], self.tolerance, run.noise[name])
                for name, data in run.outputs.items()
            )
            return all(difference.verdict == Verdict.MATCH for difference in differences)
        return False


def _forced(
    subject: ModelUnderTest, setup: SessionSetup, body: Body, cases: Sequence[Case]
) -> Iterator[tuple[Case, Feed]]:
    """Yield the results on each case on which the model runs."""
    setup = replace(setup, model=subject.branches.path)
    for case in cases:
        with contextlib.suppress(RunError):
            feed = subject.branches.forcing(case.feed, body)
            yield case, subject.run(feed, setup, is_bounded=True)


def _tells_something(outputs: Feed, site: Site) -> bool:
    """A branch for long inputs may give nothing on short ones. Others may be meant to."""
    may_be_empty = site.reads_values or site.is_guard
    arrays = map(numbers, outputs.values())
    return all(np.isfinite(data).any() if data.size else may_be_empty for data in arrays)
