"""The side of a check that is taken to be right: a model that is run, or stored results."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from graphpass.errors import InputError, RunError
from graphpass.runtime.setup import Feed
from graphpass.verify.branches import Branches
from graphpass.verify.compare import distance
from graphpass.verify.draws import random_names
from graphpass.verify.feeds import Case, conform
from graphpass.verify.generate import generate_cases
from graphpass.verify.golden import Golden, GoldenCase
from graphpass.verify.interface import interface_differences
from graphpass.verify.noise import MAX_PROBES, Noise
from graphpass.verify.segments import Segments
from graphpass.verify.subject import Subject
from graphpass.verify.tolerance import Tolerance


class Reference(abc.ABC):
    tolerance: Tolerance

    @abc.abstractmethod
    def meet(self, candidate: Subject) -> list[str]:
        """Agree on random draws, and return how the interfaces differ."""

    @property
    @abc.abstractmethod
    def expected(self) -> dict[Case, Feed]:
        """Raises `RunError` if there are no inputs on which the reference runs."""

    @abc.abstractmethod
    def noise(self, case: Case, probes: int) -> dict[str, float]: ...

    @abc.abstractmethod
    def optimizer_noise(self, case: Case) -> dict[str, float] | None:
        """How far onnxruntime's optimizer moves each output. None if the run then fails."""

    def segments(self, candidate: Subject) -> Segments | None:
        return None


class LiveReference(Reference):
    """Runs without onnxruntime's optimizer, which gets some models wrong."""

    def __init__(
        self, subject: Subject, cases: Sequence[Case], tolerance: Tolerance, seed: int
    ) -> None:
        """Inputs are generated from the seed if no cases are given."""
        self.subject, self.tolerance = subject, tolerance
        self._cases, self._seed = cases, seed
        self._random_names = random_names(subject.model)
        self._noise = Noise(subject, tolerance)

    def meet(self, candidate: Subject) -> list[str]:
        if not self.subject.has_fixed_draws:
            self._random_names &= random_names(candidate.model)
            self.subject.fix_draws(self._random_names)
        candidate.fix_draws(self._random_names)
        return interface_differences(self.subject.model, candidate.model)

    @cached_property
    def expected(self) -> dict[Case, Feed]:
        return dict(self._run_cases())

    def _run_cases(self) -> Iterator[tuple[Case, Feed]]:
        subject = self.subject
        if not self._cases:
            branches = Branches(subject.model, subject.setup)
            yield from generate_cases(subject.model, subject.run, self._seed, branches)
        for case in self._cases:
            try:
                yield case, subject.run(case.feed)
            except RunError as error:
                raise InputError(
                    f"{subject.label} does not run on {case.label}: {error}"
                ) from error

    def noise(self, case: Case, probes: int) -> dict[str, float]:
        return self._noise.measure(case, self.expected[case], probes)

    def optimizer_noise(self, case: Case) -> dict[str, float] | None:
        return self._optimizer_noise.get(case)

    @cached_property
    def _optimizer_noise(self) -> dict[Case, dict[str, float]]:
        setup, noise = replace(self.subject.setup, optimized=True), {}
        for case, expected in self.expected.items():
            try:
                results = self.subject.run(case.feed, setup)
            except RunError:
                continue
            noise[case] = {n: distance(expected[n], results[n], self.tolerance) for n in expected}
        return noise

    def segments(self, candidate: Subject) -> Segments:
        return Segments(self.subject.model, candidate.model, self.subject.setup, self.tolerance)

    def golden(self) -> Golden:
        self.subject.fix_draws(self._random_names)
        cases = [
            GoldenCase(case, outputs, self.noise(case, MAX_PROBES), self.optimizer_noise(case))
            for case, outputs in self.expected.items()
        ]
        return Golden(cases, self.tolerance, self._random_names)


class StoredReference(Reference):
    def __init__(self, golden: Golden) -> None:
        self.tolerance = golden.tolerance
        self._golden = golden
        self._stored = {stored.case: stored for stored in golden.cases}

    def meet(self, candidate: Subject) -> list[str]:
        candidate.fix_draws(self._golden.random_names)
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

    def noise(self, case: Case, probes: int) -> dict[str, float]:
        return self._stored[case].noise

    def optimizer_noise(self, case: Case) -> dict[str, float] | None:
        return self._stored[case].optimizer_noise
