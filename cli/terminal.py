"""Data goes to stdout; progress and messages go to stderr."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO, cast

from graphpass.formats.text.ci_commands import without_ci_commands
from graphpass.progress import Step
from graphpass.reports.layout import Cell, Row, Section, Styled, printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table
    from rich.text import Text

_UNBOUNDED_WIDTH = 10_000
_BAR_WIDTH = 30
_LABEL_WIDTH = 8
_FIGURE = re.compile(r"[-+<\d]|inf|nan|$")


class _Log:
    """A stream for finished lines. A table that wraps may start one in the middle of a name."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(without_ci_commands(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class WarningHandler(logging.Handler):
    """What other libraries log may quote a model, so it is escaped like any other warning."""

    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


def console(stderr: bool = False) -> Console:
    """Use colour on a terminal only, and never read markup, as text may come from a model."""
    from rich.console import Console

    class PipeAware(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError

    file = cast("TextIO", _Log(sys.stderr if stderr else sys.stdout))
    result = PipeAware(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not result.is_terminal:
        result.width = _UNBOUNDED_WIDTH
    return result


def plain(content: str, style: str = "") -> Text:
    from rich.text import Text

    return Text("\n".join(map(printable, content.split("\n"))), style)


def show(screen: Console, sections: Iterable[Section]) -> None:
    for number, section in enumerate(each for each in sections if each.rows):
        rows = section.rows[: section.shown]
        if number:
            screen.print()
        if section.title:
            screen.print(_cell(section.title, "bold"))
        if section.columns:
            screen.print(_table(section, rows))
        else:
            _print_lines(screen, rows)
        if hidden := len(section.rows) - len(rows):
            screen.print(plain(f"and {hidden} more, which --json lists", "dim"))


def _print_lines(screen: Console, rows: Sequence[Row]) -> None:
    width = max([_LABEL_WIDTH, *(len(str(label)) for label, *cells in rows if cells)])
    for label, *cells in rows:
        first = _cell(label, "dim" if cells else "")
        if cells:
            first.pad_right(width - len(first))
        screen.print(first, *map(_cell, cells))


def _table(section: Section, rows: Sequence[Row]) -> Table:
    from rich.table import Table

    table = Table(box=None, header_style="dim", pad_edge=False)
    for index, title in enumerate(section.columns):
        are_figures = index >= section.names and all(_FIGURE.match(str(r[index])) for r in rows)
        table.add_column(title, justify="right" if are_figures else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    return table


def _cell(cell: Cell, style: str = "") -> Text:
    return plain(printable(str(cell)), cell.style if isinstance(cell, Styled) else style)


def say(message: str) -> None:
    console(stderr=True).print(plain(message.rstrip("\n")))


def complain(message: str) -> None:
    console(stderr=True).print(plain("error:", "bold red"), plain(message))


def warn(message: str) -> None:
    console(stderr=True).print(plain("warning:", "bold yellow"), plain(message))


@contextlib.contextmanager
def progress(quiet: bool) -> Iterator[Callable[[str], None]]:
    """Show a spinner on a terminal. In a log, print each activity that starts after a pause."""
    messages = console(stderr=True)
    if messages.is_terminal and not quiet:
        spinner = "line" if messages.options.ascii_only else "dots"
        with messages.status("starting", spinner=spinner) as status:
            yield lambda activity: status.update(_as_status(activity))
        return
    last = time.monotonic()

    def log(activity: str) -> None:
        nonlocal last
        if not quiet and time.monotonic() - last > 2:
            messages.print(plain(f"{activity} ..."))
            last = time.monotonic()

    yield log


def _as_status(activity: str) -> RenderableType:
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    if not isinstance(activity, Step):
        return plain(activity)
    line = Table.grid(padding=(0, 1))
    line.add_row(plain(activity), ProgressBar(activity.total, activity.done, width=_BAR_WIDTH))
    return line
