"""The errors that graphpass raises. The library never prints or exits."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence


class GraphpassError(Exception):
    """Base of every error that graphpass raises on purpose."""


class InputError(GraphpassError):
    """A model, an input file, a path or an option cannot be used."""


class RunError(GraphpassError):
    """onnxruntime refused a model or its inputs, or crashed on them."""


class LoadError(RunError):
    """onnxruntime refused a model, whatever its inputs."""


class DeviceFaultError(RunError):
    """A GPU failed in a way that may spoil whatever else the process does on it."""


class TooMuchWorkError(RunError):
    """A run would take more time or memory than is allowed for it."""


class InternalError(GraphpassError):
    """A fault of graphpass itself."""


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """A file that cannot be read is bad input."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error


def suggestion(unknown: str, known: Iterable[str], or_list: bool = True) -> str:
    """Say what to write in place of an unknown name: the nearest, or else all there are."""
    names = list(known)
    by_case = [name for name in names if name.lower() == unknown.lower()]
    if nearest := by_case or difflib.get_close_matches(unknown, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not or_list:
        return ""
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


def first_few(texts: Sequence[str], most: int = 3, separator: str = ", ") -> str:
    """Join the first few, and count the rest."""
    more = f" and {len(texts) - most} more" if texts[most:] else ""
    return separator.join(texts[:most]) + more


def listed(names: Sequence[str]) -> str:
    return first_few([repr(name) for name in names])
