"""What stands between a forward and a backward model and their publication."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, TypeAlias

import numpy as np

from graphpass.driver.arguments import Progress
from graphpass.driver.source import Source
from graphpass.errors import InputError, RunError
from graphpass.formats.load import load_model
from graphpass.frontends.edits import wrt_inputs
from graphpass.graph.constants import Array
from graphpass.runtime.setup import Feed, Setup
from graphpass.verify.compare import compare
from graphpass.verify.draws import random_names
from graphpass.verify.feeds import Case
from graphpass.verify.gradients import GradientCheck, Probe, check_gradient
from graphpass.verify.perturb import MAX_PROBES
from graphpass.verify.reference import LiveReference
from graphpass.verify.report import CheckReport, MismatchError, Verdict
from graphpass.verify.subject import Subject
from graphpass.verify.tolerance import Tolerance, tolerance_for

Built: TypeAlias = tuple[Setup, Path | None]
"""A model, and its library."""

_GENERATED_CASES = 2


class GradientGate:
    def __init__(
        self, source: Source, forward: Built, backward: Built, scratch: Path, progress: Progress
    ) -> None:
        self._source, self._built = source, (forward, backward)
        self._scratch, self._progress = scratch, progress

    def check(
        self, cases: Sequence[Case], seed: int, strict: bool, notes: list[str]
    ) -> tuple[GradientCheck, ...]:
        """Raises `MismatchError`. Notes it if the original runs on no generated input."""
        source, model, (setup, _) = self._source, self._source.load(), self._built[0]
        tolerance = tolerance_for(model, Tolerance(), setup.tf32)
        with contextlib.ExitStack() as stack:
            original = Subject(
                source.label, Setup(source.path, setup.libraries), model, self._scratch
            )
            stack.enter_context(original)
            reference = LiveReference(original, cases, tolerance, seed)
            halves = [stack.enter_context(self._subject(setup)) for setup, _ in self._built]
            paired = random_names(model) & random_names(halves[0].model)
            for subject in (original, halves[0]):
                subject.fix_draws(paired)
            try:
                chosen = list(cases or list(reference.expected)[:_GENERATED_CASES])
            except RunError as error:
                problem = f"{source.label} does not run on any generated input: {error}"
                if strict:
                    raise InputError(f"{problem}. Nothing was written") from error
                notes.append(f"the gradients are UNCHECKED, as {problem}. Give it --inputs")
                return ()
            return tuple(c for case in chosen for c in self._check_case(reference, case, halves))

    def _subject(self, setup: Setup) -> Subject:
        assert isinstance(setup.model, Path)
        return Subject(setup.model.name, setup, load_model(setup.model), self._scratch)

    def _check_case(
        self, reference: LiveReference, case: Case, halves: Sequence[Subject]
    ) -> list[GradientCheck]:
        original, random = reference.subject, np.random.default_rng(0)
        seeds = {
            name: np.asarray(random.standard_normal(data.shape) * np.isfinite(data), data.dtype)
            for name, data in reference.expected[case].items()
            if isinstance(data, np.ndarray) and data.dtype.kind == "f"
        }
        has_libraries = any(library for _, library in self._built)
        ways = [
            self._gradients(reference, case, halves, seeds, n > 0) for n in range(1 + has_libraries)
        ]
        checks = []
        for value in wrt_inputs(original.model):
            name = value.name or ""
            self._progress(f"checking the gradient of {name} on {case.label}")
            point = (
                case.feed[name]
                if name in case.feed
                else value.const_value and value.const_value.numpy()
            )

            def outputs_at(moved: Array, name: str = name) -> Feed:
                return original.run(case.feed | {name: moved})

            gradients = [way[f"{name}.grad"] for way in ways]
            probe = Probe(np.asarray(point), reference.expected[case], outputs_at, seeds)
            checks.append(found := check_gradient(name, case.label, probe, gradients))
            if not found.passed:
                figures = f"{found.actual:.4g} where differences give {found.expected:.4g}"
                self._fail(f"on {case.label}, the gradient of {name!r} gives {figures}")
        return checks

    def _gradients(
        self,
        reference: LiveReference,
        case: Case,
        halves: Sequence[Subject],
        seeds: Feed,
        as_deployed: bool,
    ) -> Feed:
        known = case.feed | {f"{name}.grad": seed for name, seed in seeds.items()}
        for subject, (_, library) in zip(halves, self._built, strict=True):
            setup = subject.setup
            if as_deployed:
                setup = replace(
                    setup, libraries=(*setup.libraries, *filter(None, [library])), optimized=True
                )
            names = [value.name or "" for value in subject.model.graph.inputs]
            try:
                results = subject.run({name: known[name] for name in names if name in known}, setup)
            except RunError as error:
                self._fail(f"{subject.label} fails on {case.label}: {error}")
            if subject is halves[0]:
                self._compare_outputs(reference, case, results)
                known = results | known
        return results

    def _compare_outputs(self, reference: LiveReference, case: Case, results: Feed) -> None:
        for name, data in reference.expected[case].items():
            verdicts = (
                compare(
                    name, data, results[name], reference.tolerance, reference.noise(case, n)[name]
                ).verdict
                for n in (1, MAX_PROBES)
            )
            if all(verdict == Verdict.MISMATCH for verdict in verdicts):
                self._fail(f"the output {name!r} of the forward differs on {case.label}")

    def _fail(self, finding: str) -> NoReturn:
        report = CheckReport(verdict=Verdict.MISMATCH, notes=(finding,))
        raise MismatchError(
            f"{self._source.label}: {finding}.\nNo model was written.", report, None, None
        )
