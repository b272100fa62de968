"""Text files as editors, shells and word processors save them."""

from __future__ import annotations

import math
import re
from pathlib import Path

_ENCODINGS = "utf_8 utf_16 utf_16_le utf_16_be utf_32 utf_32_le utf_32_be cp1252".split()
_BINARY_MODEL = re.compile(rb"\x08[\x01-\x1f]")
"""Protobuf writes a model's first field, its IR version, first."""
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_STRING_OR_ODD_SPACE = re.compile(rf"{_STRING}|[\u00a0\u2007\u202f\u200b\ufeff]")
_STRING_OR_COLOUR = rf"({_STRING})|\x1b\[[0-9;]*m"


def decode_text(data: bytes) -> str | None:
    """Returns the text with plain line ends and spaces, or None if the data is binary."""
    from charset_normalizer import from_bytes  # `--help` does not wait for this import.

    if _BINARY_MODEL.match(data):
        return None
    readings = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    text = max(map(str, readings), key=_likeness_to_code, default=None)
    return None if text is None else _plain(text)


def may_be_text(path: Path) -> bool:
    """Reads only the start of the file, as a binary model may be large."""
    with path.open("rb") as file:
        return not _BINARY_MODEL.match(file.read(2))


def _likeness_to_code(text: str) -> tuple[int, int]:
    """The library ranks readings as prose, but these formats are ASCII except for their names."""
    return len(text.encode("ascii", "ignore")) - 3 * text.count("\0"), -len(text)


def _plain(text: str) -> str:
    text = text.lstrip("\ufeff").rstrip("\x1a")
    if "\r" in text:
        text = re.sub(r"\r+\n?", "\n", text)
    if "\x1b" in text:  # It was recorded from a terminal.
        text = re.sub(_STRING_OR_COLOUR, r"\1", text)
    if not text.isascii():  # A paste from a web page indents with no-break spaces.
        text = _STRING_OR_ODD_SPACE.sub(lambda m: m[0] if m[0][0] == '"' else " ", text)
    return text
