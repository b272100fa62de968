"""The side of a check that is taken to be right: a model that is run, or stored results."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.errors import InputError, RunError
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.verify.compare.difference import Noise, distance
from graphpass.verify.compare.evidence import Evidence
from graphpass.verify.compare.noise import NoiseMeter
from graphpass.verify.compare.perturb import MAX_PROBES
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.dataflow import varying_outputs
from graphpass.verify.draws import random_names
from graphpass.verify.feeds import Case, Origin, conform
from graphpass.verify.golden import Golden, GoldenCase
from graphpass.verify.inputs.branches import Branches
from graphpass.verify.inputs.generate import Generator
from graphpass.verify.interface import interface_differences
from graphpass.verify.locate.inner import InnerValues
from graphpass.verify.locate.segments import Segments
from graphpass.verify.model_under_test import ModelUnderTest

_MAX_HALF_SCALE = 8
"""Larger inputs overflow float16 wherever onnxruntime happens not to carry it in float32."""


class Reference(abc.ABC):
    tolerance: Tolerance
    provider = "cpu"
    """It is another only for a model that the CPU provider cannot run."""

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

    def varying_outputs(self, candidate: ModelUnderTest) -> list[str]:
        """The outputs that need evidence. One that reads only shapes is as good as constant."""
        compared = {name for outputs in self.expected.values() for name in outputs}
        return [name for name in varying_outputs(candidate.model) if name in compared]

    @property
    def notes(self) -> list[str]:
        """What a comparison with `expected` cannot show."""
        return []

    def segments(self, candidate: ModelUnderTest) -> Segments | None:
        return None

    def inner_values(
        self, candidate: ModelUnderTest, setups: Sequence[SessionSetup]
    ) -> InnerValues | None:
        return None


class LiveReference(Reference):
    """It runs without onnxruntime's optimizer, which gets some models wrong."""

    def __init__(
        self, subject: ModelUnderTest, cases: Sequence[Case], tolerance: Tolerance, seed: int
    ) -> None:
        """Inputs are generated from the seed if no cases are given, or those tell nothing."""
        self.subject, self.tolerance, self.provider = subject, tolerance, subject.setup.provider
        self._cases, self._seed = cases, seed
        self._random_names = random_names(subject.model)
        self._meter = NoiseMeter(subject, tolerance)
        self._candidates: list[ir.Model] = []
        self._missed_branches: list[str] = []

    def meet(self, candidate: ModelUnderTest) -> list[str]:
        if not self.subject.has_fixed_draws:
            self._random_names &= random_names(candidate.model)
            self.subject.fix_draws(self._random_names)
        candidate.fix_draws(self._random_names)
        self._candidates = [candidate.model]
        return interface_differences(self.subject.model, candidate.model)

    def forget_candidate(self) -> None:
        """Generate inputs for the reference alone."""
        self._candidates = []

    @cached_property
    def expected(self) -> dict[Case, Feed]:
        subject = self.subject
        expected = {case: run_given(subject, case) for case in self._cases}
        evidence = Evidence(varying_outputs(subject.model), self.tolerance)
        for results in expected.values():
            evidence.add(results, is_given=True)
        if not expected:
            return self._labelled(self._generated(evidence))
        if evidence.lacking():
            with contextlib.suppress(RunError):
                expected |= self._labelled(self._for_evidence(evidence))
        return expected

    @property
    def notes(self) -> list[str]:
        if not self._missed_branches:
            return []
        first, *others = self._missed_branches
        more = f", or {len(others)} more" if others else ""
        return [f"no generated input takes {first}{more}. Give one that does with --inputs"]

    def _labelled(self, found: Iterator[tuple[Origin, Feed, Feed]]) -> dict[Case, Feed]:
        return {
            Case(f"generated {number}", feed, origin): results
            for number, (origin, feed, results) in enumerate(found, 1)
        }

    def _generator(self) -> Generator:
        return Generator([self.subject.model, *self._candidates], self.subject.run, self._seed)

    def _generated(self, evidence: Evidence) -> Iterator[tuple[Origin, Feed, Feed]]:
        generator, branches = self._generator(), Branches(self.subject.model, self.subject.setup)
        stages = {
            Origin.BASIC: generator.basic(),
            Origin.EXTRA: generator.exploring(self._max_scale()),
        }
        for origin, outcomes in stages.items():
            for feed, results in outcomes:
                evidence.add(results)
                branches.take(feed)
                yield origin, feed, results
        for feed, results in generator.searching(evidence, branches):
            yield Origin.EXTRA, feed, results
        self._missed_branches = branches.missed()

    def _for_evidence(self, evidence: Evidence) -> Iterator[tuple[Origin, Feed, Feed]]:
        generator = self._generator()
        basic = list(generator.basic())
        gains = [evidence.add(results) for _, results in basic]
        further = list(generator.searching(evidence, None))
        if any(gains) or further:
            yield from ((Origin.EXTRA, *outcome) for outcome in (*basic, *further))

    def _max_scale(self) -> float:
        if self.tolerance.is_users:
            return 1  # The user's bounds were chosen for inputs of an ordinary size.
        return _MAX_HALF_SCALE if self.tolerance.narrow else math.inf

    def noise(self, case: Case, probes: int) -> dict[str, Noise]:
        return self._meter.measure(case, self.expected[case], probes)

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

    def varying_outputs(self, candidate: ModelUnderTest) -> list[str]:
        ours = varying_outputs(self.subject.model)
        return list(dict.fromkeys([*ours, *varying_outputs(candidate.model)]))

    def segments(self, candidate: ModelUnderTest) -> Segments | None:
        if self.tolerance.budget:  # Every narrow layer would count as the start of a fault.
            return None
        return Segments(self.subject.model, candidate.model, self.subject.setup, self.tolerance)

    def inner_values(
        self, candidate: ModelUnderTest, setups: Sequence[SessionSetup]
    ) -> InnerValues:
        return InnerValues(self.subject, candidate, setups, list(self.expected), self.tolerance)

    def golden(self) -> Golden:
        self.subject.fix_draws(self._random_names)
        cases = [
            GoldenCase(case, outputs, self.noise(case, MAX_PROBES), self.optimizer_noise(case))
            for case, outputs in self.expected.items()
        ]
        return Golden(cases, self.tolerance, self._random_names)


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

    def optimizer_noise(self, case: Case) -> dict[str, Noise] | None:
        return self._stored[case].optimizer_noise


