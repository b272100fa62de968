"""`graphpass grad`."""

from __future__ import annotations

from typing import Any

import click

import graphpass

from . import files, options, terminal
from .files import STANDARD_STREAM
from .terminal import plain

_NAMES_SHOWN = 4


@click.command()
@click.argument("model", type=options.FILE)
@click.argument("more_wrt", nargs=-1, metavar="")
@click.option(
    "--wrt",
    metavar="NAME...",
    multiple=True,
    required=True,
    help="The inputs or initializers that get gradients. Globs work too.",
)
@click.option("-o", "--output", type=options.FILE, required=True, help="The folder to write to.")
@options.settings_of("grad", without={"wrt"})
@options.remarks
@options.json_report
@options.common
def grad(
    model: str,
    more_wrt: tuple[str, ...],
    wrt: tuple[str, ...],
    output: str,
    json_file: str | None,
    remarks: bool,
    quiet: bool,
    **flags: Any,
) -> None:
    """Write optimized forward and backward graphs, which run on plain onnxruntime."""
    from graphpass.reports.json import fields_of, to_json

    from .config import merge_settings
    from .summary import remark_lines

    arguments, config = merge_settings("grad", flags)
    arguments["passes"] = flags["passes"]  # a config file's pipeline is one for inference
    arguments["reserved"] = files.reserve({"--json": json_file}, config, [model])
    with terminal.progress(quiet) as progress:
        source = files.read_model(model)
        result = graphpass.grad(source, [*wrt, *more_wrt], output, progress=progress, **arguments)
    if json_file:
        files.writer([model], arguments)(json_file, to_json("grad", fields_of(result)))
    screen = terminal.console(stderr=json_file == STANDARD_STREAM)
    if remarks:
        for line in remark_lines(result.passes):
            screen.print(plain(line))
    for title, content in _findings(result):
        screen.print(plain(f"{title:9}", "dim"), plain(content))
    for note in result.notes:
        terminal.warn(note)


def _findings(result: graphpass.GradResult) -> list[tuple[str, str]]:
    lines = []
    for title, half in (("forward", result.forward), ("backward", result.backward)):
        paths = ", ".join(str(path) for path in (half.output, half.library) if path)
        lines += [(title, f"{paths} ({sum(half.ops.values())} nodes)")]
        lines += [("  takes", _some(half.inputs)), ("  gives", _some(half.outputs))]
    error = max((check.error for check in result.checks), default=0)
    sets = len({check.inputs for check in result.checks})
    agreed = f"{len(result.wrt)} gradients match finite differences on {sets} input sets"
    return [*lines, ("check", f"{agreed}; largest error {error:.1e}" if sets else "skipped")]


def _some(names: tuple[str, ...]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
