"""Sections as Markdown, for a pull request or a job summary."""

from __future__ import annotations

import re
from collections.abc import Iterable

from graphpass.reports.layout import Section, printable


def to_markdown(heading: str, sections: Iterable[Section], level: int = 2) -> str:
    """The heading is Markdown already. The sections are escaped."""
    lines = [f"{'#' * level} {heading}", ""]
    for section in (each for each in sections if each.rows):
        if section.title:
            lines += [code(section.title), ""]
        lines += [*(_table(section) if section.columns else _list(section)), ""]
    return "\n".join(lines) + "\n"


def _list(section: Section) -> list[str]:
    lines = []
    for row in section.rows:
        label, *cells = map(str, row)
        if not cells:
            lines.append(f"- {code(label)}")
        else:  # A line with an empty label goes on with the one before.
            lines.append(f"{f'- {label}:' if label else '  -'} {code(' '.join(cells))}")
    return lines


def _table(section: Section) -> list[str]:
    lines = [section.columns, ["---"] * len(section.columns)]
    for row in section.rows:
        names = (code(str(name)).replace("|", "\\|") for name in row[: section.names])
        lines.append([*names, *map(str, row[section.names :])])
    return [f"| {' | '.join(cells)} |" for cells in lines]


def code(content: str) -> str:
    """Return a code span, in which nothing is a link, a mention or markup."""
    content = printable(content)
    fence = "`" * (1 + max(map(len, re.findall("`+", content)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{content}{padding}{fence}"
