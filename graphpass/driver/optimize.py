"""`graphpass.optimize`: run the pipeline, build and time the kernels, check, and then write."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from graphpass.driver.build import Shipment
from graphpass.driver.compilation import GROUP, Compilation, StagedModel, op_counts
from graphpass.driver.destination import destination_for
from graphpass.driver.folders import is_folder
from graphpass.driver.guard import Guard, SlowKernel
from graphpass.driver.job import ModelLike
from graphpass.driver.latency import Latency, cases_to_time, measure_latency, slower_note
from graphpass.driver.output_check import OutputCheck, claim_reproducer
from graphpass.driver.precision.choose import Choice
from graphpass.driver.precision.halves import FLOAT16, HalfSearch
from graphpass.driver.precision.integer_probe import marking_pass
from graphpass.driver.precision.integers import IntegerSearch
from graphpass.driver.precision.report import PrecisionReport
from graphpass.driver.precision.search import Search
from graphpass.driver.settings import PathLike, Settings
from graphpass.driver.tune import Tuner
from graphpass.errors import InputError
from graphpass.formats.staging import publish, staging_folder
from graphpass.passes.precision import WIDE
from graphpass.pipeline.manager import NamedPass, PassRecord
from graphpass.verify.compare.budget import Budget, record_budget
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.report import CheckReport, Verdict


@dataclass(frozen=True, kw_only=True)
class OptimizeResult(Shipment):
    output: Path
    data: Path | None
    """The file with the output's external data."""
    ops_before: dict[str, int]
    ops_after: dict[str, int]
    """Nodes by op type, with those in branches and loop bodies. A group counts as one."""
    groups: int
    kernels: int
    """Equal groups share a kernel."""
    slow_kernels: tuple[SlowKernel, ...]
    """The kernels that the guard left out of the library."""
    bytes_before: int
    bytes_after: int
    passes: tuple[PassRecord, ...]
    check: CheckReport | None
    latency: Latency | None
    notes: tuple[str, ...]
    precision: PrecisionReport | None = None
    """What was rounded, if fewer than 32 bits were asked for."""


@dataclass(frozen=True)
class Plan:
    """One way to optimize a model."""

    pipeline: Sequence[NamedPass]
    bounds: Tolerance
    choice: Choice = field(default_factory=dict)
    """The layers that get fewer bits. With any, a later plan is the fallback."""


def run_optimize(model: ModelLike, output: PathLike | None, settings: Settings) -> OptimizeResult:
    if is_folder(model):
        raise InputError(f"{model!s} is a folder. `optimize_folder` takes those")
    optimization = Optimization(model, output, settings)
    job, destination = optimization.job, optimization.destination
    with optimization.staged() as (result, staged):
        libraries, shipment = job.ship(staged)
        files = [*libraries, *staged.files]
        outdated = destination.outdated_libraries(files)
        publish(files, destination.model.parent, job.claims.sources, outdated)
    return replace(result, **vars(shipment), notes=tuple(dict.fromkeys(job.notes)))


