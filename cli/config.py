"""Settings from graphpass.toml or pyproject.toml, under those from flags."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from graphpass.errors import InputError, suggestion
from graphpass.formats.text.decode import decode_text
from graphpass.formats.text.errors import error_at

from .options import parse_shape

_VERSION = 1
_OWN_FILE, _PROJECT_FILE = "graphpass.toml", "pyproject.toml"
_SWITCHES = (
    "check strict tf32 library tune external_data freeze_initializers trust_dim_names".split()
)
_CODE_KEYS = ("plugins", "custom_ops")

_Reader = Callable[[Any], Any]
"""Gives the library's form of a value. Raises `ValueError` with what it expected."""


def settings(flags: dict[str, Any]) -> dict[str, Any]:
    """The library's arguments: those of `flags` that were given, and the file's for the rest."""
    named, is_disabled = flags.pop("config"), flags.pop("no_config")
    stored = {} if is_disabled and not named else _load(Path(named)) if named else _find()
    merged = {key: value for key, value in stored.items() if key in flags}
    for key, value in flags.items():
        # A bound for all outputs, given as a flag, overrides the file's bounds for single ones.
        if isinstance(value, dict) and "*" not in value:
            value = merged.get(key, {}) | value
        if value not in (None, (), {}):
            merged[key] = value
    return merged


def _find() -> dict[str, Any]:
    """The nearest file, from the working folder up to the root of its repository."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        own, project = (_shown(folder / name) for name in (_OWN_FILE, _PROJECT_FILE))
        if own.is_file():
            return _load(own, was_found=True)
        if project.is_file() and re.search(r"tool\W+graphpass", _text(project)):
            return _load(project, was_found=True)
        if (folder / ".git").exists():
            break
    return {}


def _shown(path: Path) -> Path:
    return Path(path.name) if path.parent == Path.cwd() else path


def _text(path: Path) -> str:
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    if text is None:
        raise InputError(f"{path}: this is not a text file")
    return text


def _load(path: Path, was_found: bool = False) -> dict[str, Any]:
    table = _parse(path)
    if "tool" in table or path.name == _PROJECT_FILE:
        tools = table.get("tool")
        table = tools.get("graphpass", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise InputError(f"{path}: tool.graphpass has to be a table")
    if (version := table.pop("version", _VERSION)) != _VERSION:
        raise InputError(f"{path}: this graphpass reads version {_VERSION}, not {version!r}")
    readers, stored = _readers(path.parent), {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key not in readers:
            hint = suggestion(written, [name.replace("_", "-") for name in readers])
            raise InputError(f"{path}: there is no setting {written!r}. {hint}")
        if key in _CODE_KEYS and was_found:
            raise InputError(
                f"{path}: {written} would run code, so the file has to be named: --config {path}"
            )
        try:
            stored[key] = readers[key](value)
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
            offset = (
                sum(len(line) + 1 for line in text.split("\n")[: numbers[0] - 1]) + numbers[1] - 1
            )
        raise error_at(text, str(path), offset, message) from error


def _readers(folder: Path) -> Mapping[str, _Reader]:
    def path(value: Any) -> str:
        return str(folder / _text_value(value))

    def inputs(value: Any) -> str:
        name, equals, file = _text_value(value).rpartition("=")
        return f"{name}{equals}{folder / file}"

    number = _typed("a number", int, float)
    whole = _typed("a whole number", int)
    return {
        "passes": lambda value: ",".join(_list_of(_text_value)(value)),
        "skip": _list_of(_text_value),
        "options": _table_of(_table_of(_typed("plain values", int, float, bool, str))),
        "plugins": _list_of(path),
        "target": _text_value,
        "arch": _list_of(_text_value),
        "shapes": _table_of(_shape),
        "dims": _table_of(whole),
        "weights": path,
        "dtypes": _table_of(_text_value),
        "outputs": _list_of(_text_value),
        "start_at": _list_of(_text_value),
        "opset": whole,
        "inputs": _list_of(inputs),
        "seed": whole,
        "provider": _text_value,
        "custom_ops": _list_of(path),
        **dict.fromkeys(_SWITCHES, _typed("true or false", bool)),
        **dict.fromkeys(["rtol", "atol"], lambda v: _table_of(number)(_for_all_outputs(v))),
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
