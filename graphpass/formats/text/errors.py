"""These errors point at a place in a text."""

from __future__ import annotations

from graphpass.errors import InputError

_CONTEXT = 60


def error_at(text: str, label: str, offset: int, message: str) -> InputError:
    """Return an error of `file:line:column: message`, and the source line with a caret under it."""
    offset = min(offset, len(text.rstrip()))
    start = text.rfind("\n", 0, offset) + 1
    end = len(text) if (newline := text.find("\n", offset)) < 0 else newline
    line, column = text.count("\n", 0, start) + 1, offset - start + 1
    before = text[max(start, offset - _CONTEXT) : offset].replace("\t", " ").lstrip()
    after = text[offset : min(end, offset + _CONTEXT)].replace("\t", " ")
    return InputError(
        f"{label}:{line}:{column}: {message}\n  {before}{after}\n  {' ' * len(before)}^"
    )
