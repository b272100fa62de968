"""Checking a forward and a backward model before they are written."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from graphpass.driver.compilation import Compilation, StagedModel
from graphpass.errors import InputError, RunError
from graphpass.frontends.edits import wrt_inputs
from graphpass.graph.constants import Array
from graphpass.libraries.manifest import has_kernels_for
from graphpass.runtime.setup import Feed
from graphpass.verify.compare.difference import compare
from graphpass.verify.compare.perturb import MAX_PROBES
from graphpass.verify.draws import random_names
from graphpass.verify.feeds import Case
from graphpass.verify.gradients import GradientCheck, Probe, check_gradient
from graphpass.verify.inputs.generate import why_no_inputs
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.reference import LiveReference
from graphpass.verify.report import CheckReport, MismatchError, Verdict

_GENERATED_CASES = 2


class GradientChecker:
    def __init__(self, job: Compilation, forward: StagedModel, backward: StagedModel) -> None:
        self._job, self._staged = job, (forward, backward)

    def run(self) -> tuple[GradientCheck, ...]:
        """Raise `MismatchError` on a difference. Add a note if the original runs on no input."""
        job = self._job
        with job.reference() as reference, contextlib.ExitStack() as stack:
            original = reference.subject
            halves = [
                stack.enter_context(job.subject(s.destination.model.name, s.runnable))
                for s in self._staged
            ]
            paired = random_names(original.model) & random_names(halves[0].model)
            for subject in (original, halves[0]):
                subject.fix_draws(paired)
            try:
                chosen = list(job.cases or list(reference.expected)[:_GENERATED_CASES])
            except RunError as error:
                problem = why_no_inputs(job.source.label, error, reference.provider)
                if job.settings.strict:
                    raise InputError(f"{problem}. Nothing was written") from error
                job.notes.append(f"the gradients are UNCHECKED, as {problem}")
                return ()
            return tuple(c for case in chosen for c in self._check_case(reference, case, halves))

    def _check_case(
        self, reference: LiveReference, case: Case, halves: Sequence[ModelUnderTest]
    ) -> list[GradientCheck]:
        original, random = reference.subject, np.random.default_rng(0)
        seeds = {
            name: np.asarray(random.standard_normal(data.shape) * np.isfinite(data), data.dtype)
            for name, data in reference.expected[case].items()
            if isinstance(data, np.ndarray) and data.dtype.kind == "f"
        }
        ways = [self._gradients(reference, case, halves, seeds, as_deployed=False)]
        if any(staged.loadable for staged in self._staged):
            ways.append(self._gradients(reference, case, halves, seeds, as_deployed=True))
        checks = []
        for value in wrt_inputs(original.model):
            name = value.name or ""
            self._job.settings.progress(f"checking the gradient of {name} on {case.label}")
            if name in case.feed:
                point = case.feed[name]
            else:
                assert value.const_value is not None
                point = value.const_value.numpy()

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
        halves: Sequence[ModelUnderTest],
        seeds: Feed,
        as_deployed: bool,
    ) -> Feed:
        known = case.feed | {f"{name}.grad": seed for name, seed in seeds.items()}
        for subject, staged in zip(halves, self._staged, strict=True):
            setup = subject.setup
            if as_deployed:
                setup = replace(setup.with_library(staged.loadable), optimized=True)
                if staged.loadable and not has_kernels_for(staged.loadable, setup.provider):
                    setup = replace(setup, provider="cpu")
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
            f"{self._job.source.label}: {finding}.\nNo model was written.", report, None, None
        )