class Optimization:
    """One model, up to the point at which it only lacks its library and its place."""

    def __init__(self, model: ModelLike, output: PathLike | None, settings: Settings) -> None:
        if settings.strict and not settings.check:
            raise InputError("a check cannot be both strict and skipped")
        if settings.loss is not None and settings.precision == WIDE:
            raise InputError("loss is a budget for a precision of 16 or 8")
        self._is_timed = settings.check and settings.measure
        if settings.precision != WIDE:  # A model outside its budget is never written.
            settings = replace(settings, check=True)
        self.job = job = Compilation(model, settings)
        self.destination = destination_for(job.source.origin, output, settings.format)
        self.destination.claim(job.claims, "the optimized model", job.target.backend.platforms)
        if settings.check and settings.reproducer:
            claim_reproducer(Path(settings.reproducer), job.claims)
        self._ops_before = op_counts(job.original)

    @contextlib.contextmanager
    def staged(self) -> Iterator[tuple[OptimizeResult, StagedModel]]:
        """Try the plans in order. The files of the first that holds last until the block ends."""
        with self.job as job:
            kind = _kind_of_search(job)
            if job.settings.tune:
                job.pipeline, changes = Tuner(job).fastest()
                job.notes.append(f"tuning chose {', '.join(changes) or 'the default pipeline'}")
            search = kind(job) if kind else None
            for plan in self._plans(search):
                with staging_folder(self.destination.model) as staging:
                    if (outcome := self._attempt(plan, staging, search)) is not None:
                        result, staged = outcome
                        report = search.report(plan.choice, result.check) if search else None
                        yield replace(result, precision=report), staged
                        return
        raise AssertionError("the last plan has no fallback")

    def _plans(self, search: Search | None) -> Iterator[Plan]:
        job = self.job
        for choice, pipeline in search.attempts() if search else ():
            yield Plan(pipeline, job.bounds, choice)
        # In 32 bits the results stay the same, so only an error that the user has named applies.
        own = Budget() if job.settings.max_error is None else Budget(job.bounds.budget.max_error)
        yield Plan(job.pipeline, replace(job.bounds, budget=own))

    def _attempt(
        self, plan: Plan, staging: Path, search: Search | None
    ) -> tuple[OptimizeResult, StagedModel] | None:
        """Build, check and time a plan. Return None if the model is outside its budget."""
        job, settings = self.job, self.job.settings
        context, records = job.run_passes(plan.pipeline)
        if plan.choice:
            record_budget(context.model, settings.precision, plan.bounds.budget)
        staged = job.stage(context.model, context.kernels, self.destination, staging)
        del context  # The guard and the check load copies of their own.
        if search and plan.choice and not search.confirms(staged):
            return None
        # A CPU has no arithmetic in float16, so its time says nothing about such a model.
        is_emulated = plan.choice and not job.target.has_kernels and settings.provider == "cpu"
        cases = cases_to_time(job) if self._is_timed and not is_emulated else []
        kernels = len(staged.kernels)
        slow_kernels: tuple[SlowKernel, ...] = ()
        if cases and staged.loadable and settings.provider == job.target.backend.provider:
            # The guard comes first, so that the check sees the library that is written.
            staged, slow_kernels = Guard(job, staged, cases).run()
        report = None
        if settings.check:
            report = OutputCheck(job, staged, plan.pipeline).run(plan.bounds, bool(plan.choice))
            if report.verdict == Verdict.MISMATCH:
                return None
        latency = measure_latency(job, staged, cases) if cases else None
        if latency is not None and latency.slower_on:
            job.notes.append(slower_note(job, latency))
        result = OptimizeResult(
            output=self.destination.model,
            data=self.destination.data if len(staged.files) > 1 else None,
            ops_before=self._ops_before,
            ops_after=staged.ops,
            groups=staged.ops.get(GROUP, 0),
            kernels=kernels,
            slow_kernels=slow_kernels,
            bytes_before=sum(f.stat().st_size for f in job.source.files or [job.source.path]),
            bytes_after=sum(f.stat().st_size for f in staged.files),
            passes=records,
            check=report,
            latency=latency,
            notes=tuple(dict.fromkeys(job.notes)),
        )
        return result, staged


def _kind_of_search(job: Compilation) -> Callable[[Compilation], Search] | None:
    """Raise for options that rule a search out. A CPU that would gain nothing gets a note."""
    settings, target = job.settings, job.target.name
    if settings.precision == WIDE:
        return None
    if target == "portable" and settings.precision == FLOAT16.bits:
        return HalfSearch
    if target != "cpu" or settings.provider != "cpu":
        raise InputError(
            f"--precision {settings.precision} is for the target cpu, on the CPU provider. "
            "For a GPU or another runtime, --precision 16 --target portable gives float16"
        )
    if obstacle := marking_pass(job.pipeline).obstacle(job.target.backend, settings.precision):
        job.notes.append(f"the model keeps 32 bits, as {obstacle}")
        return None
    return IntegerSearch
