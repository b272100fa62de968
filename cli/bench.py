"""`graphpass bench`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import click

import graphpass

from . import options, terminal
from .exits import Exit
from .invocation import Invocation


@click.command()
@click.argument("models", type=options.FILE, nargs=-1, required=True)
@click.option(
    "--min-speedup",
    type=click.FloatRange(0, min_open=True),
    metavar="X",
    help="Exit with 1 if the last model, with its library, gains less over the first.",
)
@options.settings_of("bench")
@options.json_report
@options.common
def bench(models: tuple[str, ...], min_speedup: float | None, **flags: Any) -> Exit:
    """Time models, or folders of them, under ORT_ENABLE_ALL, with and without their libraries."""
    from graphpass.runtime.timing import BUSY

    from .summary import bench_sections

    run = Invocation("bench", flags, *models)
    results = run.call(graphpass.bench, run.read_models())
    run.write_json({"results": results})
    notes = [BUSY] if any(result.speedup is None for result in results) else []
    for part, default in (("op", True), ("layer", False)):
        if results[0].provider == "cuda" and run.arguments.get(f"by_{part}", default):
            cause = "where onnxruntime times only the launches"
            notes.append(f"there is no time by {part} on CUDA, {cause}")
    run.show(bench_sections(results), notes)
    return Exit.DONE if min_speedup is None else _gate(results, min_speedup)


def _gate(results: Sequence[graphpass.Benchmark], least: float) -> Exit:
    """Each set of inputs has to reach it. A timing that other jobs disturbed shows nothing."""
    status = Exit.DONE
    for inputs, group in itertools.groupby(results, key=lambda result: result.inputs):
        *others, last = group
        if last.not_run is not None:
            raise graphpass.InputError(f"--min-speedup cannot be shown: {last.not_run}")
        if not others or last.speedup is None:
            cause = "other jobs disturbed the timing" if others else "there is only one model"
            raise graphpass.InputError(f"--min-speedup cannot be shown on {inputs}, as {cause}")
        if not last.speedup >= least:  # No speed-up reaches a NaN.
            terminal.complain(f"the speed-up on {inputs} is {last.speedup:.2f}x, under {least:g}x")
            status = Exit.DIFFERENT
    return status
