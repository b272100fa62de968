"""Deciding on the branches that no input has run, which are no evidence by themselves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from graphpass.errors import RunError
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.verify.branches import Body, Branches
from graphpass.verify.compare.difference import compare
from graphpass.verify.compare.noise import NoiseMeter
from graphpass.verify.compare.perturb import MAX_PROBES
from graphpass.verify.compare.results import numbers
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.feeds import Case
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.report import Verdict

_MAX_CASES = 3


class Coverage:
    """A branch that has not run is forced in both models, and their results are compared.

    A difference then proves nothing, as no real input may take the branch. Agreement does.
    """

    def __init__(
        self,
        reference: ModelUnderTest | None,
        candidate: ModelUnderTest,
        setups: Sequence[SessionSetup],
        cases: Sequence[Case],
        tolerance: Tolerance,
    ) -> None:
        """The reference is None if its results are stored. `setups` are for the candidate."""
        self._reference, self._candidate = reference, candidate
        self._setups, self._cases, self._tolerance = setups, cases, tolerance

    def gaps(self, is_alike: Callable[[str], bool]) -> list[Body]:
        """`is_alike` tells whether both models compute a value with the same nodes."""
        found: dict[Body, bool] = {}
        for subject in filter(None, (self._reference, self._candidate)):
            if not subject.has_bodies:
                continue
            branches = subject.branches
            ran = branches.run_by(self._cases)
            for body in (body for body in branches.missed_by(self._cases) if body not in found):
                site = branches.sites[body]
                reaching = [
                    c for c, r in zip(self._cases, ran, strict=True) if site.parent in {None, *r}
                ]
                found[body] = self._holds_by_force(subject, body, reaching[:_MAX_CASES]) or all(
                    is_alike(value.name or "") for value in site.outermost.outputs
                )
        return [body for body, holds in found.items() if not holds]

    def _holds_by_force(self, owner: ModelUnderTest, body: Body, cases: list[Case]) -> bool:
        is_guard = owner.branches.sites[body].is_guard
        if self._reference is None or not body.attribute.endswith("branch"):
            return is_guard
        running = [case for case, _ in self._forced(owner, owner.setup, body, cases)]
        if not running:
            return is_guard  # The side that it guards against is an error.
        reference = self._reference
        expected = dict(self._forced(reference, reference.setup, body, running))
        if not expected or not all(map(_tells_something, expected.values())):
            return False
        with _copy_of(reference) as copy:
            meter = NoiseMeter(copy, self._tolerance)
            for setup in self._setups:
                actual = dict(self._forced(self._candidate, setup, body, list(expected)))
                for case, results in expected.items():
                    forced = Case(case.label, reference.branches.forcing(case.feed, body))
                    if case not in actual or not self._agree(meter, forced, results, actual[case]):
                        return False
        return True

    def _agree(self, meter: NoiseMeter, case: Case, expected: Feed, actual: Feed) -> bool:
        for probes in (0, 1, MAX_PROBES):
            noise = meter.measure(case, expected, probes)
            outputs = (
                compare(name, data, actual[name], self._tolerance, noise[name])
                for name, data in expected.items()
            )
            if all(output.verdict == Verdict.MATCH for output in outputs):
                return True
        return False

    def _forced(
        self, subject: ModelUnderTest, setup: SessionSetup, body: Body, cases: Sequence[Case]
    ) -> Iterator[tuple[Case, Feed]]:
        """Yield the results on each case on which the model runs."""
        branches: Branches = subject.branches
        setup = replace(setup, model=branches.path)
        for case in cases:
            with contextlib.suppress(RunError):
                yield case, subject.run(branches.forcing(case.feed, body), setup, is_bounded=True)


def _copy_of(subject: ModelUnderTest) -> ModelUnderTest:
    setup = replace(subject.setup, model=subject.branches.path)
    return ModelUnderTest(subject.label, setup, subject.branches.model, subject.scratch)


def _tells_something(results: Feed) -> bool:
    return all(np.isfinite(numbers(result)).any() for result in results.values())
