"""`graphpass check`."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import graphpass
from graphpass.driver.settings import rows_of
from graphpass.reports.layout import Section, Styled

from . import options, terminal
from .exits import Exit
from .invocation import STANDARD_STREAM, Invocation

_ARGUMENTS = "graphpass.arguments"
_NOT_REPEATED = ("--inputs", "--json", "--junit", "--markdown")


class _RepeatableCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = list(args)
        return super().parse_args(ctx, args)


@click.command(cls=_RepeatableCommand)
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
def check(reference: str, candidate: str | None, save_golden: str | None, **flags: Any) -> Exit:
    """Compare two models, or two folders of them, and say where a difference starts.

    With one model: compare it with expected or golden outputs, with itself on another provider,
    or with itself and its kernel library.
    """
    from graphpass.reports.check import check_as_markdown, check_sections, circumstances, summary_of
    from graphpass.reports.junit import to_junit

    try:
        run = Invocation("check", flags, reference, candidate)
    except graphpass.InputError:
        if STANDARD_STREAM not in (flags["json"], flags["junit"], flags["markdown"]):
            terminal.console().print("unchecked: the config file cannot be used")
        raise
    if save_golden:
        compares = candidate or flags["golden"] or flags["expected"] or run.reports
        if compares or flags["provider"] == "cuda":
            raise click.UsageError(
                "--save-golden stores one model's outputs on the CPU, and no more"
            )
        kept = {key: value for key, value in run.arguments.items() if key in rows_of("save_golden")}
        count = graphpass.save_golden(run.read_models()[0], save_golden, **kept)
        run.show([Section([[f"saved {count} input sets and their outputs in {save_golden}"]])])
        return Exit.DONE
    if flags["golden"] and not flags["inputs"]:
        run.arguments.pop("inputs", None)  # a config file's are for the other commands
    report = replace(run.call(graphpass.check, *run.read_models()), config=run.config)
    run.write_json({"passed": report.passed, "summary": report.summary()}, report)
    run.write("junit", lambda: to_junit(report))
    run.write("markdown", lambda: check_as_markdown(report))
    closing = [*(Styled(line, "dim") for line in circumstances(report)), summary_of(report)]
    for name, part in (("", report), *report.models.items()):
        if part.saved_inputs is not None:
            command = _repeating(part.saved_inputs, name, filter(None, (reference, candidate)))
            piped = ", with the same model on stdin" * (STANDARD_STREAM in (reference, candidate))
            title = f"To repeat it on those inputs{piped}:"
            closing += [Styled(title, "dim"), Styled(command, "cyan")]
    run.show([*check_sections(report), Section([[line] for line in closing])], report.notes)
    if report.verdict == graphpass.Verdict.MISMATCH:
        return Exit.DIFFERENT
    if report.verdict == graphpass.Verdict.INCONCLUSIVE and report.strict:
        terminal.complain("the check has not shown that the models agree. --no-strict accepts that")
    elif not report.passed:
        terminal.complain("the kernel library that ships with the model was not run")
    return Exit.DONE if report.passed else Exit.BAD_INPUT


def _repeating(inputs: Path, model: str, folders: Iterable[str]) -> str:
    """Return this command with other inputs, without its reports, and for one model of a folder."""
    paths = {folder: str(Path(folder, model)) for folder in folders if model}
    words, given = ["graphpass", "check"], iter(click.get_current_context().meta[_ARGUMENTS])
    for word in given:
        if word in _NOT_REPEATED:
            next(given, None)
        elif word.partition("=")[0] not in _NOT_REPEATED:
            words.append(paths.get(word, word))
    end = words.index("--") if "--" in words else len(words)
    return "  " + shlex.join([*words[:end], "--inputs", str(inputs), *words[end:]])
