"""`graphpass optimize`."""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

import graphpass

from . import options, terminal
from .terminal import STANDARD_STREAM


@click.command()
@click.argument("model", type=options.FILE)
@click.option(
    "-o", "--output", type=options.FILE, help="Default: MODEL.opt.onnx. The library is OUTPUT.so."
)
@click.option(
    "--format", type=click.Choice(["onnx", "text"]), help="Default: text for .onnxtxt and stdout."
)
@options.pipeline
@options.building
@click.option(
    "--tune/--no-tune",
    default=None,
    help="Time the alternatives on the inputs, and keep the fastest.",
)
@options.reading
@options.editing
@click.option(
    "--external-data/--no-external-data",
    default=None,
    help="Write the weights to OUTPUT.data. Default: as in MODEL, and always above 2 GiB.",
)
@click.option("--check/--no-check", default=None, help="Compare with the original (default).")
@options.running
@options.judging
@click.option("--reproducer", type=options.FILE, help="The folder for what shows a mismatch.")
@options.json_report
@click.option("-v", "--verbose", is_flag=True, help="Show each pass's time and counts.")
@options.common
def optimize(
    model: str,
    output: str | None,
    json_file: str | None,
    remarks: bool,
    verbose: bool,
    quiet: bool,
    **flags: Any,
) -> None:
    """Optimize a model, check it against the original, and write it with its kernels.

    MODEL is binary ONNX, ONNX text or TorchScript IR; - reads it from stdin.
    """
    from graphpass.reports.json import fields_of, to_json

    from .config import settings
    from .summary import show_optimization

    arguments = settings({**flags, "options": {}})
    to_stdout = (output or model) == STANDARD_STREAM
    if to_stdout and json_file == STANDARD_STREAM:
        raise click.UsageError("the model and the JSON report cannot both go to stdout")
    terminal.check_report_paths([json_file], [model, output, *arguments.get("inputs", ())])
    if to_stdout:
        arguments = {"format": "text", **arguments, "library": False}
    with tempfile.TemporaryDirectory(prefix="graphpass-") as folder:
        output = f"{folder}/stdout" if to_stdout else output
        try:
            with terminal.progress(quiet) as progress:
                source = terminal.read_model(model)
                result = graphpass.optimize(source, output, progress=progress, **arguments)
        except graphpass.MismatchError as error:
            if json_file:
                fields = {"check": error.report, "culprit": error.culprit}
                terminal.write_text(
                    json_file, to_json("optimize", {**fields, "reproducer": error.reproducer})
                )
            raise
        if to_stdout:
            _stream(result.output)
    if json_file:
        terminal.write_text(json_file, to_json("optimize", fields_of(result)))
    screen = terminal.console(stderr=to_stdout or json_file == STANDARD_STREAM)
    show_optimization(screen, model, result, was_kept=not to_stdout, verbose=verbose, why=remarks)


def _stream(path: Path) -> None:
    if len(list(path.parent.iterdir())) > 1:
        raise graphpass.InputError("a model with a data file cannot go to stdout. Name an output")
    with path.open("rb") as file:
        shutil.copyfileobj(file, sys.stdout.buffer)
