"""Reading sets of arrays from files and folders, and telling which value each array is for."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphpass.errors import InputError
from graphpass.formats.arrays import read_arrays
from graphpass.formats.captures import is_capture, read_capture
from graphpass.graph.constants import Array
from graphpass.runtime.setup import Feed

InputSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
"""Arrays by name, an .npz file, an .npy or .pb file, `NAME=FILE.npy`, or a folder of test data."""

CAPTURED = ""
"""Among the outputs from a capture, this key has the whole call."""


class Side:
    """A model's inputs, or its outputs."""

    def __init__(self, kind: Literal["input", "output"], model: ir.Model) -> None:
        is_input, graph = kind == "input", model.graph
        own, others = (graph.inputs, graph.outputs) if is_input else (graph.outputs, graph.inputs)
        self.kind = kind
        self.declared = {value.name or "": value for value in own}
        is_default = {n: is_input and v.is_initializer() for n, v in self.declared.items()}
        self.names = [name for name in self.declared if not is_default[name]]
        """The values that arrays without a name are for, in order."""
        self.opposite = {value.name or "" for value in others}
        """The names on the other side, whose files may lie in the same folder."""

    def name_for(self, label: str, labels: Collection[str]) -> str:
        """The value that one of some files' stems or archive's keys stands for, or else the label.

        Keras calls its inputs `input_1` and `input_2`, so a label alone does not tell whether it
        is a name or a position. Only positions start at 0.
        """
        numbered = re.fullmatch(rf"(arr_|{self.kind}_|)(\d+)", label)
        if numbered is None or int(numbered[2]) >= len(self.names):
            return label
        prefix, position = numbered[1], int(numbered[2])
        starts_at_zero = f"{prefix}0" in labels and f"{prefix}0" not in self.declared
        if starts_at_zero or (prefix and label not in self.declared):
            return self.names[position]
        return label

    def is_opposite(self, label: str) -> bool:
        other = "output" if self.kind == "input" else "input"
        is_other = label in self.opposite or re.fullmatch(rf"{other}_\d+", label)
        return label not in self.declared and bool(is_other)


def read_sets(sources: Iterable[InputSource], side: Side) -> list[tuple[str, Feed]]:
    """Each source is a set with a label, but single arrays add up to one until a name repeats."""
    sets: list[tuple[str, Feed]] = []
    singles: Feed = {}
    sources = list(sources)
    stems = {Path(source).stem for source in sources if isinstance(source, str | os.PathLike)}
    for number, source in enumerate(sources, 1):
        if isinstance(source, Mapping):
            sets.append((f"{side.kind}s {number}", {str(k): data for k, data in source.items()}))
            continue
        if not isinstance(source, str | os.PathLike):
            raise InputError(
                f"a set of {side.kind}s is a path, or a dict of arrays by name, "
                f"and not of the type {type(source).__name__}"
            )
        name, path = _named_path(os.fspath(source))
        if path.is_dir():
            sets.extend(_read_folder(path, side))
            continue
        if is_capture(path):
            sets.extend(_read_capture(path, side))
            continue
        if path.suffix == ".pb":
            name, contents = _read_proto(path, side, stems, given=name)
        elif isinstance(contents := read_arrays(path), dict):
            if name is None:
                sets.append((str(path), _by_name(contents, side, path)))
                continue
            contents = _array_for(name, contents, path)
        name = name or _name_of_single(side.name_for(path.stem, stems), side, singles)
        if not singles or name in singles:
            singles = {}
            sets.append((str(path), singles))
        singles[name] = contents
    return sets


def _named_path(source: str) -> tuple[str | None, Path]:
    name, equals, path = source.partition("=")
    return (name, Path(path)) if equals and not Path(source).exists() else (None, Path(source))


def _array_for(name: str, arrays: Feed, path: Path) -> Any:
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    if name not in arrays:
        raise InputError(f"{path} holds {len(arrays)} arrays, and none is called {name!r}")
    return arrays[name]


