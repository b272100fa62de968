"""`graphpass bench`."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import graphpass

from . import files, options, terminal
from .files import STANDARD_STREAM
from .terminal import duration, plain

if TYPE_CHECKING:
    from rich.console import Console

_OP_ROWS = 12


@click.command()
@click.argument("models", type=options.FILE, nargs=-1, required=True)
@options.settings_of("bench")
@options.json_report
@options.common
def bench(models: tuple[str, ...], json_file: str | None, quiet: bool, **flags: Any) -> None:
    """Time models, or folders of them, under ORT_ENABLE_ALL, with and without their libraries."""
    from graphpass.reports.json import to_json
    from graphpass.runtime.timing import BUSY

    from .config import merge_settings

    arguments, config = merge_settings("bench", flags)
    arguments["reserved"] = files.reserve({"--json": json_file}, config, models)
    with terminal.progress(quiet) as progress:
        sources = [files.read_model(name) for name in models]
        results = graphpass.bench(sources, progress=progress, **arguments)
    if json_file:
        files.writer(models, arguments)(json_file, to_json("bench", {"results": results}))
    screen = terminal.console(stderr=json_file == STANDARD_STREAM)
    for _, group in itertools.groupby(results, key=lambda result: result.inputs):
        _show(screen, list(group))
    if any(result.speedup is None for result in results):
        terminal.warn(BUSY)
    if results[0].provider == "cuda" and arguments.get("by_op", True):
        terminal.warn("there is no time by op on CUDA, where onnxruntime times only the launches")


def _show(screen: Console, results: Sequence[graphpass.Benchmark]) -> None:
    from graphpass.reports.text import describe_processor, describe_shapes

    first = results[0]
    where = describe_processor(first.provider, first.threads)
    if first.provider == "cuda":
        where += ", with copies from and to the host" if first.host_copies else ", data on the GPU"
    title = f"{first.inputs}: {describe_shapes(first.shapes)} ({where}, {first.rounds} rounds)"
    screen.print(plain(title, "bold"))
    rows = (
        [
            f"{number}. {result.model}{' + library' if result.library else ''}",
            duration(result.median),
            f"{duration(result.low)} to {duration(result.high)}",
            "" if result.speedup is None else f"{result.speedup:.2f}x",
        ]
        for number, result in enumerate(results, 1)
    )
    screen.print(terminal.table(["model", "median", "middle half", "speed-up"], rows))
    screen.print()
    if first.ops:
        columns = [f"{number}." for number in range(1, len(results) + 1)]
        screen.print(terminal.table(["time (nodes) by op", *columns], _op_rows(results)))
        screen.print()


def _op_rows(results: Sequence[graphpass.Benchmark]) -> list[list[str]]:
    by_model = [{op.op_type: op for op in result.ops} for result in results]
    totals: Counter[str] = Counter()
    for ops in by_model:
        totals.update({name: round(op.seconds * 1e9) for name, op in ops.items()})
    rows = []
    for name, _ in totals.most_common(_OP_ROWS):
        times = (ops.get(name) for ops in by_model)
        rows.append([name, *(f"{duration(op.seconds)} ({op.nodes})" if op else "" for op in times)])
    return rows
