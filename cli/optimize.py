"""`graphpass optimize`."""

from __future__ import annotations

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import graphpass

from . import files, options, terminal
from .files import STANDARD_STREAM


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
def optimize(
    model: str,
    output: str | None,
    json_file: str | None,
    markdown: str | None,
    remarks: bool,
    verbose: bool,
    quiet: bool,
    **flags: Any,
) -> None:
    """Optimize a model, check it against the original, and write it with its kernels.

    MODEL is binary ONNX, ONNX text or TorchScript IR; - reads it from stdin. For a folder, every
    .onnx file under it is optimized, and all share one library.
    """
    from graphpass.reports.json import fields_of, to_json

    from . import findings, summary
    from .config import merge_settings

    arguments, config = merge_settings("optimize", flags)
    to_stdout, is_folder = (output or model) == STANDARD_STREAM, Path(model).is_dir()
    reports = {"--json": json_file, "--markdown": markdown}
    if to_stdout and is_folder:
        raise click.UsageError("a folder cannot go to stdout")
    if to_stdout and STANDARD_STREAM in reports.values():
        kind = "JSON" if json_file == STANDARD_STREAM else "Markdown"
        raise click.UsageError(f"the model and the {kind} report cannot both go to stdout")
    arguments["reserved"] = files.reserve(reports, config, [model])
    write = files.writer([model], arguments)
    result: graphpass.OptimizeResult | graphpass.FolderResult
    with contextlib.ExitStack() as stack:
        if to_stdout:
            arguments = {"format": "text", **arguments, "library": False}
            output = f"{stack.enter_context(tempfile.TemporaryDirectory())}/stdout"
        with _reporting_mismatch(write, json_file, markdown), terminal.progress(quiet) as progress:
            if is_folder:
                result = graphpass.optimize_folder(model, output, progress=progress, **arguments)
            else:
                source = files.read_model(model)
                result = graphpass.optimize(source, output, progress=progress, **arguments)
        if to_stdout:
            _stream(result.output)
    if json_file:
        write(json_file, to_json("optimize", fields_of(result)))
    if markdown:
        models = result.models if isinstance(result, graphpass.FolderResult) else {model: result}
        write(markdown, "\n".join(map(findings.to_markdown, models, models.values())))
    screen = terminal.console(stderr=to_stdout or STANDARD_STREAM in reports.values())
    if isinstance(result, graphpass.FolderResult):
        summary.show_folder(screen, result, verbose=verbose, why=remarks)
    else:
        summary.show_optimization(screen, model, result, not to_stdout, verbose, why=remarks)


@contextlib.contextmanager
def _reporting_mismatch(
    write: files.Writer, json_file: str | None, markdown: str | None
) -> Iterator[None]:
    from graphpass.reports.json import to_json
    from graphpass.reports.markdown import to_markdown

    try:
        yield
    except graphpass.MismatchError as error:
        if json_file:
            fields = {
                "check": error.report,
                "culprit": error.culprit,
                "reproducer": error.reproducer,
            }
            write(json_file, to_json("optimize", fields))
        if markdown:
            write(markdown, to_markdown(error.report))
        raise


def _stream(path: Path) -> None:
    if len(list(path.parent.iterdir())) > 1:
        raise graphpass.InputError("a model with a data file cannot go to stdout. Name an output")
    with path.open("rb") as file:
        shutil.copyfileobj(file, sys.stdout.buffer)
