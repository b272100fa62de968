"""`graphpass.check` and `graphpass.save_golden`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from graphpass.backends.cpu.cache import find_library
from graphpass.driver import arguments
from graphpass.driver.arguments import Bound, Inputs, Progress, Shapes
from graphpass.driver.source import (
    LoadOptions,
    ModelLike,
    PathLike,
    library_for,
    open_source,
    scratch_folder,
)
from graphpass.errors import InputError, RunError
from graphpass.graph.scope import GROUP_DOMAIN
from graphpass.pipeline.targets import target_with_kernels
from graphpass.runtime.setup import Setup
from graphpass.runtime.versions import require_support
from graphpass.verify import golden as golden_files
from graphpass.verify.checker import Checker
from graphpass.verify.feeds import InputSource, read_cases, read_expected
from graphpass.verify.reference import FrameworkReference, GoldenReference, LiveReference, Reference
from graphpass.verify.report import CheckReport, Verdict, worst
from graphpass.verify.subject import Subject
from graphpass.verify.tolerance import Tolerance, tolerance_for

_GIVE_INPUTS = "Give it inputs with --inputs"


def check(
    reference: ModelLike,
    candidate: ModelLike | None = None,
    *,
    golden: PathLike | None = None,
    expected: Inputs = (),
    inputs: Inputs = (),
    seed: int = 0,
    shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
    weights: PathLike | None = None,
    dtypes: Mapping[str, str] | None = None,
    rtol: Bound | None = None,
    atol: Bound | None = None,
    provider: str = "cpu",
    tf32: bool = False,
    trust_library: bool = False,
    custom_ops: Iterable[PathLike] = (),
    progress: Progress = arguments.no_progress,
) -> CheckReport:
    """Compare two models, or one with stored outputs, with itself on CUDA or with its library.

    `golden` is a file from `save_golden`. `expected` holds the outputs that another framework gave
    for `inputs`, in any of their forms. The reference always runs on the CPU. A difference is
    reported, not raised.
    """
    stored = [expected] if isinstance(expected, str | os.PathLike | Mapping) else list(expected)
    if stored and (candidate is not None or golden is not None):
        raise InputError("the expected outputs are the reference, so give one model and no more")
    reading = arguments.reading_of(inputs, shapes, dims, weights, dtypes)
    if golden is not None and (candidate is not None or reading.inputs):
        raise InputError("a golden file holds the inputs and the reference, so give only one model")
    on_cpu = Setup(Path(), arguments.existing_files(custom_ops))
    on_provider = replace(on_cpu, provider=arguments.known_provider(provider), tf32=tf32)
    with scratch_folder() as scratch, contextlib.ExitStack() as stack:
        progress("loading")
        opener = _Opener(scratch, stack, trust_library)
        first = opener.open(reference, reading, on_cpu)
        model = first.subject.model
        bounds = arguments.with_bounds(Tolerance(), rtol, atol, model)
        truth: Reference
        if golden is not None:
            truth = GoldenReference(golden_files.load_golden(Path(golden), bounds))
        elif stored:
            tolerance = tolerance_for(model, bounds, tf32)
            truth = _from_framework(first.subject, reading.inputs, stored, tolerance, opener.notes)
        else:
            cases = read_cases(reading.inputs, model)
            truth = LiveReference(first.subject, cases, tolerance_for(model, bounds, tf32), seed)

        compared = []
        if candidate is not None:
            compared.append(opener.open(candidate, replace(reading, is_optional=True), on_provider))
        is_subject = candidate is None and (golden is not None or bool(stored) or provider != "cpu")
        if is_subject or first.library is not None:
            compared.append(opener.open(reference, reading, on_provider if is_subject else on_cpu))
        if not compared:
            way_out = "Give a second model, --expected, --golden, --save-golden or --provider cuda"
            reasons = "".join(f"; {note}" for note in opener.notes)
            raise InputError(f"there is nothing to compare with{reasons}. {way_out}")
        reports = [Checker(truth, c.subject, c.library, progress).check() for c in compared]
    if reports[0].verdict == Verdict.UNCHECKED:
        raise InputError(f"{first.subject.label}: {reports[0].notes[0]}. {_GIVE_INPUTS}")
    verdict = worst(report.verdict for report in reports)
    notes = [*opener.notes, *(note for report in reports for note in report.notes)]
    no_evidence = dict.fromkeys(why for report in reports for why in report.no_evidence)
    return CheckReport(
        verdict=verdict,
        runs=tuple(run for report in reports for run in report.runs),
        interface=reports[0].interface,
        notes=tuple(dict.fromkeys(notes)),
        no_evidence=tuple(no_evidence) if verdict == Verdict.INCONCLUSIVE else (),
        left_out=tuple(dict.fromkeys(opener.left_out)),
    )


def _from_framework(
    subject: Subject,
    inputs: Sequence[InputSource],
    stored: Sequence[InputSource],
    tolerance: Tolerance,
    notes: list[str],
) -> FrameworkReference:
    model = subject.model
    if not inputs and not all(
        isinstance(s, str | os.PathLike) and Path(s).is_dir() for s in stored
    ):
        raise InputError("--expected needs the inputs that gave those outputs: add --inputs")
    cases = read_cases(inputs or stored, model)  # A folder of test data holds both.
    outputs = read_expected(stored, model, len(cases))
    for name in (value.name or "" for value in model.graph.outputs):
        if any(name not in given for given in outputs):
            notes.append(f"the output {name!r} was not compared, as --expected lacks it")
    return FrameworkReference(subject, dict(zip(cases, outputs, strict=True)), tolerance)


def save_golden(
    model: ModelLike,
    path: PathLike,
    *,
    inputs: Inputs = (),
    seed: int = 0,
    shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
    weights: PathLike | None = None,
    dtypes: Mapping[str, str] | None = None,
    custom_ops: Iterable[PathLike] = (),
) -> int:
    """Store inputs with the model's outputs and noise on the CPU. Return how many sets."""
    path = Path(path)
    if path.exists() and not golden_files.is_golden(path):
        raise InputError(f"{path} is not a golden file, and would be replaced. Choose another name")
    reading = arguments.reading_of(inputs, shapes, dims, weights, dtypes)
    with scratch_folder() as scratch, contextlib.ExitStack() as stack:
        setup = Setup(Path(), arguments.existing_files(custom_ops))
        subject = _Opener(scratch, stack, trust_library=False).open(model, reading, setup).subject
        cases = read_cases(reading.inputs, subject.model)
        reference = LiveReference(subject, cases, tolerance_for(subject.model, Tolerance()), seed)
        try:
            golden = reference.golden()
        except RunError as error:
            problem = f"{subject.label} does not run on any generated input: {error}"
            raise InputError(f"{problem}. {_GIVE_INPUTS}") from error
    golden_files.save_golden(golden, path)
    return len(golden.cases)


@dataclass(frozen=True)
class _Opened:
    subject: Subject
    library: Path | None


@dataclass(frozen=True)
class _Opener:
    scratch: Path
    stack: contextlib.ExitStack
    trust_library: bool
    notes: list[str] = field(default_factory=list)
    left_out: list[Path] = field(default_factory=list)

    def open(self, given: ModelLike, reading: LoadOptions, setup: Setup) -> _Opened:
        source, model = open_source(given, reading, self.scratch)
        require_support(model, source.label)
        subject = Subject(source.label, replace(setup, model=source.path), model, self.scratch)
        self.notes.extend(source.notes)
        library = None
        if target_with_kernels(setup.provider):
            library = library_for(source, model, self.trust_library, self.notes)
            if library is None and source.origin and GROUP_DOMAIN in model.opset_imports:
                self.left_out.extend(filter(None, find_library(source.origin, trust_any=False)))
        return _Opened(self.stack.enter_context(subject), library)
