"""The errors that graphpass raises. The library never prints or exits."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class GraphpassError(Exception):
    """Base of every error that graphpass raises on purpose."""


class InputError(GraphpassError):
    """A model, an input file, a path or an option cannot be used."""


class MismatchError(GraphpassError):
    """The optimized model does not compute what the original does."""


class InternalError(GraphpassError):
    """A fault of graphpass itself."""


def suggestion(unknown: str, known: Iterable[str]) -> str:
    """Say what to write in place of an unknown name."""
    names = list(known)
    if nearest := difflib.get_close_matches(unknown, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
