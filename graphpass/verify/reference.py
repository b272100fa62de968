"""The side of a check that is taken to be right: a model that is run, or stored results."""

from __future__ import annotations

import abc
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

from graphpass.errors import RunError
from graphpass.runtime.setup import Feed
from graphpass.verify.branches import Body
from graphpass.verify.compare.difference import Noise, distance
from graphpass.verify.compare.noise import NoiseMeter
from graphpass.verify.compare.perturb import MAX_PROBES
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.coverage import ForcedRun, force
from graphpass.verify.draws import random_names
from graphpass.verify.feeds import Case
from graphpass.verify.interface import interface_differences
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.report import Divergence
from graphpass.verify.suite import Suite


class Reference(abc.ABC):
    tolerance: Tolerance
    provider = "cpu"
    """The provider is another only for a model that the CPU provider cannot run."""
    live: ModelUnderTest | None = None
    """The model that gives the results, unless they are stored."""

    @abc.abstractmethod
    def meet(self, candidate: ModelUnderTest) -> list[str]:
        """Agree on random draws, and return how the interfaces differ."""

    @property
    @abc.abstractmethod
    def expected(self) -> dict[Case, Feed]:
        """Raises `RunError` if there are no inputs on which the reference runs."""

    @abc.abstractmethod
    def noise(self, case: Case, probes: int) -> dict[str, Noise]: ...

    @abc.abstractmethod
    def optimizer_noise(self, case: Case) -> dict[str, Noise] | None:
        """How far onnxruntime's optimizer moves each output. None if the run then fails."""

    @property
    def notes(self) -> list[str]:
        """What a comparison with `expected` cannot show."""
        return []

    def forced(self, body: Body, cases: Sequence[Case]) -> list[ForcedRun]:
        """Return the results with a body forced to run, if there are any."""
        return []

    def unforced(self, body: Body, case: Case) -> ForcedRun:
        return ForcedRun(body, case, self.expected[case], self.noise(case, MAX_PROBES))

    def departure(self, case: Case, wrong_outputs: Collection[str]) -> Divergence | None:
        """Return where the difference starts, if stored inner values tell."""
        return None

    def gaps(self, cases: Sequence[Case]) -> list[str]:
        """Say what these cases leave untried, beside outputs and branches."""
        return []


class LiveReference(Reference):
    """The model runs without onnxruntime's optimizer, which gets some models wrong."""

    def __init__(
        self, subject: ModelUnderTest, cases: Sequence[Case], tolerance: Tolerance, seed: int
    ) -> None:
        self.subject, self.tolerance, self.provider = subject, tolerance, subject.setup.provider
        self._cases, self._seed = cases, seed
        self.random_names = random_names(subject.model)
        """The results of the random ops that have draws of their own."""
        self._meter = NoiseMeter(subject, tolerance)
        self.live = subject
        self._candidates: list[ModelUnderTest] = []

    def meet(self, candidate: ModelUnderTest) -> list[str]:
        if not self.subject.has_fixed_draws:
            self.random_names &= random_names(candidate.model)
            self.subject.fix_draws(self.random_names)
        candidate.fix_draws(self.random_names)
        self._candidates = [candidate]
        return interface_differences(self.subject.model, candidate.model)

    def forget_candidate(self) -> None:
        """Generate inputs for the reference alone."""
        self._candidates = []

    @cached_property
    def _suite(self) -> Suite:
        return Suite([self.subject, *self._candidates], self._cases, self.tolerance, self._seed)

    @property
    def expected(self) -> dict[Case, Feed]:
        return self._suite.expected

    def gaps(self, cases: Sequence[Case]) -> list[str]:
        return self._suite.gaps(cases)

    def forced(self, body: Body, cases: Sequence[Case]) -> list[ForcedRun]:
        return force(self.subject, body, cases, self.tolerance)

    def noise(self, case: Case, probes: int) -> dict[str, Noise]:
        return self._meter.measure(case, probes, self.expected[case])

    def optimizer_noise(self, case: Case) -> dict[str, Noise] | None:
        return self._optimizer_noise.get(case)

    @cached_property
    def _optimizer_noise(self) -> dict[Case, dict[str, Noise]]:
        setup, noise = replace(self.subject.setup, optimized=True), {}
        for case, expected in self.expected.items():
            try:
                results = self.subject.run(case.feed, setup)
            except RunError:
                continue
            noise[case] = {
                name: distance(name, data, results[name], self.tolerance)
                for name, data in expected.items()
            }
        return noise
