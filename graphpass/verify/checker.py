"""Running a candidate on the reference's inputs, and deciding whether the two agree."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from graphpass.errors import RunError
from graphpass.runtime.setup import Feed, Setup
from graphpass.verify.compare import compare
from graphpass.verify.feeds import Case
from graphpass.verify.noise import MAX_PROBES
from graphpass.verify.reference import Reference
from graphpass.verify.report import CheckReport, Difference, Run, Verdict
from graphpass.verify.reproducer import Reproducer
from graphpass.verify.segments import Segments
from graphpass.verify.subject import Subject
from graphpass.verify.tolerance import drowns


@dataclass(frozen=True)
class _Mode:
    """One way of running the candidate."""

    setup: Setup
    library: bool


class Checker:
    def __init__(
        self,
        reference: Reference,
        candidate: Subject,
        library: Path | None = None,
        on_progress: Callable[[str], None] = lambda activity: None,
    ) -> None:
        self._reference, self._candidate, self._library = reference, candidate, library
        self._on_progress = on_progress
        self._segments: Segments | None = None
        self.reproducer: Reproducer | None = None
        """For the first divergence that `check` has located."""

    def check(self) -> CheckReport:
        if interface := self._reference.meet(self._candidate):
            return CheckReport(verdict=Verdict.MISMATCH, interface=tuple(interface))
        try:
            self._on_progress("running the reference")
            cases = list(self._reference.expected)
        except RunError as error:
            note = f"the model does not run on any generated input: {error}"
            return CheckReport(verdict=Verdict.UNCHECKED, notes=(note,))

        runs = {mode: self._run_all(mode, cases) for mode in self._modes(optimized=False)}
        plain = [
            run
            for case in cases
            for run in self._settle(case, {mode: of_mode[case] for mode, of_mode in runs.items()})
        ]
        verdict = worst(run.verdict for run in plain)
        if verdict == Verdict.MISMATCH:
            return CheckReport(verdict=verdict, runs=tuple(plain))
        # Users run with the optimizer on, and the candidate may be the first to meet a bug in it.
        tuned = [
            replace(run, verdict=Verdict.INCONCLUSIVE) if _is_too_noisy(run) else run
            for mode in self._modes(optimized=True)
            for case, run in self._run_all(mode, cases).items()
            if run.error is None or self._reference.optimizer_noise(case) is not None
        ]
        if any(run.verdict == Verdict.MISMATCH for run in tuned):
            verdict = Verdict.MISMATCH
        return CheckReport(verdict=verdict, runs=(*plain, *tuned))

    def _modes(self, optimized: bool) -> list[_Mode]:
        setup = replace(self._candidate.setup, optimized=optimized)
        modes = [_Mode(setup, library=False)]
        if self._library is not None:
            modes.append(_Mode(replace(setup, libraries=(*setup.libraries, self._library)), True))
        return modes

    def _run_all(self, mode: _Mode, cases: list[Case]) -> dict[Case, Run]:
        self._on_progress(f"comparing{' with the library' * mode.library}")
        return {case: self._run(mode, case) for case in cases}

    def _run(self, mode: _Mode, case: Case, probes: int = 1) -> Run:
        run = Run(
            model=self._candidate.label,
            inputs=case.label,
            shapes=case.shapes,
            library=mode.library,
            runtime_optimizer=mode.setup.optimized,
            verdict=Verdict.MISMATCH,
        )
        try:
            results = self._candidate.run(case.feed, mode.setup)
        except RunError as error:
            return replace(run, error=str(error))
        outputs = self._compare(case, results, mode.setup.optimized, probes)
        return replace(run, outputs=outputs, verdict=worst(o.verdict for o in outputs))

    def _compare(
        self, case: Case, results: Feed, optimized: bool, probes: int
    ) -> tuple[Difference, ...]:
        """Measures more noise only for as long as that could turn a mismatch into a match."""
        reference = self._reference
        floor: dict[str, float] = {}
        while True:
            noise = reference.noise(case, probes)
            outputs = tuple(
                compare(n, data, results[n], reference.tolerance, max(noise[n], floor.get(n, 0.0)))
                for n, data in reference.expected[case].items()
            )
            wrong = [o for o in outputs if o.verdict == Verdict.MISMATCH and o.noise is not None]
            if probes == MAX_PROBES or all(drowns(o.noise) for o in wrong):
                return outputs
            if optimized and not floor and (own := reference.optimizer_noise(case)):
                floor = own
            else:
                probes *= 2

    def _settle(self, case: Case, runs: dict[_Mode, Run]) -> list[Run]:
        """The runs of one case, with segments deciding the noisy and locating the wrong."""
        unsettled = [mode for mode, run in runs.items() if run.verdict != Verdict.MATCH]
        if not unsettled or self.reproducer is not None:
            return list(runs.values())
        self._segments = segments = self._segments or self._reference.segments(self._candidate)
        if segments is None:
            return list(runs.values())
        self._on_progress(f"comparing in segments on {case.label}")
        outcomes = segments.compare(case.feed, [mode.setup for mode in unsettled])
        for mode, outcome in zip(unsettled, outcomes, strict=True):
            run = replace(runs[mode], divergence=outcome.divergence)
            if _is_too_noisy(run) and outcome.verdict != Verdict.INCONCLUSIVE:
                run = replace(run, verdict=outcome.verdict, segments=outcome.agreeing)
            elif _is_too_noisy(run):  # the outputs have to decide after all
                run = self._run(mode, case, probes=MAX_PROBES)
            runs[mode] = run
            self.reproducer = self.reproducer or outcome.reproducer
        return list(runs.values())


def _is_too_noisy(run: Run) -> bool:
    """Whether each output that does not match is one that rounding alone changes greatly."""
    unmatched = [output for output in run.outputs if output.verdict != Verdict.MATCH]
    return bool(unmatched) and all(drowns(output.noise) for output in unmatched)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    found = set(verdicts)
    ranking = (Verdict.MISMATCH, Verdict.UNCHECKED, Verdict.INCONCLUSIVE)
    return next((verdict for verdict in ranking if verdict in found), Verdict.MATCH)
