"""`graphpass dump`."""

from __future__ import annotations

import difflib
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

import graphpass
from graphpass.reports.layout import Row, Section, Styled, printable

from . import options, terminal
from .invocation import STANDARD_STREAM, Invocation

_DEFAULT = "default"

_COLOURS = re.compile(
    r'(?P<string>"(?:[^"\\]|\\.)*")|(?P<comment>#.*)|(?<== )(?P<op>[A-Za-z][\w.]+)(?= [<(])'
)


@click.command()
@click.argument("model", type=options.FILE, required=False)
@click.option(
    "--passes",
    metavar="[LIST]",
    is_flag=False,
    flag_value=_DEFAULT,
    help="Print the IR after each pass that changes it. Without a model, list the passes.",
)
@click.option("--diff", is_flag=True, help="Print only what each pass changed.")
@click.option("--summary", is_flag=True, help="Print each pass's nodes, time and changes.")
@click.option("--folder", type=options.FILE, help="Write each stage to a numbered file here.")
@click.option("--c", type=options.FILE, help="Write the generated C. - is stdout.")
@click.option("--dot", type=options.FILE, help="Draw the last stage in DOT format.")
@click.option("--svg", type=options.FILE, help="Draw the last stage as SVG, with Graphviz.")
@options.remarks
@options.settings_of("dump", without={"passes"})
@options.common
def dump(model: str | None, diff: bool, summary: bool, folder: str | None, **flags: Any) -> None:
    """Print a model's IR, before and after each pass; or list the passes."""
    from .summary import pass_sections, remark_lines

    passes, remarks = flags["passes"], flags["remarks"]
    if model is None and passes is not None and _names_a_file(passes):
        model, passes = passes, _DEFAULT
    flags["passes"] = None if passes == _DEFAULT else passes
    run = Invocation("dump", flags, model)
    arguments = run.arguments
    if model is None:
        if diff or summary or folder or run.reports or remarks:
            raise click.UsageError("this needs a MODEL")
        run.show(_pass_list(arguments, only_pipeline=passes not in (None, _DEFAULT)))
        return
    if passes is None and not (diff or summary or folder or flags["c"] or remarks):
        arguments["passes"] = ""
    if flags["svg"] and not shutil.which("dot"):
        raise graphpass.InputError("--svg needs Graphviz's `dot`. Install it, or use --dot")
    arguments["reserved"] = run.reserve()
    if folder and Path(folder).resolve() in map(Path.resolve, arguments["reserved"]):
        raise click.UsageError(f"{folder} cannot be both a file and the folder for the stages")
    shows_more = summary or folder or run.reports or (remarks and passes is None)
    prints_ir = diff or not shows_more
    is_series = arguments.get("passes") != ""
    stages = graphpass.dump(run.read_models()[0], **arguments)
    previous, records = "", []
    for number, stage in enumerate(stages):
        for note in stage.notes:
            terminal.warn(note)
        text = stage.text(patches=not is_series) if prints_ir or folder else ""
        if text != previous or (stage.record and stage.record.counts):
            if folder:
                terminal.say(f"wrote {stage.save_in(folder, number)}")
            if prints_ir and (stage.record or not diff):
                _print_stage(stage, text, previous if diff else None, is_series)
        if remarks and stage.record:
            _print([f"# {line}" for line in remark_lines([stage.record])])
        if stage.record:
            records.append(stage.record)
        previous = text
    run.show(pass_sections(records, summary, False))
    run.write("c", lambda: stage.c_source() or "/* This model has no kernels. */\n")
    run.write("dot", stage.dot)
    run.write("svg", lambda: _render(stage.dot()))


def _pass_list(arguments: Mapping[str, Any], only_pipeline: bool) -> Iterator[Section]:
    from graphpass.driver import resolve
    from graphpass.driver.settings import settings_from
    from graphpass.pipeline.options import options_of
    from graphpass.pipeline.spec import Catalog

    settings = settings_from(arguments)
    catalog, target = Catalog(settings.plugins), resolve.target_of(settings)
    names = [entry.name for entry in resolve.pipeline_of(settings, target, catalog)]
    lists = {f"Pipeline for the target {target.name}, in order:": names}
    if not only_pipeline:
        lists["Other passes:"] = [name for name in catalog.kinds if name not in names]
    for title, members in lists.items():
        rows: list[Row] = []
        for name in members:
            rows.append([Styled(f"  {name:15}", "cyan"), catalog.description(name)])
            for option in options_of(catalog.kinds[name]).values():
                default = f"<{option.type.__name__}>" if option.default is None else option.default
                rows.append(["", f"  {option.name}={default}  {option.help}".rstrip()])
        yield Section(rows, title=title)


def _names_a_file(text: str) -> bool:
    """Say whether `--passes X` with no model means the model X."""
    looks_like_path = "{" not in text and bool(re.search(r"[/\\]|\.(onnx\w*|txt|ir)$", text))
    return text == STANDARD_STREAM or looks_like_path or (len(text) < 255 and Path(text).is_file())


def _print_stage(stage: graphpass.Stage, text: str, previous: str | None, titled: bool) -> None:
    from .summary import describe_counts

    record = stage.record
    if titled:
        changes = f" ({describe_counts(record)})" if record and record.counts else ""
        _print([f"# ---- after {record.name}{changes} ----" if record else "# ---- input ----"])
    if previous is None:
        _print(text.splitlines())
    else:
        lines = difflib.unified_diff(previous.splitlines(), text.splitlines(), n=1, lineterm="")
        _print(list(lines)[2:], is_diff=True)


def _print(lines: list[str], is_diff: bool = False) -> None:
    screen = terminal.console()
    lines = list(map(printable, lines))
    if screen.is_terminal and not screen.no_color:
        lines = [_diff_colour(line) if is_diff else _COLOURS.sub(_colour, line) for line in lines]
    sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())


def _colour(match: re.Match[str]) -> str:
    if match["comment"] and "----" in match[0]:
        return click.style(match[0], bold=True)
    if match["comment"]:
        return click.style(match[0], "green")
    return click.style(match[0], "cyan", bold=True) if match["op"] else match[0]


def _diff_colour(line: str) -> str:
    colour = {"+": "green", "-": "red", "@": "cyan"}.get(line[:1])
    return click.style(line, colour) if colour else line


def _render(dot: str) -> str:
    done = subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise graphpass.InputError(f"Graphviz failed: {done.stderr.strip()[:300]}")
    return done.stdout
