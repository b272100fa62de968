"""Running a candidate on the reference's inputs, and deciding whether the two agree."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from graphpass.errors import RunError
from graphpass.graph.dataflow import varying_outputs
from graphpass.libraries.manifest import has_kernels_for
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.verify.branches import Body
from graphpass.verify.compare.difference import Noise, compare
from graphpass.verify.compare.evidence import Evidence
from graphpass.verify.compare.perturb import MAX_PROBES
from graphpass.verify.compare.tolerance import MEANINGFUL, NOISE_FACTOR, noise_hides_errors
from graphpass.verify.coverage import Coverage, untried
from graphpass.verify.feeds import Case, Origin
from graphpass.verify.inputs.generate import why_no_inputs
from graphpass.verify.locate.inner import InnerValues
from graphpass.verify.locate.reproducer import Reproducer
from graphpass.verify.locate.segments import Segments
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.placement import Placement, placement_of
from graphpass.verify.reference import Reference
from graphpass.verify.report import CheckReport, Difference, Run, Verdict, worst
from graphpass.verify.rounded import with_every_value_rounded

_LARGE_BYTES, _SMALL_ERROR = 2**27, 0.02
"""Segments of such a model take too long for an extra case whose small error noise explains."""


_Runs: TypeAlias = dict[Case, list[Run]]
"""For each case, a run in each way of running the candidate."""


class Checker:
    def __init__(
        self,
        reference: Reference,
        candidate: ModelUnderTest,
        library: Path | None = None,
        on_progress: Callable[[str], None] = lambda activity: None,
    ) -> None:
        self._reference, self._candidate, self._library = reference, candidate, library
        self._models = [*filter(None, [reference.live]), candidate]
        self._on_progress = on_progress
        self._placements: list[Placement] = []
        self._library_providers = self._providers_for(library) if library else []
        self._has_departed = False
        self.reproducer: Reproducer | None = None
        """This shows the first divergence that `check` has located."""

    def check(self) -> CheckReport:
        return replace(self._report(), placements=tuple(self._placements))

    def _report(self) -> CheckReport:
        if interface := self._reference.meet(self._candidate):
            return CheckReport(verdict=Verdict.MISMATCH, interface=tuple(interface))
        try:
            self._on_progress("running the reference")
            cases = list(self._reference.expected)
        except RunError as error:
            note = why_no_inputs("the model", error, self._reference.provider)
            return CheckReport(verdict=Verdict.UNCHECKED, notes=(note,))

        self._reference.tolerance.budget.refuse_empty_gates(self._reference.expected.values())
        plain = self._settle_all(self._run_all(cases, optimized=False))
        runs = [run for of_case in plain.values() for run in of_case]
        verdict = worst(run.verdict for run in runs)
        if verdict == Verdict.MISMATCH:
            return CheckReport(verdict=verdict, runs=tuple(runs))

        # Users run with the optimizer on, and the candidate may be the first to meet a bug in it.
        tuned = self._run_all(list(plain), optimized=True)
        notes = [*list(self._optimizer_faults(tuned))[:1], *self._reference.notes]
        for case, of_case in tuned.items():
            for run in of_case:
                if run.error is None or self._reference.optimizer_noise(case) is not None:
                    is_gross = any(output.beyond_noise for output in run.outputs)
                    is_open = _is_too_noisy(run) and not is_gross
                    runs.append(replace(run, verdict=Verdict.INCONCLUSIVE) if is_open else run)
        runs += self._with_every_value_rounded(list(plain))
        no_evidence: tuple[str, ...] = ()
        if any(run.verdict == Verdict.MISMATCH for run in runs):
            verdict = Verdict.MISMATCH
        elif verdict == Verdict.MATCH and (no_evidence := self._without_evidence(list(plain))):
            verdict = Verdict.INCONCLUSIVE
        return CheckReport(
            verdict=verdict, runs=tuple(runs), notes=tuple(notes), no_evidence=no_evidence
        )

    def _with_every_value_rounded(self, cases: list[Case]) -> list[Run]:
        """A budget admits a conversion to float16, which no CPU runs as a GPU does."""
        candidate, tolerance = self._candidate, self._reference.tolerance
        if not tolerance.budget or tolerance.low_precision or candidate.setup.provider != "cpu":
            return []
        if (setup := with_every_value_rounded(candidate)) is None:
            return []
        self._on_progress("comparing with every value rounded")
        return [replace(self._run(setup, case), every_value_rounded=True) for case in cases]

    def _setups(self, optimized: bool = False) -> list[SessionSetup]:
        """Return the ways of running the candidate: alone, and then with its library."""
        alone = replace(self._candidate.setup, optimized=optimized)
        loaded = replace(alone, libraries=(*alone.libraries, *filter(None, [self._library])))
        return [alone, *(replace(loaded, provider=each) for each in self._library_providers)]

    def _has_library(self, setup: SessionSetup) -> bool:
        return setup.libraries != self._candidate.setup.libraries

    def _providers_for(self, library: Path) -> list[str]:
        """Every library has kernels for the CPU. On CUDA, those would pull their groups there."""
        own = self._candidate.setup.provider
        providers = dict.fromkeys([own, self._reference.provider])
        return [provider for provider in providers if has_kernels_for(library, provider)]

    def _record_placement(self, setup: SessionSetup) -> None:
        with contextlib.suppress(RunError):  # The runs report a model that does not load.
            session, label = self._candidate.session(setup), self._candidate.label
            self._placements.append(placement_of(session, label, self._has_library(setup)))

    def _run_all(self, cases: list[Case], optimized: bool) -> _Runs:
        """Extra cases that follow a clear mismatch are left out, as they would add nothing."""
        runs: _Runs = {case: [] for case in cases}
        for setup in self._setups(optimized):
            self._on_progress(
                "comparing with the library" if self._has_library(setup) else "comparing"
            )
            if setup.provider == "cuda" and not optimized:
                self._record_placement(setup)
            has_failed = False
            for case in list(runs):
                if has_failed and case.origin == Origin.EXTRA and not _has_failed(runs[case]):
                    del runs[case]
                    continue
                runs[case].append(self._run(setup, case))
                has_failed |= not optimized and _has_failed(runs[case])
        return runs

    def _run(self, setup: SessionSetup, case: Case, probes: int = 1) -> Run:
        run = Run(
            model=self._candidate.label,
            inputs=case.label,
            shapes=case.shapes,
            library=self._has_library(setup),
            runtime_optimizer=setup.optimized,
            provider=setup.provider,
            verdict=Verdict.MISMATCH,
        )
        try:
            results = self._candidate.run(case.feed, setup)
        except RunError as error:
            return replace(run, error=str(error))
        outputs = self._compare(case, results, setup.optimized, probes)
        return replace(run, outputs=outputs, verdict=worst(o.verdict for o in outputs))

    def _compare(
        self, case: Case, results: Feed, optimized: bool, probes: int
    ) -> tuple[Difference, ...]:
        """More noise is measured only for as long as that could turn a mismatch into a match."""
        reference = self._reference
        own: dict[str, Noise] = {}
        while True:
            noise = reference.noise(case, probes)
            outputs = tuple(
                compare(n, data, results[n], reference.tolerance, noise[n] | own.get(n, Noise()))
                for n, data in reference.expected[case].items()
            )
            wrong = [o for o in outputs if o.verdict == Verdict.MISMATCH]
            if probes == MAX_PROBES or not any(map(_may_be_noise, wrong)):
                return outputs
            if optimized and not own and (measured := reference.optimizer_noise(case)):
                own = measured
            else:
                probes = min(2 * probes, MAX_PROBES)

    def _settle_all(self, runs: _Runs) -> _Runs:
        """The cases that count. An extra one that is too noisy does not."""
        settled: _Runs = {}
        for case, of_case in runs.items():
            if case.origin == Origin.EXTRA and self._is_large and _is_nearly_right(of_case):
                continue
            of_case = self._settle(case, of_case)
            verdict = worst(run.verdict for run in of_case)
            if case.origin != Origin.EXTRA or verdict != Verdict.INCONCLUSIVE:
                settled[case] = of_case
        return settled

    @cached_property
    def _is_large(self) -> bool:
        weights = (value.const_value for value in self._candidate.model.graph.initializers.values())
        return sum(tensor.nbytes for tensor in weights if tensor is not None) > _LARGE_BYTES

    def _settle(self, case: Case, of_case: list[Run]) -> list[Run]:
        """The runs of one case, with segments deciding the noisy and locating the wrong."""
        runs = dict(zip(self._setups(), of_case, strict=True))
        unsettled = [setup for setup, run in runs.items() if run.verdict != Verdict.MATCH]
        if not unsettled or self.reproducer is not None:
            return of_case
        live, tolerance = self._reference.live, self._reference.tolerance
        # Under a budget, every quantized layer would count as the start of a fault.
        if tolerance.budget:
            return of_case
        if live is None:
            return [self._with_departure(case, of_case[0]), *of_case[1:]]
        self._on_progress(f"comparing in segments on {case.label}")
        segments = Segments(live.cutter, self._candidate.cutter, live.setup, tolerance, case.feed)
        outcomes = segments.compare(unsettled)
        for setup, outcome in zip(unsettled, outcomes, strict=True):
            run = replace(runs[setup], divergence=outcome.divergence)
            if _is_too_noisy(run) and outcome.verdict != Verdict.INCONCLUSIVE:
                run = replace(run, verdict=outcome.verdict, segments=outcome.agreeing)
            elif _is_too_noisy(run):  # The outputs have to decide after all.
                run = self._run(setup, case, probes=MAX_PROBES)
            runs[setup] = run
            self.reproducer = self.reproducer or outcome.reproducer
        return list(runs.values())

    def _with_departure(self, case: Case, run: Run) -> Run:
        wrong = [output.name for output in run.outputs if output.verdict == Verdict.MISMATCH]
        if not wrong or self._has_departed:
            return run
        self._on_progress(f"comparing inner values on {case.label}")
        divergence = self._reference.departure(case, wrong)
        self._has_departed = divergence is not None
        return replace(run, divergence=divergence)

    def _optimizer_faults(self, tuned: _Runs) -> Iterator[str]:
        """Where the candidate suffers from onnxruntime's optimizer, and the original does too."""
        for case, runs in tuned.items():
            if case.origin == Origin.EXTRA or all(run.verdict == Verdict.MATCH for run in runs):
                continue
            start = f"on {case.label}, onnxruntime's optimizer breaks the original too"
            if (own := self._reference.optimizer_noise(case)) is None:
                yield f"{start}: it does not run"
                continue
            for name, rounding in self._reference.noise(case, 1).items():
                limit = max(MEANINGFUL, NOISE_FACTOR * rounding.size)
                if own[name].size > limit or own[name].unstable - rounding.unstable:
                    yield f"{start}: it changes the output {name!r} by more than rounding does"

    def _without_evidence(self, cases: list[Case]) -> tuple[str, ...]:
        reference = self._reference
        # An output that reads only shapes is as good as constant, and needs no evidence.
        varying = (name for each in self._models for name in varying_outputs(each.model))
        compared = {name for outputs in reference.expected.values() for name in outputs}
        evidence = Evidence((name for name in varying if name in compared), reference.tolerance)
        for case in cases:
            evidence.add(reference.expected[case], case.origin == Origin.GIVEN)
        lacking = evidence.lacking()
        if lacking and self._inner_values is not None:
            self._on_progress("comparing inner values")
            vouch_for = self._inner_values.vouch_for
            lacking = {name: why for name, why in lacking.items() if not vouch_for(name)}
        return (
            *(f"the output {name!r} {why}" for name, why in lacking.items()),
            *(f"no input runs {body}" for body in self._untried_bodies(cases)),
            *reference.gaps(cases),
        )

    def _untried_bodies(self, cases: list[Case]) -> list[Body]:
        reference, holds = self._reference, dict[Body, bool]()
        results = reference.forced, reference.unforced
        coverage = Coverage(self._candidate, self._setups(), reference.tolerance, *results)
        for owner in self._models:
            for body, reaching in untried(owner, cases):
                if body not in holds:
                    outputs = owner.branches.sites[body].outermost.outputs
                    holds[body] = coverage.holds(owner, body, reaching) or all(
                        self._is_alike(value.name or "") for value in outputs
                    )
        return [body for body in holds if not holds[body]]

    @cached_property
    def _inner_values(self) -> InnerValues | None:
        if (live := self._reference.live) is None:
            return None
        cases, tolerance = list(self._reference.expected), self._reference.tolerance
        return InnerValues(live, self._candidate, self._setups(), cases, tolerance)

    def _is_alike(self, name: str) -> bool:
        return self._inner_values is not None and self._inner_values.is_alike(name)


def _may_be_noise(wrong: Difference) -> bool:
    if wrong.error is not None:  # A budget allows for no noise.
        return False
    if wrong.misplaced or wrong.beyond_noise:
        return True
    return wrong.noise is not None and not noise_hides_errors(wrong.noise)


def _is_nearly_right(runs: list[Run]) -> bool:
    """Whether noise leaves a case open, although its errors are small."""
    is_open = worst(run.verdict for run in runs) == Verdict.INCONCLUSIVE
    return is_open and all(o.max_rel < _SMALL_ERROR for run in runs for o in run.outputs)


def _is_too_noisy(run: Run) -> bool:
    """Whether rounding alone greatly changes each output that does not match.

    No noise accounts for a NaN or an Inf at a place where the reference has shown none.
    """
    unmatched = [output for output in run.outputs if output.verdict != Verdict.MATCH]
    return bool(unmatched) and all(
        output.verdict == Verdict.INCONCLUSIVE
        or (noise_hides_errors(output.noise) and not output.misplaced)
        for output in unmatched
    )


def _has_failed(runs: list[Run]) -> bool:
    return any(run.verdict == Verdict.MISMATCH and not _is_too_noisy(run) for run in runs)
