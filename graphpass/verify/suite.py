"""Putting together the sets of inputs of a check, until they show all that they can."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Sequence
from functools import cached_property

from graphpass.errors import RunError, listed
from graphpass.graph.dataflow import varying_outputs
from graphpass.graph.walk import is_used
from graphpass.verify.branches import Body
from graphpass.verify.compare.evidence import Evidence
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.feeds import Case, Origin
from graphpass.verify.inputs.generate import Generator, Outcome
from graphpass.verify.inputs.goals import have_other_limits
from graphpass.verify.model_under_test import ModelUnderTest

_MAX_HALF_SCALE = 8
"""Larger inputs overflow float16 wherever onnxruntime happens not to carry it in float32."""


class Suite:
    """The first model is the reference. The others add their thresholds, limits and branches."""

    def __init__(
        self, models: list[ModelUnderTest], given: Sequence[Case], tolerance: Tolerance, seed: int
    ) -> None:
        """Inputs are generated from the seed if no cases are given, or those tell nothing."""
        self._models, self._seed = models, seed
        self._evidence = Evidence(varying_outputs(models[0].model), tolerance)
        self._generated, self._has_generated = 0, False
        self.expected = {case: models[0].run_given(case) for case in given}
        for results in self.expected.values():
            self._evidence.add(results, is_given=True)
        if given:
            self._complete_given()
        elif tolerance.is_users:
            self._generate(max_scale=1)  # Those bounds were chosen for inputs of an ordinary size.
        else:
            self._generate(_MAX_HALF_SCALE if tolerance.low_precision else math.inf)

    def _generate(self, max_scale: float) -> None:
        """Raises `RunError` if the reference runs on no input."""
        self._keep(self._generator.basic(), Origin.BASIC)
        self._keep(self._generator.exploring(max_scale))
        self._search(first=())

    def _complete_given(self) -> None:
        """Add generated sets for what the user's leave untried."""
        cases = list(self.expected)
        is_lacking = self._evidence.lacking() or self._missed(cases) or self._unfed(cases)
        has_other_limits = have_other_limits([each.model for each in self._models])
        if not (is_lacking or has_other_limits):
            return
        with contextlib.suppress(RunError):
            basic = list(self._generator.basic())
            if has_other_limits:
                self._keep(self._generator.past_limits(only_unshared=True))
            if self._missed(cases):
                basic += self._generator.past_limits()
            self._search(first=basic)
            if self._unfed(cases):
                self._keep(self._generator.overriding())

    def gaps(self, cases: Sequence[Case]) -> list[str]:
        gaps = []
        if unfed := self._unfed(cases):
            gaps.append(f"only the defaults were compared for {listed(unfed)}")
        if self._has_generated and (bounds := self._generator.out_of_reach):
            limit = f"the limit of {min(bounds):,} that only one model has"
            gaps.append(f"no input is known to pass {limit}")
        return gaps

    @cached_property
    def _generator(self) -> Generator:
        self._has_generated = True
        return Generator([each.model for each in self._models], self._models[0].run, self._seed)

    def _keep(self, outcomes: Iterable[Outcome], origin: Origin = Origin.EXTRA) -> None:
        for feed, results in outcomes:
            self._generated += 1
            self.expected[Case(f"generated {self._generated}", feed, origin)] = results
            self._evidence.add(results)

    def _search(self, first: Sequence[Outcome]) -> None:
        """Keep the sets that give an output its evidence, or that run a new branch."""
        if self._evidence.lacking():
            # Evidence may lie in how these differ from each other, so they stay together.
            self._keep(first)
            for outcome in self._generator.searching(is_bold=True):
                if self._evidence.add(outcome[1]):
                    self._keep([outcome])
                if not self._evidence.lacking():
                    break
        self._keep_new_branches(first)
        if any(self._missed(list(self.expected)).values()):
            self._keep_new_branches(self._generator.searching(is_bold=False))

    def _keep_new_branches(self, outcomes: Iterable[Outcome]) -> None:
        if not self._missed(list(self.expected)):
            return
        trials = {Case("trial", outcome[0]): outcome for outcome in outcomes}
        self._run_by(list(trials))  # One profile serves them all.
        ran = self._run_by(list(self.expected))
        for trial, outcome in trials.items():
            if new := self._run_by([trial]) - ran:
                self._keep([outcome])
                ran |= new

    def _run_by(self, cases: Sequence[Case]) -> set[tuple[ModelUnderTest, Body]]:
        models = (model for model in self._models if model.has_bodies)
        return {(m, body) for m in models for ran in m.branches.run_by(cases) for body in ran}

    def _missed(self, cases: Sequence[Case]) -> dict[Body, bool]:
        """Return the bodies that have not run, each with whether other values could run it."""
        return {
            body: model.branches.sites[body].reads_values
            for model in self._models
            if model.has_bodies
            for body in model.branches.missed_by(cases)
        }

    def _unfed(self, cases: Sequence[Case]) -> list[str]:
        inputs = self._models[0].model.graph.inputs
        fed = {name for case in cases for name in case.feed}
        if all(v.name in fed for v in inputs if v.is_initializer() and is_used(v)):
            return []
        return [name for name in self._generator.data_with_defaults if name not in fed]
