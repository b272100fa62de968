"""`graphpass check`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import click

import graphpass
from graphpass.driver.settings import rows_of
from graphpass.reports.layout import Section, Styled

from . import options, terminal
from .exits import Exit
from .invocation import STANDARD_STREAM, Invocation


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
    run.show([*check_sections(report), Section([[line] for line in closing])], report.notes)
    if report.verdict == graphpass.Verdict.MISMATCH:
        return Exit.DIFFERENT
    if report.verdict == graphpass.Verdict.INCONCLUSIVE and report.strict:
        terminal.complain("the check has not shown that the models agree. --no-strict accepts that")
    elif not report.passed:
        terminal.complain("the kernel library that ships with the model was not run")
    return Exit.DONE if report.passed else Exit.BAD_INPUT