def _by_name(arrays: Feed, side: Side, path: Path) -> Feed:
    keys = [key for key in arrays if not side.is_opposite(key)]
    if arrays and not keys:
        raise InputError(f"{path} holds no {side.kind} of the model, only {', '.join(arrays)}")
    if side.kind == "output" and len(side.names) == len(keys) == 1:
        return {side.names[0]: arrays[keys[0]]}
    feed: Feed = {}
    for key in keys:
        _add(feed, side.name_for(key, keys), arrays[key], path)
    return feed


def _add(feed: Feed, name: str, data: Any, path: Path) -> None:
    if name in feed:
        raise InputError(f"{path} holds two arrays for {name!r}")
    feed[name] = data


def _name_of_single(name: str, side: Side, earlier: Feed) -> str:
    if len(side.names) == 1:
        return side.names[0]
    if side.kind == "output" and name not in side.declared:  # Outputs then go by position.
        return next((other for other in side.names if other not in earlier), side.names[0])
    return name


def _read_capture(path: Path, side: Side) -> Iterator[tuple[str, Feed]]:
    """Arrays go by their names where the model has those, and the others by their order."""
    calls = read_capture(path)
    for number, call in enumerate(calls, 1):
        named = call.inputs if side.kind == "input" else call.outputs
        feed: Feed = {name: array for name, array in named if name in side.declared}
        others = [array for name, array in named if name not in feed]
        missing = [name for name in side.names if name not in feed]
        if side.kind == "input":
            feed = _as_exported(feed, others, side)
        elif len(others) == len(missing):
            feed |= zip(missing, others, strict=True)
        elif not feed:
            raise InputError(
                f"{path}: the module has {len(named)} outputs, and none is called like one of "
                f"the model's {len(missing)}. Capture the module that was exported"
            )
        if side.kind == "output":
            feed[CAPTURED] = call
        yield f"{path}, call {number}" if calls[1:] else str(path), feed


def _as_exported(named: Feed, others: list[Array], side: Side) -> Feed:
    """An exporter drops the arguments that are unused, and gives Python's numbers its own types."""
    feed, remaining = {}, iter(others)
    for name, value in side.declared.items():
        rank = None if value.shape is None else len(value.shape)
        fitting = (array for array in remaining if rank in (None, array.ndim))
        array = named.get(name) if name in named or name not in side.names else next(fitting, None)
        if array is not None and array.ndim == 0 and isinstance(value.type, ir.TensorType):
            array = array.astype(value.type.dtype.numpy())
        if array is not None:
            feed[name] = array
    return feed


def _numbered(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: [int(n) for n in re.findall(r"\d+", path.name)])


def _read_folder(folder: Path, side: Side) -> list[tuple[str, Feed]]:
    if sets := _numbered(folder.glob("test_data_set_*/")):
        return [entry for path in sets for entry in _read_folder(path, side)]
    arrays = [path for path in sorted(folder.glob("*.npy")) if not side.is_opposite(path.stem)]
    feed = _by_name({path.stem: read_arrays(path) for path in arrays}, side, folder)
    protos: Feed = {}
    files = _numbered(folder.glob(f"{side.kind}_*.pb"))
    stems = {path.stem for path in files}
    for position, path in enumerate(files):
        name, data = _read_proto(path, side, stems, position=position)
        _add(protos, name or path.stem, data, folder)
    feed |= protos
    if not feed:
        raise InputError(f"{folder} holds no {side.kind}_N.pb or .npy file, and no test_data_set_N")
    return [(str(folder), feed)]


def _read_proto(
    path: Path, side: Side, stems: set[str], given: str | None = None, position: int | None = None
) -> tuple[str | None, Any]:
    """The data in a file of ONNX's test format, and the value that it is for, if that is clear."""
    name: str | None = given or side.name_for(path.stem, stems)
    if name not in side.declared:
        name = None if position is None else next(iter(side.names[position:]), None)
    kind = side.declared[name].type if name else None
    try:
        if isinstance(kind, ir.SequenceType):
            return name, onnx.numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        if tensor.external_data:
            raise ValueError("its data is in another file")
        data = onnx.numpy_helper.to_array(tensor)
    except (OSError, DecodeError, TypeError, ValueError) as error:
        raise InputError(f"{path} cannot be read as an ONNX tensor: {error}") from error
    return given or (tensor.name if tensor.name in side.declared else name), data
