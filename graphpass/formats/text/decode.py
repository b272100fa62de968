"""Text files as editors, shells and word processors save them."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SAMPLE_BYTES = 4096
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_STRING_OR_ODD_SPACE = re.compile(rf"{_STRING}|[\u00a0\u2007\u202f\u200b\ufeff]")
_STRING_OR_COLOUR = re.compile(rf"({_STRING})|\x1b\[[0-9;]*m")


def decode_text(data: bytes) -> str | None:
    """The text with plain line ends and spaces, or None if the data is binary."""
    try:
        text = _decode(data)
    except UnicodeError:
        return None
    if text is None:
        return None
    text = re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff")) if "\r" in text else text.lstrip("\ufeff")
    if "\x1b" in text:  # recorded from a terminal
        text = _STRING_OR_COLOUR.sub(r"\1", text)
    if not text.isascii():  # a paste from a web page indents with no-break spaces
        text = _STRING_OR_ODD_SPACE.sub(lambda m: m[0] if m[0][0] == '"' else " ", text)
    return text.rstrip("\x1a")


def may_be_text(path: Path) -> bool:
    """Reads only the start of the file, as a binary model may be large."""
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    return _wide_encoding(sample) is not None or not _CONTROL.search(sample)


def _wide_encoding(sample: bytes) -> str | None:
    for mark, encoding in _BOMS:
        if sample.startswith(mark):
            return encoding
    even, odd = (lane.count(0) / max(len(lane), 1) for lane in (sample[::2], sample[1::2]))
    if len(sample) > 8 and abs(even - odd) > 0.9:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _decode(data: bytes) -> str | None:
    sample = data[:_SAMPLE_BYTES]
    if (encoding := _wide_encoding(sample)) is not None:
        return data.decode(encoding)
    if _CONTROL.search(sample):
        return None
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252")
