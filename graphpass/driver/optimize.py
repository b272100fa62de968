"""`graphpass.optimize`: run the pipeline, build and time the kernels, check, and then write."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from graphpass.driver.compilation import GROUP, Compilation, op_counts
from graphpass.driver.destination import destination_for
from graphpass.driver.guard import Guard, SlowKernel
from graphpass.driver.latency import Latency, cases_to_time, measure_latency, slower_note
from graphpass.driver.output_check import OutputCheck, claim_reproducer
from graphpass.driver.scratch import scratch_folder
from graphpass.driver.settings import PathLike, Settings
from graphpass.driver.source import ModelLike
from graphpass.driver.tune import Tuner
from graphpass.errors import InputError
from graphpass.formats.staging import staging_folder
from graphpass.pipeline.manager import PassRecord
from graphpass.verify.report import CheckReport, Verdict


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
    slow_kernels: tuple[SlowKernel, ...]
    """Those of them that the guard left out of the library."""
    bytes_before: int
    bytes_after: int
    passes: tuple[PassRecord, ...]
    check: CheckReport | None
    latency: Latency | None
    notes: tuple[str, ...]


def run_optimize(model: ModelLike, output: PathLike | None, settings: Settings) -> OptimizeResult:
    if settings.strict and not settings.check:
        raise InputError("a check cannot be both strict and skipped")
    conv_options = settings.options.get("pack-conv", {})
    result = _attempt(model, output, settings, may_retry="winograd" not in conv_options)
    if result is not None:
        return result
    options = {**settings.options, "pack-conv": {**conv_options, "winograd": False}}
    result = _attempt(model, output, replace(settings, options=options), may_retry=False)
    assert result is not None
    note = "Winograd's convolutions failed the check, so direct ones replace them"
    return replace(result, notes=(*result.notes, note))


def _attempt(
    model: ModelLike, output: PathLike | None, settings: Settings, may_retry: bool
) -> OptimizeResult | None:
    """With `may_retry`, return None if the check fails and Winograd's rounding may be why."""
    with scratch_folder() as scratch:
        job = Compilation(model, settings, scratch)
        destination = destination_for(job.source.origin, output, settings.format)
        destination.claim(job.claims, "the optimized model")
        if settings.check and settings.reproducer:
            claim_reproducer(Path(settings.reproducer), job.claims)
        ops_before = op_counts(job.original)
        if settings.tune:
            job.pipeline, changes = Tuner(job).fastest()
            job.notes.append(f"tuning chose {', '.join(changes) or 'the default pipeline'}")

        with staging_folder(destination.model) as staging:
            context, records = job.run_passes()
            kernels = context.kernels
            staged = job.stage(context.model, kernels, destination, staging)
            del context  # the guard and the check load copies of their own
            cases = cases_to_time(job) if settings.check and settings.measure else []
            slow_kernels: tuple[SlowKernel, ...] = ()
            if cases and staged.library and settings.provider == job.target.backend.provider:
                # The guard comes first, so that the check sees the library that is written.
                staged, slow_kernels = Guard(job, staged, kernels, cases).run()
            may_retry &= any(kernel.variant.endswith("/winograd") for kernel in kernels.values())
            report = OutputCheck(job, staged).run(may_retry) if settings.check else None
            if report is not None and report.verdict == Verdict.MISMATCH:
                return None
            latency = measure_latency(job, staged, cases) if cases else None
            if latency is not None and latency.slower_on:
                job.notes.append(slower_note(job, latency))
            bytes_before = sum(f.stat().st_size for f in job.source.files or [job.source.path])
            bytes_after = sum(f.stat().st_size for f in staged.files)
            job.publish([staged])

    return OptimizeResult(
        output=destination.model,
        data=destination.data if len(staged.files) > 1 else None,
        library=staged.published_library,
        arch=",".join(staged.arches) or None,
        ops_before=ops_before,
        ops_after=staged.ops,
        groups=staged.ops.get(GROUP, 0),
        kernels=staged.kernels,
        slow_kernels=slow_kernels,
        bytes_before=bytes_before,
        bytes_after=bytes_after,
        passes=records,
        check=report,
        latency=latency,
        notes=tuple(job.notes),
    )
