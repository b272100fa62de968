"""Opening a model that is given in any of the formats that graphpass reads."""

from __future__ import annotations

import contextlib
import copy
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir

from graphpass.backends.cpu.cache import find_library
from graphpass.errors import InputError
from graphpass.formats.arrays import read_arrays
from graphpass.formats.load import load_model, model_from_proto, parse_binary
from graphpass.formats.save import save_model
from graphpass.formats.text.decode import decode_text, may_be_text
from graphpass.formats.text.parse import is_onnx_text, parse_text
from graphpass.formats.weights import data_files
from graphpass.frontends.edits import Edits
from graphpass.frontends.pins import Pins
from graphpass.graph.constants import Array
from graphpass.graph.scope import GROUP_DOMAIN
from graphpass.torchscript.importer import import_torchscript
from graphpass.torchscript.parameters import Supplements
from graphpass.torchscript.syntax import is_torchscript
from graphpass.verify.feeds import InputSource

PathLike: TypeAlias = str | os.PathLike[str]
ModelLike: TypeAlias = PathLike | bytes | onnx.ModelProto
"""A file, the contents of one, or a model in memory."""


@dataclass(frozen=True)
class LoadOptions:
    """What the user supplies that a model's file does not say."""

    edits: Edits = field(default_factory=Edits)
    weights: PathLike | None = None
    dtypes: Mapping[str, str] = field(default_factory=dict)
    inputs: Sequence[InputSource] = ()
    is_optional: bool = False
    """For a second model, which may have been written with the sizes and the weights in it."""


@dataclass(frozen=True)
class Source:
    label: str
    origin: Path | None
    """The file that the user named."""
    files: tuple[Path, ...]
    """The user's files that make up the model."""
    notes: tuple[str, ...]
    load: Callable[[], ir.Model]
    """Gives the model anew, with the user's edits."""
    stand_in: Path | None
    """Where to write the model, if onnxruntime cannot run the user's file in its place."""

    @cached_property
    def path(self) -> Path:
        """The model as a binary ONNX file, which onnxruntime can run."""
        if self.stand_in is None:
            assert self.origin is not None
            return self.origin
        save_model(self.load(), self.stand_in)
        return self.stand_in


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="graphpass-") as folder:
        yield Path(folder)


def open_source(given: ModelLike, reading: LoadOptions, scratch: Path) -> tuple[Source, ir.Model]:
    """The source, and its model with the user's edits. The format is told by the contents."""
    if isinstance(given, onnx.ModelProto):
        given = given.SerializeToString()
    origin = None if isinstance(given, bytes) else Path(given)
    label = str(origin or "<input>")
    edits = Edits() if reading.is_optional else reading.edits
    data = given if isinstance(given, bytes) else _unless_binary(Path(given))
    text = None if data is None else decode_text(data)
    proto, notes = None, list[str]()
    if text is not None and is_torchscript(text):
        proto, notes = import_torchscript(text, label, _supplements(reading))
        edits = replace(edits, pins=Pins())
    elif (reading.weights is not None or reading.dtypes) and not reading.is_optional:
        raise InputError(f"{label}: weights and dtypes can be supplied for TorchScript IR only")
    elif text is not None and is_onnx_text(text):
        proto = parse_text(text, label)
    elif data is not None:
        proto = parse_binary(data, label)

    def load() -> tuple[ir.Model, bool]:
        if proto is None:
            model = load_model(Path(label))
        else:
            model = model_from_proto(copy.deepcopy(proto), origin, label)
        try:
            return model, edits.apply(model)
        except InputError as error:
            raise InputError(f"{label}: {error}") from error

    model, was_changed = load()
    files = (*filter(None, [origin]), *data_files(model))
    needs_copy = was_changed or proto is not None
    stand_in = Path(tempfile.mkdtemp(dir=scratch), "source.onnx") if needs_copy else None
    return Source(label, origin, files, tuple(notes), lambda: load()[0], stand_in), model


def _unless_binary(path: Path) -> bytes | None:
    """The contents, unless they are a binary file that can be read again, and piece by piece."""
    try:
        return None if path.is_file() and not may_be_text(path) else path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error


def library_for(source: Source, model: ir.Model, trust_any: bool, notes: list[str]) -> Path | None:
    """The kernel library beside a model, if it may be loaded. Notes one that may not."""
    if source.origin is None or GROUP_DOMAIN not in model.opset_imports:
        return None
    library, foreign = find_library(source.origin, trust_any)
    if foreign is not None:
        notes.append(
            f"{foreign} was left out, because this user's graphpass did not build it. "
            "--trust-library loads it"
        )
    return library


def _supplements(reading: LoadOptions) -> Supplements:
    examples: Mapping[str, Array] = {}
    for source in reading.inputs[:1]:
        if isinstance(source, Mapping):
            examples = source
        elif Path(source).is_file() and isinstance(arrays := read_arrays(Path(source)), dict):
            examples = arrays
    weights = None if reading.weights is None else Path(reading.weights)
    return Supplements(reading.edits.pins, weights, reading.dtypes, examples)
