"""The side of a check that is taken to be right: a model that is run, or stored results."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from graphpass.errors import InputError, RunError
from graphpass.runtime.setup import Feed
from graphpass.verify.branches import Body
from graphpass.verify.compare.difference import Noise, distance
from graphpass.verify.compare.noise import NoiseMeter
from graphpass.verify.compare.perturb import MAX_PROBES
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.coverage import ForcedRun, force, untried
from graphpass.verify.draws import random_names
from graphpass.verify.feeds import Case, conform
from graphpass.verify.golden import Golden, GoldenCase
from graphpass.verify.interface import interface_differences
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.suite import Suite

_MAX_HALF_SCALE = 8
"""Larger inputs overflow float16 wherever onnxruntime happens not to carry it in float32."""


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

    def gaps(self, cases: Sequence[Case]) -> list[str]:
        """Say what these cases leave untried, beside outputs and branches."""
        return []


class LiveReference(Reference):
    """The model runs without onnxruntime's optimizer, which gets some models wrong."""

    def __init__(
        self, subject: ModelUnderTest, cases: Sequence[Case], tolerance: Tolerance, seed: int
    ) -> None:
        """Inputs are generated from the seed if no cases are given, or those tell nothing."""
        self.subject, self.tolerance, self.provider = subject, tolerance, subject.setup.provider
        self._cases, self._seed = cases, seed
        self._random_names = random_names(subject.model)
        self._meter = NoiseMeter(subject, tolerance)
        self.live = subject
        self._candidates: list[ModelUnderTest] = []

    def meet(self, candidate: ModelUnderTest) -> list[str]:
        if not self.subject.has_fixed_draws:
            self._random_names &= random_names(candidate.model)
            self.subject.fix_draws(self._random_names)
        candidate.fix_draws(self._random_names)
        self._candidates = [candidate]
        return interface_differences(self.subject.model, candidate.model)

    def forget_candidate(self) -> None:
        """Generate inputs for the reference alone."""
        self._candidates = []

    @cached_property
    def expected(self) -> dict[Case, Feed]:
        models = [self.subject, *self._candidates]
        suite = Suite(models, self.tolerance, self._seed)
        for case in self._cases:
            suite.add_given(case, self.subject.run_given(case))
        if self._cases:
            suite.complete_given()
        else:
            suite.generate(self._max_scale())
        self._gaps = suite.gaps
        return suite.expected

    def gaps(self, cases: Sequence[Case]) -> list[str]:
        return self._gaps(cases)

    def forced(self, body: Body, cases: Sequence[Case]) -> list[ForcedRun]:
        return force(self.subject, body, cases, self.tolerance)

    def _max_scale(self) -> float:
        if self.tolerance.is_users:
            return 1  # The user's bounds were chosen for inputs of an ordinary size.
        return _MAX_HALF_SCALE if self.tolerance.low_precision else math.inf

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

    def golden(self) -> Golden:
        self.subject.fix_draws(self._random_names)
        cases = [
            GoldenCase(case, outputs, self.noise(case, MAX_PROBES), self.optimizer_noise(case))
            for case, outputs in self.expected.items()
        ]
        missed = untried(self.subject, list(self.expected))
        forced = [run for body, reaching in missed for run in self.forced(body, reaching)]
        return Golden(cases, self.tolerance, self._random_names, forced)


class GoldenReference(Reference):
    def __init__(self, golden: Golden) -> None:
        self.tolerance = golden.tolerance
        self._golden = golden
        self._stored = {stored.case: stored for stored in golden.cases}

    def meet(self, candidate: ModelUnderTest) -> list[str]:
        candidate.fix_draws(self._golden.random_names, self._golden.seeds_dropout)
        try:
            for case in self._stored:
                conform(case, candidate.model)
        except InputError as error:
            return [str(error)]
        stored = {name for outputs in self.expected.values() for name in outputs}
        declared = {value.name or "" for value in candidate.model.graph.outputs}
        return [
            *(f"the output {name!r} is missing" for name in sorted(stored - declared)),
            *(f"the output {name!r} is new" for name in sorted(declared - stored)),
        ]

    @property
    def expected(self) -> dict[Case, Feed]:
        return {case: stored.outputs for case, stored in self._stored.items()}

    def noise(self, case: Case, probes: int) -> dict[str, Noise]:
        return self._stored[case].noise

    def forced(self, body: Body, cases: Sequence[Case]) -> list[ForcedRun]:
        return [run for run in self._golden.forced if run.body == body]

    def optimizer_noise(self, case: Case) -> dict[str, Noise] | None:
        return self._stored[case].optimizer_noise


class Tf32GoldenReference(GoldenReference):
    """The stored noise is that of float32, so the model's own in TF32 is added to it."""

    def __init__(self, golden: Golden, subject: ModelUnderTest) -> None:
        super().__init__(replace(golden, tolerance=golden.tolerance.in_tf32(subject.model)))
        subject.fix_draws(golden.random_names, golden.seeds_dropout)
        self._meter = NoiseMeter(subject, self.tolerance)

    def noise(self, case: Case, probes: int) -> dict[str, Noise]:
        own = self._meter.measure(case, probes)
        return {name: noise | own[name] for name, noise in super().noise(case, probes).items()}
