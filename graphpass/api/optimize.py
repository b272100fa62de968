"""`graphpass.optimize`: run the pipeline, build the kernels, check, and only then write."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from graphpass.api.bench import typical_case
from graphpass.api.gate import Gate, Latency
from graphpass.driver import arguments
from graphpass.driver.arguments import Bound, Inputs, Progress, Shapes
from graphpass.driver.destination import destination_for
from graphpass.driver.libraries import GROUP, build_or_note, op_counts
from graphpass.driver.source import ModelLike, PathLike, open_source, scratch_folder
from graphpass.driver.tune import Tuner
from graphpass.errors import InputError
from graphpass.formats.save import data_path, save_model
from graphpass.formats.staging import publish, staging_folder
from graphpass.formats.text.save import save_text
from graphpass.passes.base import Context
from graphpass.pipeline.manager import PassRecord, run_pipeline
from graphpass.pipeline.options import OptionValue
from graphpass.pipeline.plugins import Plugin
from graphpass.runtime.setup import Setup
from graphpass.runtime.versions import require_support
from graphpass.verify.feeds import read_cases
from graphpass.verify.report import CheckReport
from graphpass.verify.tolerance import Tolerance


@dataclass(frozen=True, kw_only=True)
class OptimizeResult:
    output: Path
    data: Path | None
    """The file with the output's external data."""
    library: Path | None
    arch: str | None
    """The instruction sets that the library is built for, with commas between them."""
    ops_before: dict[str, int]
    ops_after: dict[str, int]
    """Nodes by op type, with those in branches and loop bodies. A group counts as one."""
    groups: int
    kernels: int
    """Equal groups share a kernel."""
    bytes_before: int
    bytes_after: int
    passes: tuple[PassRecord, ...]
    check: CheckReport | None
    latency: Latency | None
    notes: tuple[str, ...]


def optimize(
    model: ModelLike,
    output: PathLike | None = None,
    *,
    passes: str | None = None,
    skip: str | Iterable[str] = (),
    options: Mapping[str, Mapping[str, OptionValue]] | None = None,
    plugins: Iterable[Plugin] = (),
    target: str | None = None,
    format: str | None = None,
    library: bool = True,
    arch: str | Iterable[str] = (),
    tune: bool = False,
    shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
    weights: PathLike | None = None,
    dtypes: Mapping[str, str] | None = None,
    start_at: str | Iterable[str] = (),
    outputs: str | Iterable[str] = (),
    freeze_initializers: bool = False,
    trust_dim_names: bool = False,
    opset: int | None = None,
    external_data: bool | None = None,
    check: bool = True,
    strict: bool = False,
    inputs: Inputs = (),
    seed: int = 0,
    rtol: Bound | None = None,
    atol: Bound | None = None,
    provider: str = "cpu",
    tf32: bool = False,
    custom_ops: Iterable[PathLike] = (),
    reproducer: PathLike | None = None,
    measure: bool = True,
    progress: Progress = arguments.no_progress,
) -> OptimizeResult:
    """Write an optimized model, by default to `NAME.opt.onnx`, and its kernel library beside it.

    Raises `MismatchError` if it does not match the original, and then writes nothing.
    """
    goal = arguments.target_for(target, provider, arch)
    steps = arguments.steps_of(goal, passes, skip, options, plugins, opset)
    reading = arguments.reading_of(inputs, shapes, dims, weights, dtypes)
    reading = arguments.with_edits(reading, start_at, outputs, freeze_initializers, trust_dim_names)
    if strict and not check:
        raise InputError("a check cannot be both strict and skipped")
    with scratch_folder() as scratch:
        progress("loading")
        source, loaded = open_source(model, reading, scratch)
        if check or (steps and opset is None):
            require_support(loaded, source.label)
        destination = destination_for(source, output, format)
        cases = read_cases(reading.inputs, loaded)
        bounds = arguments.with_bounds(Tolerance(), rtol, atol, loaded)
        libraries = arguments.existing_files(custom_ops)
        ops_before, notes = op_counts(loaded), list(source.notes)
        if tune:
            if not library or not goal.has_kernels or provider != goal.backend.provider:
                raise InputError("only a model with a kernel library, on the CPU, can be tuned")
            timed = Setup(source.path, libraries, optimized=True, threads=1)
            feeds = [case.feed for case in cases or [typical_case(loaded, timed, seed)]]
            steps, changes = Tuner(source, goal, timed, scratch, progress).fastest(steps, feeds)
            notes.append(f"tuning chose {', '.join(changes) or 'the default pipeline'}")

        with staging_folder(destination.model) as staging:
            context = Context(loaded, goal)
            records = run_pipeline(context, steps, progress)
            progress("writing")
            runnable = (scratch if destination.is_text else staging) / destination.model.name
            files = save_model(context.model, runnable, external_data)
            if destination.is_text:
                files = [save_text(context.model, staging / destination.model.name)]
            ops_after, kernels = op_counts(context.model), context.kernels
            del context, loaded  # the check loads copies of its own

            built: Path | None = staging / destination.library.name
            progress(f"compiling {len(kernels)} kernels")
            built_for = build_or_note(
                kernels if library else {}, staging / destination.library.name, goal.backend, notes
            )
            built = built if built_for else None

            report, latency = None, None
            if check:
                setup = Setup(runnable, libraries, provider=provider, tf32=tf32)
                gate = Gate(
                    source, setup, built and goal.backend.loadable(built), scratch, progress
                )
                report = gate.check(cases, bounds, seed, strict, (goal, steps), reproducer)
                latency = gate.latency() if measure else None

            bytes_before = sum(f.stat().st_size for f in source.files or [source.path])
            bytes_after = sum(f.stat().st_size for f in files)
            outdated = [] if built else [destination.library]
            publish([*filter(None, [built]), *files], destination.model.parent, outdated)

    return OptimizeResult(
        output=destination.model,
        data=data_path(destination.model) if len(files) > 1 else None,
        library=built and destination.library,
        arch=",".join(built_for) or None,
        ops_before=ops_before,
        ops_after=ops_after,
        groups=ops_after.get(GROUP, 0),
        kernels=len(kernels),
        bytes_before=bytes_before,
        bytes_after=bytes_after,
        passes=records,
        check=report,
        latency=latency,
        notes=tuple(notes),
    )
