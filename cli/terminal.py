"""Data goes to stdout; progress and messages go to stderr."""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO, cast

from graphpass.formats.text.ci_commands import without_ci_commands
from graphpass.progress import Step

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table
    from rich.text import Text

_UNBOUNDED_WIDTH = 10_000
_BAR_WIDTH = 30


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

    from graphpass.reports.text import printable

    return Text("\n".join(map(printable, content.split("\n"))), style)


def table(columns: Sequence[str], rows: Iterable[Sequence[str | Text]], left: int = 1) -> Table:
    """The first `left` columns are names, and the others figures."""
    from rich.table import Table

    result = Table(box=None, header_style="dim", pad_edge=False, show_header=any(columns))
    for index, title in enumerate(columns):
        result.add_column(
            plain(title), justify="left" if index < left else "right", overflow="fold"
        )
    for row in rows:
        result.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    return result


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


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale * 0.9995:
            return f"{seconds / scale:.3g} {unit}" if seconds < 999 else f"{seconds:.0f} s"
    return f"{seconds * 1e6:.3g} us"


def file_size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"
