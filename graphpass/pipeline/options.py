"""The options of a pass: the fields of its dataclass."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphpass.errors import InputError, suggestion

OptionValue: TypeAlias = int | float | bool | str

_EXPECTED = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}


@dataclass(frozen=True)
class Option:
    name: str
    type: str
    default: object
    help: str


def options_of(kind: type) -> dict[str, Option]:
    found = {}
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        annotation = getattr(field.type, "__name__", str(field.type))
        type_name = re.search(r"\b(int|float|bool|str)\b", annotation)
        if type_name and not field.name.startswith("_"):
            default = None if field.default is dataclasses.MISSING else field.default
            help_text = field.metadata.get("help", "")
            found[field.name] = Option(field.name, type_name[0], default, help_text)
    return found


def configure(name: str, kind: type, values: Mapping[str, OptionValue]) -> Any:
    """An instance of the pass. A value may be given as text."""
    known, arguments = options_of(kind), {}
    for key, value in values.items():
        if not known:
            raise InputError(f"the pass {name} takes no options")
        if (option := known.get(key.replace("-", "_"))) is None:
            raise InputError(f"the pass {name} has no option {key!r}. {suggestion(key, known)}")
        try:
            arguments[option.name] = _convert(value, option, is_builtin=_is_builtin(kind))
        except ValueError as error:
            expected = _EXPECTED[option.type]
            raise InputError(f"{name}'s option {key} takes {expected}, not {value!r}") from error
    try:
        return kind(**arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"the pass {name} cannot be set up: {error}") from error


def _is_builtin(kind: type) -> bool:
    return kind.__module__.startswith("graphpass.")


def _convert(value: OptionValue, option: Option, is_builtin: bool) -> OptionValue:
    text = str(value)
    if option.type == "bool":
        return bool(["false", "true"].index(text.lower()))
    if option.type == "int" and is_builtin and int(text) < 0:  # they are all counts or sizes
        raise ValueError(text)
    return int(text) if option.type == "int" else float(text) if option.type == "float" else text
