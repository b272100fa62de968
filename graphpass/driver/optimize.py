"""`graphpass.optimize`: run the pipeline, build and time the kernels, check, and then write."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from graphpass.backends.cpu.narrow import Narrow
from graphpass.driver.claims import refuse_if_needed
from graphpass.driver.compilation import GROUP, Compilation, StagedModel, op_counts
from graphpass.driver.destination import destination_for
from graphpass.driver.guard import Guard, SlowKernel
from graphpass.driver.latency import Latency, cases_to_time, measure_latency, slower_note
from graphpass.driver.libraries import (
    Library,
    cross_build,
    for_this_machine,
    or_placeholder,
    platforms_of,
)
from graphpass.driver.output_check import OutputCheck, claim_reproducer
from graphpass.driver.precision.probe import with_pass
from graphpass.driver.precision.report import PrecisionReport
from graphpass.driver.precision.search import Search, can_be_narrow
from graphpass.driver.scratch import scratch_folder
from graphpass.driver.settings import PathLike, Settings
from graphpass.driver.source import ModelLike
from graphpass.driver.tune import Tuner
from graphpass.errors import InputError
from graphpass.formats.staging import staging_folder
from graphpass.graph.domains import qualified
from graphpass.kernels.loop import Kernel
from graphpass.passes.precision import WIDE, Mark
from graphpass.pipeline.manager import PassRecord
from graphpass.verify.compare.budget import Budget, record_budget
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
    precision: PrecisionReport | None = None
    """It is there if fewer than 32 bits were asked for."""
    libraries: tuple[Library, ...] = ()
    """There is one for each platform that was asked for. `library` is then this machine's."""


def run_optimize(model: ModelLike, output: PathLike | None, settings: Settings) -> OptimizeResult:
    if isinstance(model, str | os.PathLike) and Path(model).is_dir():
        raise InputError(f"{model} is a folder. `optimize_folder` takes those")
    with scratch_folder() as scratch:
        return Optimization(model, output, settings, scratch).run()


class Optimization:
    def __init__(
        self,
        model: ModelLike,
        output: PathLike | None,
        settings: Settings,
        scratch: Path,
        keeps_libraries: bool = True,
    ) -> None:
        """Without `keeps_libraries`, the caller is going to build its own from `ops`."""
        self.ops: dict[str, Kernel] = {}
        """These are the kernels that the guard has left, by their qualified names."""
        self._keeps_libraries = keeps_libraries
        if settings.strict and not settings.check:
            raise InputError("a check cannot be both strict and skipped")
        self._is_timed = settings.check and settings.measure
        if settings.precision != WIDE:  # A model outside its budget is never written.
            settings = replace(settings, check=True)
        self._job = job = Compilation(model, settings, scratch)
        self._destination = destination_for(job.source.origin, output, settings.format)
        self._destination.claim(job.claims, "the optimized model", platforms_of(job.target.backend))
        if settings.check and settings.reproducer:
            claim_reproducer(Path(settings.reproducer), job.claims)
        self._ops_before = op_counts(job.original)

    def run(self) -> OptimizeResult:
        job = self._job
        is_narrow = job.settings.precision != WIDE and can_be_narrow(job)
        if job.settings.tune:
            job.pipeline, changes = Tuner(job).fastest()
            job.notes.append(f"tuning chose {', '.join(changes) or 'the default pipeline'}")
        return self._within_budget() if is_narrow else self._with_same_results()

    def _with_same_results(self) -> OptimizeResult:
        job = self._job
        if job.settings.precision != WIDE and job.settings.max_error is None:
            job.bounds = replace(job.bounds, budget=Budget())
        result = self._attempt(has_budget=False)
        assert result is not None
        return result

    def _within_budget(self) -> OptimizeResult:
        job, pipeline = self._job, self._job.pipeline
        with contextlib.ExitStack() as stack:
            search = Search(job, stack)
            for plan in search.plans():
                marks = {key: Mark(bits) for key, bits in plan.items()}
                job.pipeline = with_pass(pipeline, Narrow(_marks=marks))
                result = self._attempt(has_budget=True) if plan else self._with_same_results()
                if result is not None:
                    return replace(result, precision=search.report(marks, result.check))
        raise AssertionError("the last plan has no narrow layer")

    def _attempt(self, has_budget: bool) -> OptimizeResult | None:
        """Return None if the model is outside its budget."""
        job, settings, destination = self._job, self._job.settings, self._destination
        with staging_folder(destination.model) as staging:
            context, records = job.run_passes()
            kernels = context.kernels
            if has_budget:
                record_budget(context.model, settings.precision, job.bounds.budget)
            staged = job.stage(context.model, kernels, destination, staging)
            del context  # the guard and the check load copies of their own
            cases = cases_to_time(job) if self._is_timed else []
            slow_kernels: tuple[SlowKernel, ...] = ()
            if cases and staged.loadable and settings.provider == job.target.backend.provider:
                # The guard comes first, so that the check sees the library that is written.
                staged, slow_kernels = Guard(job, staged, kernels, cases).run()
            report = OutputCheck(job, staged).run(has_budget) if settings.check else None
            if report is not None and report.verdict == Verdict.MISMATCH:
                return None
            latency = measure_latency(job, staged, cases) if cases else None
            if latency is not None and latency.slower_on:
                job.notes.append(slower_note(job, latency))
            bytes_before = sum(f.stat().st_size for f in job.source.files or [job.source.path])
            bytes_after = sum(f.stat().st_size for f in staged.files)
            slow = {kernel.name for kernel in slow_kernels}
            kept = {name: kernel for name, kernel in kernels.items() if name not in slow}
            self.ops = qualified(or_placeholder(kept, kernels), staged.domain)
            libraries = self._publish(staged, staging)

        library, arch = staged.published_library, ",".join(staged.arches)
        if platforms_of(job.target.backend) or not self._keeps_libraries:
            library, arch = for_this_machine(libraries)
        return OptimizeResult(
            output=destination.model,
            data=destination.data if len(staged.files) > 1 else None,
            library=library,
            arch=arch or None,
            libraries=libraries,
            ops_before=self._ops_before,
            ops_after=staged.ops,
            groups=staged.ops.get(GROUP, 0),
            kernels=staged.kernels,
            slow_kernels=slow_kernels,
            bytes_before=bytes_before,
            bytes_after=bytes_after,
            passes=records,
            check=report,
            latency=latency,
            notes=tuple(dict.fromkeys(job.notes)),
        )

    def _publish(self, staged: StagedModel, staging: Path) -> tuple[Library, ...]:
        job, model = self._job, self._destination.model
        if self._keeps_libraries and not platforms_of(job.target.backend):
            job.publish(staged)
            return ()
        ops = self.ops if self._keeps_libraries else {}
        built = cross_build(ops, staging / model.name, job.target.backend, job.settings)
        for library in built:
            refuse_if_needed(model.with_name(library.path.name), library.path, [model])
        job.publish(replace(staged, library=None), [library.path for library in built])
        return tuple(replace(each, path=model.with_name(each.path.name)) for each in built)