class Tf32GoldenReference(GoldenReference):
    """The stored noise is that of float32, so the model's own in TF32 is added to it."""

    def __init__(self, golden: Golden, subject: ModelUnderTest) -> None:
        super().__init__(replace(golden, tolerance=golden.tolerance.in_tf32(subject.model)))
        subject.fix_draws(golden.random_names, golden.seeds_dropout)
        self._subject, self._meter = subject, NoiseMeter(subject, self.tolerance)
        self._own: dict[Case, Feed] = {}

    def noise(self, case: Case, probes: int) -> dict[str, Noise]:
        if case not in self._own:
            self._own[case] = run_given(self._subject, case)
        own = self._meter.measure(case, self._own[case], probes)
        return {name: noise | own[name] for name, noise in super().noise(case, probes).items()}


class FrameworkReference(Reference):
    """Outputs that another framework gave. They bring no noise, so the model's own stands in."""

    def __init__(
        self, subject: ModelUnderTest, outputs: dict[Case, Feed], tolerance: Tolerance
    ) -> None:
        self.tolerance = tolerance.as_coarse_as(outputs.values())
        self._subject, self._outputs, self.provider = subject, outputs, subject.setup.provider
        self._meter = NoiseMeter(subject, self.tolerance)
        self._own_tolerance = tolerance

    def meet(self, candidate: ModelUnderTest) -> list[str]:
        for subject in (self._subject, candidate):
            subject.fix_draws(random_names(subject.model))
        return []

    @cached_property
    def _own(self) -> dict[Case, Feed]:
        return {case: run_given(self._subject, case) for case in self._outputs}

    @cached_property
    def expected(self) -> dict[Case, Feed]:
        return {
            case: {n: _like(stored[n], own) for n, own in self._own[case].items() if n in stored}
            for case, stored in self._outputs.items()
        }

    @property
    def notes(self) -> list[str]:
        notes = []
        for name, own in next(iter(self._own.values()), {}).items():
            if not isinstance(own, np.ndarray) or self.tolerance.given(name) is not None:
                continue
            share = self.tolerance.base(name, own.dtype)
            if share > self._own_tolerance.base(name, own.dtype):
                saved = f"{name!r} was saved as float{8 * self.tolerance.stored_sizes[name]}"
                notes.append(f"{saved}, so a relative error of {share:g} passes")
        return notes

    def noise(self, case: Case, probes: int) -> dict[str, Noise]:
        return self._meter.measure(case, self._own[case], probes)

    def optimizer_noise(self, case: Case) -> dict[str, Noise] | None:
        """There is no original that onnxruntime's optimizer could be blamed on."""
        return dict.fromkeys(self._own[case], Noise())


def run_given(subject: ModelUnderTest, case: Case) -> Feed:
    try:
        return subject.run(case.feed)
    except RunError as error:
        raise InputError(f"{subject.label} does not run on {case.label}: {error}") from error


def _like(stored: Any, own: Any) -> Any:
    """A stored result in the model's type, as frameworks save float64 or int32 at will."""
    if isinstance(own, list) and own and isinstance(stored, np.ndarray) and stored.ndim:
        return [_like(item, own[0]) for item in stored]  # numpy stacks a list when it saves it.
    if not isinstance(own, np.ndarray):
        return stored
    array = np.asarray(stored)
    if array.dtype.kind in "SU":
        return array.astype(str).astype(object)
    if array.dtype.kind not in "biuf" or own.dtype.kind not in "biuf":
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(own.dtype)
    is_rounding = array.dtype.kind == own.dtype.kind == "f"
    return converted if is_rounding or np.array_equal(converted, array) else array
