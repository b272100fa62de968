"""A check as Markdown, for a pull request or a job summary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from graphpass.reports import text
from graphpass.verify.report import CheckReport, Verdict


def to_markdown(report: CheckReport) -> str:
    lines = [f"## graphpass check: {_outcome(report)}", "", code(report.summary()), ""]
    if report.models and (circumstances := text.circumstances(report)):
        lines += [*(f"- {code(line)}" for line in circumstances), ""]
    for name, part in report.models.items():
        lines += [
            f"### {code(name)}: {_outcome(part)}",
            "",
            code(part.summary()),
            "",
            *_details(part),
        ]
    return "\n".join(lines if report.models else [*lines, *_details(report)])


def _outcome(report: CheckReport) -> str:
    if report.verdict in (Verdict.MATCH, Verdict.MISMATCH):
        return report.verdict
    return f"{report.verdict}, {'accepted' if report.passed else 'failed'}"


def _details(report: CheckReport) -> list[str]:
    lines = []
    if remarks := text.remarks(report):
        lines += [*(f"- {code(remark)}" for remark in remarks), ""]
    titles = text.columns(report)
    for title, runs in text.by_inputs(report).items():
        rows = (text.cells(output, titles) for output in text.worst_by_output(runs))
        lines += [code(title), "", *table(titles, rows)]
    if report.layers:
        lines += [
            "Where the error grows:",
            "",
            *table(text.LAYER_COLUMNS, text.layer_rows(report), 2),
        ]
    for output in text.failed_outputs(report):
        histogram = text.histogram_lines(output)
        lines += [f"Absolute errors of {code(output.name)}:", "", "```", *histogram, "```", ""]
    return lines


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> list[str]:
    """Return its lines, and an empty one. The first `names` columns hold text from a model."""
    lines = [titles, ["---"] * len(titles)]
    for row in rows:
        lines.append([*(code(name).replace("|", "\\|") for name in row[:names]), *row[names:]])
    return [*(f"| {' | '.join(cells)} |" for cells in lines), ""]


def code(content: str) -> str:
    """A code span, in which nothing is a link, a mention or markup."""
    content = text.printable(content)
    fence = "`" * (1 + max(map(len, re.findall("`+", content)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{content}{padding}{fence}"
