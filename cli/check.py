"""`graphpass check`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

import graphpass
from graphpass.driver.settings import rows_of

from . import files, options, terminal
from .exits import Exit
from .files import STANDARD_STREAM
from .terminal import plain

if TYPE_CHECKING:
    from rich.console import Console


@click.command()
@click.argument("reference", type=options.FILE)
@click.argument("candidate", type=options.FILE, required=False)
@click.option(
    "--save-golden", type=options.FILE, help="Store inputs and outputs here, for a later --golden."
)
@options.settings_of("check")
@options.json_report
@click.option("--junit", type=options.FILE, help="Write the results as JUnit XML.")
@options.markdown_report
@options.common
def check(
    reference: str,
    candidate: str | None,
    save_golden: str | None,
    json_file: str | None,
    junit: str | None,
    markdown: str | None,
    quiet: bool,
    **flags: Any,
) -> Exit:
    """Compare two models, or two folders of them, and say where a difference starts.

    With one model: compare it with expected or golden outputs, with itself on another provider,
    or with itself and its kernel library.
    """
    from graphpass.reports.json import fields_of, to_json
    from graphpass.reports.junit import to_junit
    from graphpass.reports.markdown import to_markdown

    from .config import merge_settings

    try:
        arguments, config = merge_settings("check", flags)
    except graphpass.InputError:
        if STANDARD_STREAM not in (json_file, junit, markdown):
            terminal.console().print(plain("unchecked: the config file cannot be used"))
        raise
    golden, reports = (
        flags["golden"],
        {"--json": json_file, "--junit": junit, "--markdown": markdown},
    )
    if save_golden:
        compares = candidate or golden or flags["expected"] or any(reports.values())
        if compares or flags["provider"] == "cuda":
            raise click.UsageError(
                "--save-golden stores one model's outputs on the CPU, and no more"
            )
        kept = {key: value for key, value in arguments.items() if key in rows_of("save_golden")}
        count = graphpass.save_golden(files.read_model(reference), save_golden, **kept)
        terminal.console().print(
            plain(f"saved {count} input sets and their outputs in {save_golden}")
        )
        return Exit.DONE
    if golden and not flags["inputs"]:
        arguments.pop("inputs", None)  # a config file's are for the other commands
    arguments["reserved"] = files.reserve(reports, config, [reference, candidate])

    models = [files.read_model(name) for name in (reference, candidate) if name is not None]
    with terminal.progress(quiet) as progress:
        report = replace(graphpass.check(*models, progress=progress, **arguments), config=config)
    write = files.writer([reference, candidate], arguments)
    if json_file:
        fields = {"passed": report.passed, "summary": report.summary(), **fields_of(report)}
        write(json_file, to_json("check", fields))
    if junit:
        write(junit, to_junit(report))
    if markdown:
        write(markdown, to_markdown(report))
    _show(terminal.console(stderr=STANDARD_STREAM in reports.values()), report)
    if report.verdict == graphpass.Verdict.MISMATCH:
        return Exit.DIFFERENT
    if report.verdict == graphpass.Verdict.INCONCLUSIVE and report.strict:
        terminal.complain("the check has not shown that the models agree. --no-strict accepts that")
    elif not report.passed:
        terminal.complain("the kernel library that ships with the model was not run")
    return Exit.DONE if report.passed else Exit.BAD_INPUT


def _show(screen: Console, report: graphpass.CheckReport) -> None:
    from graphpass.reports import text

    from .summary import VERDICT_STYLES

    if report.models:
        _show_models(screen, report)
        return
    titles = text.columns(report)
    for title, runs in text.by_inputs(report).items():
        rows = []
        for output in text.worst_by_output(runs):
            name, verdict, *figures = text.cells(output, titles)
            style = VERDICT_STYLES[output.verdict]
            rows.append([plain(text.printable(name)), plain(verdict, style), *map(plain, figures)])
        if rows:
            screen.print(plain(text.printable(title), "bold"))
            screen.print(terminal.table(titles, rows, left=2))
            screen.print()
    for output in text.failed_outputs(report):
        heading = f"absolute errors of {text.printable(output.name)}"
        screen.print(plain("\n  ".join([heading, *text.histogram_lines(output)]) + "\n"))
    if report.layers:
        screen.print(plain(f"where the error grows, of {len(report.layers)} inner values", "bold"))
        screen.print(terminal.table(text.LAYER_COLUMNS, text.layer_rows(report), left=2))
        screen.print()
    for line in text.circumstances(report):
        screen.print(plain(text.printable(line), "dim"))
    screen.print(plain(text.printable(report.summary()), VERDICT_STYLES[report.verdict]))
    for note in report.notes:
        terminal.warn(note)


def _show_models(screen: Console, report: graphpass.CheckReport) -> None:
    from graphpass.reports.text import circumstances

    from .summary import VERDICT_STYLES

    rows = (
        [plain(name), plain(part.summary(), VERDICT_STYLES[part.verdict])]
        for name, part in report.models.items()
    )
    screen.print(terminal.table(["model", "check"], rows, left=2))
    screen.print()
    for line in circumstances(report):
        screen.print(plain(line, "dim"))
    screen.print(plain(report.summary(), VERDICT_STYLES[report.verdict]))
    for note in report.notes:
        terminal.warn(note)
