"""`graphpass.check`, for one model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from graphpass.driver import resolve
from graphpass.driver.failed_inputs import save_failed_inputs
from graphpass.driver.folders import is_folder
from graphpass.driver.job import Job, ModelLike, library_for
from graphpass.driver.providers import DIFFERS_ON_CUDA, place_reference, require_provider
from graphpass.driver.settings import Settings
from graphpass.errors import InputError, RunError
from graphpass.formats.captures import is_capture
from graphpass.frontends.trim import Trim, recorded_flags
from graphpass.graph.constants import Array
from graphpass.libraries.lookup import Found, no_kernels_note
from graphpass.runtime.versions import require_support
from graphpass.verify.checker import Checker
from graphpass.verify.compare.budget import recorded_budget
from graphpass.verify.compare.tolerance import Tolerance, tolerance_for
from graphpass.verify.datasets import InputSource
from graphpass.verify.feeds import read_cases, read_expected
from graphpass.verify.framework import FrameworkReference
from graphpass.verify.golden import Golden, GoldenReference, Manifest, golden_manifest, read_golden
from graphpass.verify.inputs.generate import why_no_inputs
from graphpass.verify.locate.growth import error_growth
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.reference import LiveReference, Reference
from graphpass.verify.report import CheckReport, LayerError, Verdict, worst

_MODEL_ALONE = "--no-library checks the model alone"


def run_check(
    reference: ModelLike,
    candidate: ModelLike | None,
    settings: Settings,
    golden: Golden | None = None,
) -> CheckReport:
    """`golden` is this model's part of a folder's golden file."""
    has_golden = settings.golden is not None
    if settings.expected and (candidate is not None or has_golden):
        raise InputError("the expected outputs are the reference, so give one model and no more")
    if has_golden and (candidate is not None or settings.inputs):
        raise InputError(
            "a golden file holds the inputs and the reference. Give one model, and no --inputs"
        )
    if settings.layers and (has_golden or settings.expected):
        raise InputError("stored outputs have no inner values, so --layers needs a second model")
    require_provider(settings)
    with Job(settings) as job:
        settings.progress("loading")
        first = _open(job, reference)
        place_reference(first.subject, settings, job.notes)
        compared = []
        if candidate is not None:
            compared.append(_open(job, candidate, on_provider=True, is_second=True))
        judged = (compared or [first])[0]
        problem = judged.library.problem_on(judged.subject.setup.provider)
        if settings.require_kernels and (problem or judged.library.loadable is None):
            problem = problem or no_kernels_note(judged.subject.label)
            raise InputError(f"the kernels would not run: {problem}")
        unusable = [each.library for each in (*compared, first) if each.library.problem]
        not_run = [f"{found.problem}. {_MODEL_ALONE}" for found in unusable]
        left_out = tuple(found.path for found in unusable if found.path)
        bounds = resolve.bounds_of(settings, first.subject.model)
        truth = _reference_for(job, first, bounds, golden)
        has_other_truth = (
            has_golden or bool(settings.expected) or settings.provider != truth.provider
        )
        is_subject = candidate is None and has_other_truth
        if is_subject or first.library.loadable is not None:
            on_provider = is_subject or truth.provider != "cpu"
            compared.append(_open(job, reference, on_provider))
        if not compared and not_run:
            return CheckReport(verdict=Verdict.UNCHECKED, not_run=tuple(not_run), left_out=left_out)
        if not compared:
            way_out = "Give a second model, --expected, --golden, --save-golden or --provider cuda"
            if truth.provider != "cpu":
                way_out = "Give a second model or --expected"
            reasons = "".join(f"; {note}" for note in job.notes)
            raise InputError(f"there is nothing to compare with{reasons}. {way_out}")
        reports = [
            Checker(truth, c.subject, c.library.loadable, settings.progress).check()
            for c in compared
        ]
        failure = reports[0].failure
        layers = _layers(truth, compared[0], reports[0], settings) if settings.layers else ()
        if candidate is not None and failure is not None and failure.provider != truth.provider:
            original = _open(job, reference, on_provider=True).subject
            if Checker(truth, original, None, settings.progress).check().failure is not None:
                job.notes.append(DIFFERS_ON_CUDA)
        runs = tuple(run for report in reports for run in report.runs)
        failure = CheckReport(verdict=Verdict.MISMATCH, runs=runs).failure
        saved = save_failed_inputs(job, truth, failure) if failure else None
        if failure and isinstance(truth, FrameworkReference) and not failure.divergence:
            job.notes += truth.why_no_departure(failure)
    if reports[0].verdict == Verdict.UNCHECKED:
        raise InputError(f"{first.subject.label}: {reports[0].notes[0]}")
    verdict = worst([*(report.verdict for report in reports), *[Verdict.UNCHECKED] * len(not_run)])
    notes = [*job.notes, *(note for report in reports for note in report.notes)]
    if verdict in (Verdict.MISMATCH, Verdict.INCONCLUSIVE) and not bounds.is_users:
        notes += _recorded_budget_notes(judged.subject)
    if reports[0].interface and candidate is not None and settings.shapes:
        notes.append("--shape changes only the first model. The second needs those shapes itself")
    if verdict == Verdict.MISMATCH and not (settings.ignore_padding or settings.slices):
        notes += _recorded_trim_notes(judged.subject)
    no_evidence = dict.fromkeys(why for report in reports for why in report.no_evidence)
    return CheckReport(
        verdict=verdict,
        runs=runs,
        interface=reports[0].interface,
        notes=tuple(dict.fromkeys(notes)),
        no_evidence=tuple(no_evidence) if verdict == Verdict.INCONCLUSIVE else (),
        not_run=tuple(not_run),
        left_out=left_out,
        placements=tuple(placement for report in reports for placement in report.placements),
        layers=layers,
        saved_inputs=saved,
        strict=settings.strict,
        bounds=bounds.as_flags(),
    )


def _recorded_budget_notes(candidate: ModelUnderTest) -> list[str]:
    """A model cannot loosen its own check, so its budget is only quoted."""
    if not (budget := recorded_budget(candidate.model)):
        return []
    flags = " ".join(Tolerance(budget=budget).as_flags())
    return [f"{candidate.label} records that it differs on purpose. To allow that, pass {flags}"]


def _recorded_trim_notes(candidate: ModelUnderTest) -> list[str]:
    if not (flags := " ".join(recorded_flags(candidate.model))):
        return []
    return [f"{candidate.label} gives only parts of its outputs. To compare those, pass {flags}"]


def _layers(
    truth: Reference, candidate: _Opened, report: CheckReport, settings: Settings
) -> tuple[LayerError, ...]:
    """Compare on the inputs that show a mismatch, or else on the first."""
    assert isinstance(truth, LiveReference)
    if not report.runs:
        return ()
    settings.progress("comparing inner values")
    label = (report.failure or report.runs[0]).inputs
    feed = next(case.feed for case in truth.expected if case.label == label)
    setup = candidate.subject.setup
    if candidate.library.problem_on(setup.provider) is None:
        setup = setup.with_library(candidate.library.loadable)
    try:
        models = truth.subject.model, candidate.subject.model
        return error_growth(models, (truth.subject.setup, setup), feed)
    except RunError:  # The report has that error.
        return ()


def _reference_for(
    job: Job, opened: _Opened, bounds: Tolerance, golden: Golden | None
) -> Reference:
    settings, subject, model = job.settings, opened.subject, opened.subject.model
    if settings.golden is not None:
        golden = golden or read_golden(Path(settings.golden))
        return GoldenReference(golden, bounds, subject if settings.tf32 else None)
    tolerance = tolerance_for(model, bounds, settings.tf32)
    if not (stored := settings.expected):
        cases = read_cases(settings.inputs, model, opened.origin)
        return LiveReference(subject, cases, tolerance, settings.seed)
    if not settings.inputs and not all(map(_holds_inputs, stored)):
        raise InputError("--expected needs the inputs that gave those outputs: add --inputs")
    cases = read_cases(settings.inputs or stored, model, opened.origin)
    trim = Trim(settings.ignore_padding, settings.slices)
    whole = zip(cases, read_expected(stored, model, len(cases)), strict=True)
    results = {
        case: given._replace(outputs=trim.apply_to_arrays(model, case.feed, given.outputs))
        for case, given in whole
    }
    for name in (value.name or "" for value in model.graph.outputs):
        if any(name not in given.outputs for given in results.values()):
            job.notes.append(f"the output {name!r} was not compared, as --expected lacks it")
    return FrameworkReference(subject, results, tolerance)


def _holds_inputs(expected: InputSource) -> bool:
    is_path = isinstance(expected, str | os.PathLike)
    return is_folder(expected) or (is_path and is_capture(Path(str(expected))))


def golden_of(job: Job, given: ModelLike, path: Path, arrays: dict[str, Array]) -> Manifest:
    """Run a model for the golden file `path`, and add its inputs and outputs to `arrays`."""
    opened = _open(job, given)
    job.claims.add_file(path, "the golden file")
    reference = _reference_for(job, opened, Tolerance(), None)
    assert isinstance(reference, LiveReference)
    try:
        return golden_manifest(reference, arrays)
    except RunError as error:
        raise InputError(why_no_inputs(opened.subject.label, error, "cpu")) from error


class _Opened(NamedTuple):
    subject: ModelUnderTest
    library: Found
    origin: Path | None


def _open(
    job: Job, given: ModelLike, on_provider: bool = False, is_second: bool = False
) -> _Opened:
    settings = job.settings
    source, model = job.open(given, is_second)
    require_support(model, source.label)
    setup_for = resolve.candidate_setup if on_provider else resolve.reference_setup
    setup = setup_for(settings, source.path)
    found = library_for(source, model, settings.trust_library) if settings.library else Found()
    if found.loadable and (problem := found.problem_on(setup.provider)):
        job.notes.append(problem)
    subject = ModelUnderTest(source.label, setup, model, job.scratch)
    return _Opened(job.enter_context(subject), found, source.origin)
