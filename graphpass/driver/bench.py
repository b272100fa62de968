"""`graphpass.bench`: timing models side by side."""

from __future__ import annotations

import contextlib
import statistics
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from graphpass.driver import resolve
from graphpass.driver.job import Job, ModelLike, Source, library_for
from graphpass.driver.layer_costs import LayerCost, layer_costs
from graphpass.driver.providers import require_provider
from graphpass.driver.scratch import temporary_directory
from graphpass.driver.settings import Settings
from graphpass.errors import InputError, RunError
from graphpass.runtime.profiles import profile
from graphpass.runtime.sessions import Session, run_once, time_sessions
from graphpass.runtime.setup import SessionSetup
from graphpass.runtime.versions import require_support
from graphpass.verify.feeds import Case, read_cases
from graphpass.verify.inputs.generate import Generator, why_no_inputs
from graphpass.verify.placement import placement_of

_MIN_ROUNDS, _MAX_PROFILED_RUNS = 5, 25


@dataclass(frozen=True, kw_only=True)
class OpTime:
    op_type: str
    nodes: int
    seconds: float
    """The time is per run, with the profiler's overhead of a microsecond or two for each node."""


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """One model, with or without its library, on one set of inputs. Times are seconds per run."""

    model: str
    library: bool
    inputs: str
    shapes: dict[str, tuple[int, ...]]
    provider: str
    host_copies: bool
    """Whether a time on CUDA includes copies, as inputs or outputs cannot stay on the GPU."""
    threads: int
    rounds: int
    median: float
    low: float
    high: float
    """`low` and `high` are the first and the third quartile."""
    speedup: float | None
    """The median ratio to the first model within a round, or None if other jobs disturbed it."""
    ops: tuple[OpTime, ...]
    """The times by op are empty on CUDA, where onnxruntime's profiler times only the launches."""
    layers: tuple[LayerCost, ...] = ()
    """These come if they were asked for, and on the CPU alone."""
    not_run: str | None = None
    """Why the model's library was not timed, if it needs one."""


class _Entry(NamedTuple):
    label: str
    has_library: bool
    setup: SessionSetup
    not_run: str | None = None


def run_bench(models: Iterable[ModelLike], settings: Settings) -> list[Benchmark]:
    require_provider(settings)
    entries: list[_Entry] = []
    cases: list[Case] = []
    with Job(settings) as job:
        for given in models:
            source, model = job.open(given, is_second=bool(entries))
            settings.progress(f"loading {source.label}")
            require_support(model, source.label)
            entries += _entries(source, model, settings)
            if not cases:
                cases = read_cases(settings.inputs, model, source.origin)
                cases = cases or typical_cases(model, entries[0].setup, settings.seed)
        if not entries:
            raise InputError("there is no model to time")
        if settings.provider == "cuda":
            _require_gpu_nodes(entries)
        return [result for case in cases for result in _time(entries, case, settings)]


def _entries(source: Source, model: ir.Model, settings: Settings) -> Iterator[_Entry]:
    """Yield the model alone, and then with its library if it has one."""
    found = library_for(source, model, settings.trust_library)
    problem = found.problem_on(settings.provider)
    yield _Entry(source.label, False, resolve.timing_setup(settings, source.path), found.problem)
    if problem is None and found.loadable:
        setup = resolve.timing_setup(settings, source.path, found.loadable)
        yield _Entry(source.label, True, setup)
    elif problem and found.path:
        warnings.warn(problem, stacklevel=5)


def _require_gpu_nodes(entries: Iterable[_Entry]) -> None:
    for label, has_library, setup, _ in entries:
        with contextlib.suppress(RunError), Session(setup) as session:  # Timing reports errors.
            placement_of(session, label, has_library)


def typical_cases(model: ir.Model, setup: SessionSetup, seed: int) -> list[Case]:
    """Return a small one, and a large one if the model has dynamic dims, as their gains differ."""
    with Session(setup) as session:
        try:
            outcomes = Generator([model], session.run, seed).to_time()
            return [Case(f"generated {n}", feed) for n, (feed, _) in enumerate(outcomes, 1)]
        except RunError as error:
            raise InputError(why_no_inputs("the model", error, setup.provider)) from error


def _time(entries: Sequence[_Entry], case: Case, settings: Settings) -> Iterator[Benchmark]:
    settings.progress(f"timing on {case.label}")
    try:
        with contextlib.ExitStack() as stack:
            sessions = [stack.enter_context(Session(entry.setup)) for entry in entries]
            timings = time_sessions(sessions, case.feed, settings.seconds, _MIN_ROUNDS)
    except RunError as failure:
        for label, _, setup, _ in entries:  # find out which one it was
            try:
                run_once(setup, case.feed)
            except RunError as error:
                raise InputError(f"{label} does not run on {case.label}: {error}") from error
        raise InputError(str(failure)) from failure
    for (label, library, setup, not_run), timing in zip(entries, timings, strict=True):
        settings.progress(f"profiling {label}")
        by_type = profile(setup, case.feed) if settings.by_op and setup.provider == "cpu" else {}
        ops = (OpTime(op_type=name, nodes=n, seconds=s) for name, (n, s) in by_type.items())
        low, median, high = statistics.quantiles(timing.samples, n=4, method="inclusive")
        layers: tuple[LayerCost, ...] = ()
        if settings.by_layer and setup.provider == "cpu":
            runs = min(max(len(timing.samples) // 2, _MIN_ROUNDS), _MAX_PROFILED_RUNS)
            with temporary_directory() as scratch:
                layers = layer_costs(setup, library, case.feed, runs, Path(scratch))
        yield Benchmark(
            model=label,
            library=library,
            inputs=case.label,
            shapes=case.shapes,
            provider=setup.provider,
            host_copies=timing.has_host_copies,
            threads=setup.threads,
            rounds=len(timing.samples),
            median=median,
            low=low,
            high=high,
            speedup=None if timing.is_disturbed else timing.speedup_over(timings[0]),
            ops=tuple(sorted(ops, key=lambda op: -op.seconds)),
            layers=layers,
            not_run=not_run,
        )
