"""Reading settings from graphpass.toml or pyproject.toml, and merging them with the flags."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from graphpass.driver.settings import TABLE, Kind, rows_of
from graphpass.errors import InputError, reading, suggestion
from graphpass.formats.text.decode import decode_text
from graphpass.formats.text.errors import error_at
from graphpass.formats.writers import open_to_others

from .options import parse_shape

_VERSION = 1
_OWN_FILE, _PROJECT_FILE = "graphpass.toml", "pyproject.toml"

_Reader = Callable[[Any], Any]
"""A reader gives a value the form of its keyword, or raises `ValueError` with what it expected."""


def merge_settings(command: str, flags: Mapping[str, Any]) -> tuple[dict[str, Any], Path | None]:
    """Return the keywords for a command's function, and the config file that was read.

    A flag that was given wins over the file.
    """
    path = None
    if flags["config"]:
        path = Path(flags["config"])
    elif not flags["no_config"] and (path := _find()) and (weak := open_to_others(path)):
        raise InputError(
            f"{path} is not obeyed, as other users may write to {weak}. Name it with --config, "
            "ignore it with --no-config, or make it yours alone with chown and `chmod go-w`"
        )
    stored = {} if path is None else _load(path)
    merged = {
        key: value for key, value in stored.items() if key in flags or key in rows_of(command)
    }
    for key in merged:
        if TABLE[key].runs_code and not flags["config"]:
            problem = f"{key.replace('_', '-')} would run code, so the file has to be named"
            raise InputError(f"{path}: {problem}: --config {path}")
    for key, value in flags.items():
        if key == "options":
            value = {name: merged.get(key, {}).get(name, {}) | own for name, own in value.items()}
        # A bound for all outputs, given as a flag, overrides the file's bounds for single ones.
        if isinstance(value, dict) and "*" not in value:
            value = merged.get(key, {}) | value
        if key in TABLE and value not in (None, (), {}):
            merged[key] = value
    return merged, path


def _find() -> Path | None:
    """Find the nearest file, from the working folder up to the root of its repository."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        own, project = (_shown(folder / name) for name in (_OWN_FILE, _PROJECT_FILE))
        if own.is_file():
            return own
        if project.is_file() and re.search(r"tool\W+graphpass", _text(project)):
            return project
        if (folder / ".git").exists():
            break
    return None


def _shown(path: Path) -> Path:
    return Path(path.name) if path.parent == Path.cwd() else path


def _text(path: Path) -> str:
    with reading(path):
        text = decode_text(path.read_bytes())
    if text is None:
        raise InputError(f"{path}: this is not a text file")
    return text


def _load(path: Path) -> dict[str, Any]:
    table = _parse(path)
    if "tool" in table or path.name == _PROJECT_FILE:
        tools = table.get("tool")
        table = tools.get("graphpass", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise InputError(f"{path}: tool.graphpass has to be a table")
    if (version := table.pop("version", _VERSION)) != _VERSION:
        raise InputError(f"{path}: this graphpass reads version {_VERSION}, not {version!r}")
    readers, stored = _readers(path.parent), {}
    rows = {name: row for name, row in TABLE.items() if row.in_config}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key not in rows:
            hint = suggestion(written, [name.replace("_", "-") for name in rows])
            raise InputError(f"{path}: there is no setting {written!r}. {hint}")
        try:
            stored[key] = readers[rows[key].kind](value)
        except ValueError as error:
            raise InputError(f"{path}: {written} takes {error}, not {value!r}") from error
    return stored


def _parse(path: Path) -> dict[str, Any]:
    text = _text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        message, _, place = str(error).partition(" (at ")
        numbers = [int(number) for number in re.findall(r"\d+", place)]
        offset = len(text)
        if numbers:
            line, column = numbers
            offset = sum(len(earlier) + 1 for earlier in text.split("\n")[: line - 1]) + column - 1
        raise error_at(text, str(path), offset, message) from error


def _readers(folder: Path) -> Mapping[Kind, _Reader]:
    def path(value: Any) -> str:
        return str(folder / _text_value(value))

    def inputs(value: Any) -> str:
        name, equals, file = _text_value(value).rpartition("=")
        return f"{name}{equals}{folder / file}"

    number = _typed("a number", int, float)
    whole = _typed("a whole number", int)
    switch = _typed("true or false", bool)
    names = _list_of(_text_value)
    return {
        Kind.SWITCH: switch,
        Kind.FLAG: switch,
        Kind.TEXT: _text_value,
        Kind.WHOLE: whole,
        Kind.NUMBER: number,
        Kind.NAMES: names,
        Kind.LIST: names,
        Kind.PIPELINE: lambda value: ",".join(names(value)),
        Kind.PASS_OPTIONS: _table_of(_table_of(_typed("plain values", int, float, bool, str))),
        Kind.SHAPES: _table_of(_shape),
        Kind.DIMS: _table_of(whole),
        Kind.DTYPES: _table_of(_text_value),
        Kind.BOUNDS: lambda value: _table_of(number)(_for_all_outputs(value)),
        Kind.FILE: path,
        Kind.FILES: _list_of(path),
        Kind.ARRAYS: _list_of(inputs),
    }


def _for_all_outputs(value: Any) -> Any:
    return value if isinstance(value, dict) else {"*": value}


def _typed(expected: str, *types: type) -> _Reader:
    def read(value: Any) -> Any:
        if type(value) not in types:
            raise ValueError(expected)
        return value

    return read


_text_value = _typed("text", str)


def _list_of(read: _Reader) -> _Reader:
    return lambda value: [read(item) for item in (value if isinstance(value, list) else [value])]


def _table_of(read: _Reader) -> _Reader:
    return lambda value: {k: read(item) for k, item in _typed("a table", dict)(value).items()}


def _shape(value: Any) -> list[int | str]:
    try:
        if isinstance(value, str):
            return parse_shape(value)
        return [_typed("", int, str)(dim) for dim in _typed("", list)(value)]
    except ValueError as error:
        raise ValueError('shapes such as [1, 3, "width"]') from error
