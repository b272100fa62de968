"""A check as Markdown, for a pull request or a job summary."""

from __future__ import annotations

import re

from graphpass.reports import text
from graphpass.verify.report import CheckReport


def to_markdown(report: CheckReport) -> str:
    lines = [f"## graphpass check: {report.verdict}", "", _code(report.summary()), ""]
    if remarks := text.remarks(report):
        lines += [*(f"- {_code(remark)}" for remark in remarks), ""]
    for title, runs in text.by_inputs(report).items():
        lines += [_code(title), "", _row(text.COLUMNS), _row(["---"] * len(text.COLUMNS))]
        for output in text.worst_by_output(runs):
            name, *figures = text.cells(output)
            lines.append(_row([_code(name).replace("|", "\\|"), *figures]))
        lines.append("")
    for output in text.failed_outputs(report):
        histogram = text.histogram_lines(output)
        lines += [f"Absolute errors of {_code(output.name)}:", "", "```", *histogram, "```", ""]
    return "\n".join(lines)


def _row(cells: tuple[str, ...] | list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _code(content: str) -> str:
    """A code span, in which nothing is a link, a mention or markup."""
    content = text.printable(content)
    fence = "`" * (1 + max(map(len, re.findall("`+", content)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{content}{padding}{fence}"
