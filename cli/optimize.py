"""`graphpass optimize`."""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

import graphpass

from . import options
from .invocation import STANDARD_STREAM, Invocation


@click.command()
@click.argument("model", type=options.FILE)
@click.option(
    "-o",
    "--output",
    type=options.FILE,
    help="The file to write. Default: MODEL.opt.onnx. Its library gets the suffix .so. "
    "For a folder, the folder to write. Default: MODEL.opt.",
)
@options.settings_of("optimize")
@options.remarks
@options.json_report
@options.markdown_report
@click.option("-v", "--verbose", is_flag=True, help="Show each pass's nodes, time and changes.")
@options.common
def optimize(model: str, output: str | None, **flags: Any) -> None:
    """Optimize a model, check it against the original, and write it with its kernels.

    MODEL is binary ONNX, ONNX text or TorchScript IR; - reads it from stdin. For a folder, every
    .onnx file under it is optimized, and all share one library.
    """
    from graphpass.reports.check import check_as_markdown

    from . import summary

    run = Invocation("optimize", flags, model)
    to_stdout, is_folder = (output or model) == STANDARD_STREAM, Path(model).is_dir()
    if to_stdout and is_folder:
        raise click.UsageError("a folder cannot go to stdout")
    if to_stdout and run.uses_stdout:
        kind = "JSON" if flags["json"] == STANDARD_STREAM else "Markdown"
        raise click.UsageError(f"the model and the {kind} report cannot both go to stdout")
    result: graphpass.OptimizeResult | graphpass.FolderResult
    try:
        if is_folder:
            result = run.call(graphpass.optimize_folder, model, output)
        elif to_stdout:
            result = _optimize_to_stdout(run)
        else:
            result = run.call(graphpass.optimize, *run.read_models(), output)
    except graphpass.MismatchError as error:
        report = error.report
        run.write_json({"check": report, "culprit": error.culprit, "reproducer": error.reproducer})
        run.write("markdown", lambda: check_as_markdown(report))
        raise
    run.write_json(result)
    details = flags["verbose"], flags["remarks"]
    if isinstance(result, graphpass.FolderResult):
        models, sections = result.models, summary.folder_sections(result, *details)
        notes = [f"{n}: {note}" for n, own in models.items() for note in summary.warnings(n, own)]
    else:
        models, notes = {model: result}, summary.warnings(model, result)
        sections = summary.pass_sections(result.passes, *details)
        sections += summary.model_sections(result, was_kept=not to_stdout)
    run.write("markdown", lambda: summary.optimize_as_markdown(models))
    run.show(sections, notes)


def _optimize_to_stdout(run: Invocation) -> graphpass.OptimizeResult:
    run.arguments = {"format": "text", **run.arguments, "library": False}
    run.uses_stdout = True
    with tempfile.TemporaryDirectory() as folder:
        result = run.call(graphpass.optimize, *run.read_models(), Path(folder, "stdout"))
        if result.data is not None:
            raise graphpass.InputError(
                "a model with a data file cannot go to stdout. Name an output"
            )
        with result.output.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
    return result
