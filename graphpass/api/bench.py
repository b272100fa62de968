"""`graphpass.bench`."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from graphpass.driver import arguments
from graphpass.driver.arguments import Inputs, Progress, Shapes
from graphpass.driver.source import ModelLike, PathLike, library_for, open_source, scratch_folder
from graphpass.errors import InputError, RunError
from graphpass.pipeline.targets import target_with_kernels
from graphpass.runtime.sessions import Session, profile, run_once, time_setups
from graphpass.runtime.setup import Setup
from graphpass.runtime.versions import require_support
from graphpass.verify.feeds import Case, read_cases
from graphpass.verify.inputs.generate import Generator

_MIN_ROUNDS = 5


@dataclass(frozen=True, kw_only=True)
class OpTime:
    op_type: str
    nodes: int
    seconds: float
    """Per run, with the profiler's overhead of a microsecond or two for each node."""


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """One model, with or without its library, on one set of inputs. Times are seconds per run."""

    model: str
    library: bool
    inputs: str
    shapes: dict[str, tuple[int, ...]]
    threads: int
    rounds: int
    median: float
    low: float
    high: float
    """`low` and `high` are the first and the third quartile."""
    speedup: float
    """Over the first model: the median of the ratios within each round."""
    ops: tuple[OpTime, ...]


def bench(
    models: Iterable[ModelLike],
    *,
    inputs: Inputs = (),
    seed: int = 0,
    shapes: Shapes | None = None,
    dims: Mapping[str, int] | None = None,
    weights: PathLike | None = None,
    dtypes: Mapping[str, str] | None = None,
    threads: int = 1,
    seconds: float = 3.0,
    by_op: bool = True,
    provider: str = "cpu",
    tf32: bool = False,
    trust_library: bool = False,
    custom_ops: Iterable[PathLike] = (),
    progress: Progress = arguments.no_progress,
) -> list[Benchmark]:
    """Time models in turn under ORT_ENABLE_ALL, for about `seconds` on each set of inputs."""
    reading = arguments.reading_of(inputs, shapes, dims, weights, dtypes)
    provider, libraries = arguments.known_provider(provider), arguments.existing_files(custom_ops)
    if threads < 1:
        raise InputError("there has to be at least one thread")
    template = Setup(Path(), libraries, True, threads, provider, tf32)
    entries: list[tuple[str, bool, Setup]] = []
    cases: list[Case] = []
    with scratch_folder() as scratch:
        for given in models:
            source, model = open_source(given, replace(reading, is_optional=bool(cases)), scratch)
            progress(f"loading {source.label}")
            require_support(model, source.label)
            setup = replace(template, model=source.path)
            cases = cases or read_cases(reading.inputs, model) or [typical_case(model, setup, seed)]
            entries.append((source.label, False, setup))
            notes: list[str] = []
            if target_with_kernels(provider) and (
                library := library_for(source, model, trust_library, notes)
            ):
                entries.append(
                    (source.label, True, replace(setup, libraries=(*libraries, library)))
                )
            for note in notes:
                warnings.warn(note, stacklevel=2)
        if not entries:
            raise InputError("there is no model to time")
        return [r for case in cases for r in _time(entries, case, seconds, by_op, progress)]


def typical_case(model: ir.Model, setup: Setup, seed: int) -> Case:
    with Session(setup) as session:
        try:
            feed, _ = next(Generator([model], session.run, seed).basic())
            return Case("generated 1", feed)
        except RunError as error:
            problem = f"the model does not run on any generated input: {error}"
            raise InputError(f"{problem}. Give it inputs with --inputs") from error


def _time(
    entries: list[tuple[str, bool, Setup]],
    case: Case,
    seconds: float,
    by_op: bool,
    progress: Progress,
) -> Iterable[Benchmark]:
    progress(f"timing on {case.label}")
    try:
        timings = time_setups([setup for _, _, setup in entries], case.feed, seconds, _MIN_ROUNDS)
    except RunError as failure:
        for label, _, setup in entries:  # find out which one it was
            try:
                run_once(setup, case.feed)
            except RunError as error:
                raise InputError(f"{label} does not run on {case.label}: {error}") from error
        raise InputError(str(failure)) from failure
    for (label, library, setup), timing in zip(entries, timings, strict=True):
        progress(f"profiling {label}")
        by_type = profile(setup, case.feed) if by_op else {}
        ops = (OpTime(op_type=name, nodes=n, seconds=s) for name, (n, s) in by_type.items())
        low, median, high = statistics.quantiles(timing.samples, n=4, method="inclusive")
        yield Benchmark(
            model=label,
            library=library,
            inputs=case.label,
            shapes=case.shapes,
            threads=setup.threads,
            rounds=len(timing.samples),
            median=median,
            low=low,
            high=high,
            speedup=timing.speedup_over(timings[0]),
            ops=tuple(sorted(ops, key=lambda op: -op.seconds)),
        )
