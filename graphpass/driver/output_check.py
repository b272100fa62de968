"""Checking an optimized model before it is written, and finding what is at fault if it differs."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from graphpass.driver.claims import FileClaims, refuse_if_needed
from graphpass.driver.compilation import Compilation, StagedModel
from graphpass.driver.destination import Destination
from graphpass.driver.providers import DIFFERS_ON_CUDA
from graphpass.driver.resolve import candidate_setup
from graphpass.errors import InputError
from graphpass.formats.record import record_name
from graphpass.formats.save import save_model
from graphpass.passes.base import Context
from graphpass.pipeline.manager import NamedPass, trace_pipeline
from graphpass.verify.checker import Checker
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.locate.reproducer import Reproducer
from graphpass.verify.reference import LiveReference
from graphpass.verify.report import CheckReport, MismatchError, Verdict


def claim_reproducer(folder: Path, claims: FileClaims) -> None:
    """Claim the files that `Reproducer.save` writes."""
    if not folder.is_dir():
        claims.add_output(folder, "the reproducer's folder")
    for name in ("reference.onnx", "inputs.npz", record_name("reproducer")):
        claims.add_output(folder / name, "a part of the reproducer")
        refuse_if_needed(folder / name)
    Destination(folder / "candidate.onnx").claim(claims, "the reproducer's candidate")


def _only_library_fails(report: CheckReport) -> bool:
    return {run.library for run in report.runs if run.verdict == Verdict.MISMATCH} == {True}


class OutputCheck:
    def __init__(
        self, job: Compilation, staged: StagedModel, pipeline: Sequence[NamedPass]
    ) -> None:
        self._job, self._staged, self._pipeline = job, staged, pipeline

    def run(self, bounds: Tolerance, has_budget: bool) -> CheckReport:
        """Raise `MismatchError`, or under `strict` an `InputError` for any verdict but a match.

        A breach of the budget is returned, as the caller has more careful plans to try.
        """
        with self._job.reference(bounds) as reference:
            report, reproducer = self._run(reference, self._staged.runnable, self._staged.loadable)
            if has_budget and report.failure and report.failure.error is None:
                return report
            if report.verdict == Verdict.MISMATCH:
                if not _only_library_fails(report) and self._provider_differs(reference):
                    report = replace(report, notes=(*report.notes, DIFFERS_ON_CUDA))
                    raise self._mismatch(report, None, reproducer)
                raise self._mismatch(report, self._blame(reference, report), reproducer)
            if self._job.settings.strict and not report.passed:
                label = self._job.source.label
                raise InputError(f"{label}: {report.summary()}. Nothing was written")
            return report

    def _run(
        self, reference: LiveReference, path: Path, library: Path | None
    ) -> tuple[CheckReport, Reproducer | None]:
        with self._job.subject("the optimized model", path) as candidate:
            checker = Checker(reference, candidate, library, self._job.settings.progress)
            return checker.check(), checker.reproducer

    def _is_wrong(self, reference: LiveReference, path: Path) -> bool:
        return self._run(reference, path, None)[0].verdict == Verdict.MISMATCH

    def _provider_differs(self, reference: LiveReference) -> bool:
        is_other = self._job.settings.provider != reference.provider
        return is_other and self._is_wrong(reference, self._job.source.path)

    def _blame(self, reference: LiveReference, report: CheckReport) -> tuple[str, str] | None:
        """Return what is at fault, "pass" or "kernel", and its name."""
        if _only_library_fails(report):
            failed = (run for run in report.runs if run.verdict == Verdict.MISMATCH)
            start = next((run.divergence for run in failed if run.divergence), None)
            is_kernel = start is not None and start.op_type in self._staged.kernels
            return ("kernel", start.op_type) if start and is_kernel else None

        path = self._job.scratch / "partly-optimized.onnx"
        context = Context(self._job.source.load(), self._job.target)
        for entry, record in trace_pipeline(context, self._pipeline, with_inner=True):
            if record.inner:  # The model was checked after each of them.
                continue
            # A custom pass may change the model without saying so.
            if record.counts or entry.is_custom:
                save_model(context.model, path)
                if self._is_wrong(reference, path):
                    return "pass", entry.name
        return None

    def _mismatch(
        self,
        report: CheckReport,
        culprit: tuple[str, str] | None,
        reproducer: Reproducer | None,
    ) -> MismatchError:
        lines = [f"{self._job.source.label}: {report.summary()}."]
        if DIFFERS_ON_CUDA in report.notes:
            lines.append(f"No pass is blamed: {DIFFERS_ON_CUDA}.")
        if culprit is not None:
            kind, name = culprit
            way_out = f"--skip {name}" if kind == "pass" else "--no-library"
            lines.append(f"The {kind} {name} is at fault; `{way_out}` leaves it out.")
        saved = None
        if reproducer is not None:
            folder = self._job.settings.reproducer
            saved = Path(folder or tempfile.mkdtemp(prefix="graphpass-reproducer-"))
            try:
                reproducer.save(saved, self._staged.loadable, self._job.claims.sources)
                command = reproducer.command(
                    candidate_setup(self._job.settings, self._staged.runnable)
                )
                lines.append(f"A reproducer is in {saved}. Run it there with `{command}`.")
            except InputError as error:
                lines.append(f"A reproducer could not be saved in {saved}: {error}.")
                saved = None
        lines.append("No model was written.")
        return MismatchError("\n".join(lines), report, culprit and culprit[1], saved)
