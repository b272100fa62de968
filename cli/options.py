"""The flags that the table of settings describes, and those that several commands add."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import click

from graphpass.driver.settings import Kind, Row, rows_of

_Command = TypeVar("_Command", bound=Callable[..., Any])
_Decorator = Callable[[Any], Any]

FILE = click.Path(allow_dash=True, readable=False)


def parse_shape(text: str) -> list[int | str]:
    """Read `1x3x224x224`, or `batch,max_length` where a dim's name has an x in it."""
    if not text:
        return []
    items = [item.strip() for item in text.split("," if "," in text else "x")]
    if "," in text and items[1:] == [""]:  # a single name, as in `max_length,`
        items.pop()
    if not all(re.fullmatch(r"[0-9]+|[^\W\d][\w.]*", item) for item in items):
        raise ValueError(text)
    return [int(item) if item.isdecimal() else item for item in items]


_VALUE_PARSERS: dict[Kind, Callable[[str], Any]] = {
    Kind.SHAPES: parse_shape,
    Kind.DIMS: int,
    Kind.DTYPES: str,
    Kind.BOUNDS: float,
}
"""These kinds are given as NAME=VALUE, once for each name."""


def settings_of(command: str, without: Container[str] = ()) -> Callable[[_Command], _Command]:
    """Give a command a flag for each of its settings, named as the function's keyword is."""
    rows = {name: row for name, row in rows_of(command).items() if name not in without}
    return _all([setting(name, row) for name, row in rows.items() if row.flag])


def setting(name: str, row: Row) -> _Decorator:
    """Make a flag that is None or empty unless it is given, so that a config file can set it."""
    assert row.flag is not None
    flag = f"{row.flag}/--no-{row.flag[2:]}" if row.kind is Kind.SWITCH else row.flag
    return click.option(flag, name, metavar=row.metavar, help=row.help, **_click_arguments(row))


def _click_arguments(row: Row) -> dict[str, Any]:
    if row.choices:
        return {"type": click.Choice(row.choices)}
    match row.kind:
        case Kind.SWITCH | Kind.FLAG:
            return {"is_flag": True, "default": None}
        case Kind.TEXT | Kind.LIST | Kind.PIPELINE:
            return {}
        case Kind.WHOLE:
            return {"type": click.IntRange(row.minimum)}
        case Kind.NUMBER:
            return {"type": click.FloatRange(row.minimum)}
        case Kind.NAMES:
            return {"multiple": True}
        case Kind.FILE | Kind.OUTPUT:
            return {"type": FILE}
        case Kind.FILES | Kind.ARRAYS:
            return {"type": FILE, "multiple": True}
        case Kind.PASS_OPTIONS:
            return {"multiple": True, "callback": lambda context, option, given: _by_pass(given)}
    convert, form = _VALUE_PARSERS[row.kind], row.metavar or "NAME=VALUE"
    return {
        "multiple": True,
        "callback": lambda context, option, given: _assignments(given, form, convert),
    }


def _assignments(given: Sequence[str], form: str, convert: Callable[[str], Any]) -> dict[str, Any]:
    """Read NAME=VALUE entries. If the form has its NAME in brackets, it may be left out."""
    values = {}
    for entry in given:
        key, equals, value = entry.rpartition("=")
        try:
            if not key and (equals or not form.startswith("[")):
                raise ValueError(entry)
            values[key or "*"] = convert(value)
        except ValueError as error:
            raise click.BadParameter(f"{entry!r} is not of the form {form}") from error
    return values


def _by_pass(given: Sequence[str]) -> dict[str, dict[str, str]]:
    tables: dict[str, dict[str, str]] = {}
    for entry in given:
        if (found := re.fullmatch(r"([^=]+)\.([^.=]+)=(.*)", entry)) is None:
            raise click.BadParameter(f"{entry!r} is not of the form PASS.OPTION=VALUE")
        tables.setdefault(found[1], {})[found[2]] = found[3]
    return tables


def _all(decorators: Sequence[_Decorator]) -> Callable[[_Command], _Command]:
    def apply(command: _Command) -> _Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


remarks = click.option("--remarks", is_flag=True, help="Say why ops were not batched or fused.")

json_report = click.option("--json", type=FILE, help="Write the results as JSON.")
markdown_report = click.option("--markdown", type=FILE, help="Write the results as Markdown.")

common = _all(
    [
        click.option(
            "--config",
            type=FILE,
            help="The config file. Default: the nearest graphpass.toml or pyproject.toml.",
        ),
        click.option("--no-config", is_flag=True, help="Read no config file."),
        click.option("-q", "--quiet", is_flag=True, help="Show no progress."),
        click.option("--debug", is_flag=True, expose_value=False, help="Show tracebacks."),
    ]
)
