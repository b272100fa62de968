"""A report is a list of sections. `markdown.py` renders them, and so does the terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from graphpass.errors import first_few
from graphpass.formats.text.ci_commands import without_ci_commands


class Styled(NamedTuple):
    text: str
    style: str
    """The colour and weight on a terminal, such as "bold red"."""

    def __str__(self) -> str:
        return self.text


Cell: TypeAlias = str | Styled
Row: TypeAlias = Sequence[Cell]


@dataclass(frozen=True)
class Section:
    """A table, or without columns a list of lines. The first of a line's cells is its label."""

    rows: Sequence[Row]
    columns: Sequence[str] = ()
    title: str = ""
    names: int = 1
    """This many columns, from the left, may hold text from a model."""
    shown: int | None = None
    """A terminal shows only this many rows."""

    def without_empty_columns(self) -> Section:
        filled = [index for index, cells in enumerate(zip(*self.rows, strict=True)) if any(cells)]
        return replace(
            self,
            rows=[[row[index] for index in filled] for row in self.rows],
            columns=[self.columns[index] for index in filled],
            names=sum(index < self.names for index in filled),
        )


def printable(text: str) -> str:
    """Return the text with escapes for what would let a name steer a terminal or a CI runner."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return without_ci_commands(text)


def describe_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    sizes = [f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items() if shape]
    return first_few(sizes, 6, " ")
