"""The table of the formats that a model may come in. The contents tell which, and not the name."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from graphpass.driver.settings import Settings
from graphpass.errors import InputError
from graphpass.formats.arrays import read_arrays
from graphpass.formats.load import load_model, model_from_proto, parse_binary
from graphpass.formats.text.decode import decode_text, may_be_text
from graphpass.formats.text.parse import is_onnx_text, parse_text
from graphpass.frontends.pins import Pins
from graphpass.frontends.torchscript.importer import import_torchscript
from graphpass.frontends.torchscript.parameters import Supplements
from graphpass.frontends.torchscript.syntax import is_torchscript
from graphpass.graph.constants import Array


@dataclass(frozen=True)
class FileContents:
    label: str
    origin: Path | None
    data: bytes | None
    """It is None for a binary file, which is read piece by piece, and as often as needed."""
    text: str | None

    def loader(self, proto: onnx.ModelProto) -> Callable[[], ir.Model]:
        return lambda: model_from_proto(copy.deepcopy(proto), self.origin, self.label)


@dataclass(frozen=True)
class Parsed:
    load: Callable[[], ir.Model]
    """Each call gives a model of its own."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Format:
    recognizes: Callable[[FileContents], bool]
    parse: Callable[[FileContents, Settings], Parsed]
    takes_supplements: bool = False
    """Whether the parser itself uses the weights, dtypes, shapes and dims that the user gives."""


def read_contents(given: Path | bytes) -> FileContents:
    if isinstance(given, bytes):
        return FileContents("<input>", None, given, decode_text(given))
    try:
        if given.is_file() and not may_be_text(given):
            return FileContents(str(given), given, None, None)
        data = given.read_bytes()
    except OSError as error:
        raise InputError(f"{given}: {error.strerror or error}") from error
    return FileContents(str(given), given, data, decode_text(data))


def format_of(contents: FileContents) -> Format:
    return next(each for each in FORMATS.values() if each.recognizes(contents))


def _parse_torchscript(contents: FileContents, settings: Settings) -> Parsed:
    weights = None if settings.weights is None else Path(settings.weights)
    pins = Pins(settings.shapes, settings.dims)
    supplements = Supplements(pins, weights, settings.dtypes, _example_inputs(settings))
    proto, notes = import_torchscript(contents.text or "", contents.label, supplements)
    return Parsed(contents.loader(proto), tuple(notes))


def _example_inputs(settings: Settings) -> Mapping[str, Array]:
    first = settings.inputs[0] if settings.inputs else {}
    if isinstance(first, Mapping):
        return first
    if Path(first).is_file() and isinstance(arrays := read_arrays(Path(first)), dict):
        return arrays
    return {}


def _parse_text(contents: FileContents, settings: Settings) -> Parsed:
    return Parsed(contents.loader(parse_text(contents.text or "", contents.label)))


def _parse_binary(contents: FileContents, settings: Settings) -> Parsed:
    if contents.data is None:
        path = Path(contents.label)
        return Parsed(lambda: load_model(path))
    return Parsed(contents.loader(parse_binary(contents.data, contents.label)))


FORMATS = {
    "TorchScript IR": Format(
        lambda contents: is_torchscript(contents.text or ""),
        _parse_torchscript,
        takes_supplements=True,
    ),
    "ONNX text": Format(lambda contents: is_onnx_text(contents.text or ""), _parse_text),
    # It takes all the rest, because its errors say what a file is instead.
    "binary ONNX": Format(lambda contents: True, _parse_binary),
}
