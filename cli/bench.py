"""`graphpass bench`."""

from __future__ import annotations

from typing import Any

import click

import graphpass

from . import options
from .invocation import Invocation


@click.command()
@click.argument("models", type=options.FILE, nargs=-1, required=True)
@options.settings_of("bench")
@options.json_report
@options.common
def bench(models: tuple[str, ...], **flags: Any) -> None:
    """Time models, or folders of them, under ORT_ENABLE_ALL, with and without their libraries."""
    from graphpass.runtime.timing import BUSY

    from .summary import bench_sections

    run = Invocation("bench", flags, *models)
    results = run.call(graphpass.bench, run.read_models())
    run.write_json({"results": results})
    notes = [BUSY] if any(result.speedup is None for result in results) else []
    if results[0].provider == "cuda" and run.arguments.get("by_op", True):
        notes.append("there is no time by op on CUDA, where onnxruntime times only the launches")
    run.show(bench_sections(results), notes)
