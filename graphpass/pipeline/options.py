"""The options of a pass, which are the fields of its dataclass."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphpass.errors import InputError, suggestion

OptionValue: TypeAlias = int | float | bool | str

_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


@dataclass(frozen=True)
class Option:
    name: str
    type: type
    default: object
    help: str


@functools.cache
def options_of(kind: type) -> Mapping[str, Option]:
    if not dataclasses.is_dataclass(kind):
        return {}
    found = {}
    for field in dataclasses.fields(kind):
        default = None if field.default is dataclasses.MISSING else field.default
        plain_type = _plain_type(_type_hint(kind, field))
        if plain_type is not None and not field.name.startswith("_"):
            help_text = field.metadata.get("help", "")
            found[field.name] = Option(field.name, plain_type, default, help_text)
    return found


def _type_hint(kind: type, field: dataclasses.Field[Any]) -> object:
    """Resolve one field alone, as another may name a type that only a type checker imports."""
    owner = next(base for base in kind.__mro__ if field.name in inspect.get_annotations(base))
    names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    holder = type("Holder", (), {"__annotations__": {field.name: field.type}})
    try:
        return typing.get_type_hints(holder, dict(names))[field.name]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return type(field.default)


def _plain_type(hint: object) -> type | None:
    """Return the int, float, bool or str that a hint allows. Of several, the first counts."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType, typing.Final):
        return next(filter(None, map(_plain_type, typing.get_args(hint))), None)
    return next((plain for plain in _EXPECTED if hint is plain), None)


def configure(name: str, kind: type, values: Mapping[str, OptionValue]) -> Any:
    """Make an instance of the pass. A value may be given as text."""
    known, arguments = options_of(kind) if values else {}, {}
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
    if option.type is bool:
        if text.lower() not in ("true", "false"):
            raise ValueError(text)
        return text.lower() == "true"
    if option.type is int:
        if is_builtin and int(text) < 0:  # ours are all counts or sizes
            raise ValueError(text)
        return int(text)
    return float(text) if option.type is float else text
