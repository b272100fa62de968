"""TorchScript's `str` and `format`. Most of their results only go into error messages."""

from __future__ import annotations

from typing import Any, NoReturn

from graphpass.frontends.torchscript.syntax import ConversionError


class _UnknownString:
    """This string can be joined and passed on, but nothing may depend on what it says."""

    def __add__(self, other: object) -> _UnknownString:
        return self

    __radd__ = __add__

    def __eq__(self, other: object) -> NoReturn:
        raise ConversionError("it reads a string that is not known before the model runs")


_UNKNOWN = _UnknownString()


def to_string(value: Any) -> str | _UnknownString:
    """Prints the values that torch is known to print as Python does. Floats are not among them."""
    is_int_list = isinstance(value, list) and all(isinstance(item, int) for item in value)
    return str(value) if value is None or isinstance(value, str | int) or is_int_list else _UNKNOWN


def format_string(template: Any, *values: Any) -> str | _UnknownString:
    """TorchScript knows only the placeholder `{}`."""
    if not isinstance(template, str) or template.count("{}") > len(values):
        return _UNKNOWN
    first, *pieces = template.split("{}")
    result: str | _UnknownString = first
    for value, piece in zip(values, pieces, strict=False):
        result = result + to_string(value) + piece
    return result
