"""Reading a model in any of its formats. The contents tell which, and not the name."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from graphpass.driver.settings import Settings
from graphpass.errors import reading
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
class Parsed:
    load: Callable[[], ir.Model]
    """Each call gives a model of its own."""
    notes: tuple[str, ...] = ()
    is_binary_file: bool = False
    is_torchscript: bool = False
    """The importer itself uses the weights, dtypes, shapes and dims that the user gives."""


def parse_model(given: Path | bytes, label: str, settings: Settings) -> Parsed:
    if isinstance(given, bytes):
        origin, data = None, given
    else:
        with reading(given):
            if given.is_file() and not may_be_text(given):  # Its weights can stay on disk.
                return Parsed(lambda: load_model(given), is_binary_file=True)
            origin, data = given, given.read_bytes()
    text, notes = decode_text(data) or "", list[str]()
    if is_imported := is_torchscript(text):
        weights = None if settings.weights is None else Path(settings.weights)
        pins = Pins(settings.shapes, settings.dims)
        supplements = Supplements(pins, weights, settings.dtypes, _example_inputs(settings))
        proto, notes = import_torchscript(text, label, supplements)
    elif is_onnx_text(text):
        proto = parse_text(text, label)
    else:  # The errors of this parser say what a file is instead.
        proto = parse_binary(data, label)
    return Parsed(
        lambda: model_from_proto(copy.deepcopy(proto), origin, label),
        tuple(notes),
        is_torchscript=is_imported,
    )


def _example_inputs(settings: Settings) -> Mapping[str, Array]:
    first = settings.inputs[0] if settings.inputs else {}
    if isinstance(first, Mapping):
        return first
    if Path(first).is_file() and isinstance(arrays := read_arrays(Path(first)), dict):
        return arrays
    return {}
