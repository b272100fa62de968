"""What stands between an optimized model and its publication: the check, and a measurement."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphpass.driver.arguments import Progress
from graphpass.driver.source import PathLike, Source
from graphpass.errors import InputError, RunError
from graphpass.formats.load import load_model
from graphpass.passes.base import Context
from graphpass.passes.target import Target
from graphpass.pipeline.blame import first_wrong_pass
from graphpass.pipeline.manager import NamedPass
from graphpass.runtime.sessions import time_setups
from graphpass.runtime.setup import Setup
from graphpass.verify.checker import Checker
from graphpass.verify.feeds import Case
from graphpass.verify.reference import LiveReference
from graphpass.verify.report import CheckReport, MismatchError, Verdict
from graphpass.verify.reproducer import Reproducer
from graphpass.verify.subject import Subject
from graphpass.verify.tolerance import Tolerance, tolerance_for

_MEASURE_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class Latency:
    """Median seconds on one thread under ORT_ENABLE_ALL, with the models timed in turn."""

    shapes: dict[str, tuple[int, ...]]
    original: float
    without_library: float
    with_library: float | None


class Gate:
    def __init__(
        self, source: Source, setup: Setup, library: Path | None, scratch: Path, progress: Progress
    ) -> None:
        self._source, self._setup, self._library = source, setup, library
        self._scratch, self._progress = scratch, progress
        self._first_case: Case | None = None

    def check(
        self,
        cases: Sequence[Case],
        bounds: Tolerance,
        seed: int,
        strict: bool,
        pipeline: tuple[Target, Sequence[NamedPass]],
        reproducer: PathLike | None,
    ) -> CheckReport:
        """Raises `MismatchError`, or under `strict` an `InputError` for any verdict but a match."""
        source, model = self._source, self._source.load()
        tolerance = tolerance_for(model, bounds, self._setup.tf32)
        setup = Setup(source.path, self._setup.libraries)
        with Subject(source.label, setup, model, self._scratch) as original:
            reference = LiveReference(original, cases, tolerance, seed)
            assert isinstance(self._setup.model, Path)
            report, found = self._run(reference, self._setup.model, self._library)
            if report.verdict == Verdict.MISMATCH:
                culprit = self._blame(reference, report, *pipeline)
                raise self._mismatch(report, culprit, found, reproducer)
            if strict and not report.passed:
                raise InputError(f"{source.label}: {report.summary()}. Nothing was written")
            if report.verdict != Verdict.UNCHECKED:
                self._first_case = next(iter(reference.expected))
        return report

    def latency(self) -> Latency | None:
        if self._first_case is None:
            return None
        self._progress("measuring")
        plain = replace(self._setup, optimized=True, threads=1)
        setups = [replace(plain, model=self._source.path), plain]
        if self._library is not None:
            setups.append(replace(plain, libraries=(*plain.libraries, self._library)))
        try:
            baseline, *others = time_setups(
                setups, self._first_case.feed, _MEASURE_SECONDS, min_rounds=1
            )
        except RunError:  # onnxruntime's optimizer fails on the original
            return None
        seconds = [baseline.median / timing.speedup_over(baseline) for timing in others]
        return Latency(
            shapes=self._first_case.shapes,
            original=baseline.median,
            without_library=seconds[0],
            with_library=seconds[1] if self._library else None,
        )

    def _run(
        self, reference: LiveReference, path: Path, library: Path | None
    ) -> tuple[CheckReport, Reproducer | None]:
        setup = replace(self._setup, model=path)
        with Subject("the optimized model", setup, load_model(path), self._scratch) as candidate:
            checker = Checker(reference, candidate, library, self._progress)
            return checker.check(), checker.reproducer

    def _blame(
        self,
        reference: LiveReference,
        report: CheckReport,
        target: Target,
        steps: Sequence[NamedPass],
    ) -> tuple[str, str] | None:
        """What is at fault: "pass" or "kernel", and its name."""
        failed = [run for run in report.runs if run.verdict == Verdict.MISMATCH]
        if failed and all(run.library for run in failed):
            start = next((run.divergence for run in failed if run.divergence), None)
            return None if start is None else ("kernel", start.op_type)

        def is_wrong(path: Path) -> bool:
            return self._run(reference, path, None)[0].verdict == Verdict.MISMATCH

        if is_wrong(self._source.path):  # the provider differs from the CPU, with no pass at all
            return None
        context = Context(self._source.load(), target)
        name = first_wrong_pass(context, steps, self._scratch, is_wrong)
        return None if name is None else ("pass", name)

    def _mismatch(
        self,
        report: CheckReport,
        culprit: tuple[str, str] | None,
        reproducer: Reproducer | None,
        folder: PathLike | None,
    ) -> MismatchError:
        lines = [f"{self._source.label}: {report.summary()}."]
        if culprit is not None:
            kind, name = culprit
            way_out = f"--skip {name}" if kind == "pass" else "--no-library"
            lines.append(f"The {kind} {name} is at fault; `{way_out}` leaves it out.")
        saved = None
        if reproducer is not None:
            saved = Path(folder or tempfile.mkdtemp(prefix="graphpass-reproducer-"))
            try:
                reproducer.save(saved, self._library)
                lines.append(f"A reproducer is in {saved}.")
            except OSError as error:
                lines.append(f"A reproducer could not be saved in {saved}: {error.strerror}.")
                saved = None
        lines.append("No model was written.")
        return MismatchError("\n".join(lines), report, culprit and culprit[1], saved)
