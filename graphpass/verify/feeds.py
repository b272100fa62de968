"""Inputs that the user gives: reading them, and holding them against what a model declares."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphpass.errors import InputError, suggestion
from graphpass.formats.arrays import read_arrays
from graphpass.runtime.setup import Feed

InputSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
"""Arrays by name, an .npz file, an .npy file, `NAME=FILE.npy`, or a folder of test data."""


@dataclass(frozen=True, eq=False)
class Case:
    """One set of values for a model's inputs."""

    label: str
    feed: Feed

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: a.shape for name, a in self.feed.items() if isinstance(a, np.ndarray)}


def required_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def read_cases(sources: Iterable[InputSource], model: ir.Model) -> list[Case]:
    """Each source is a case, except that .npy files add up to one until a name repeats."""
    cases: list[Case] = []
    single: Feed | None = None
    for number, source in enumerate(sources, 1):
        if isinstance(source, Mapping):
            cases.append(Case(f"inputs {number}", dict(source)))
            continue
        name, path = _named_path(os.fspath(source))
        if path.is_dir():
            cases.extend(_read_folder(path, model))
        elif isinstance(contents := read_arrays(path), dict):
            cases.append(Case(str(path), contents))
        else:
            name = name or _input_for(path, model)
            if single is None or name in single:
                single = {}
                cases.append(Case(str(path), single))
            single[name] = contents
    return [Case(case.label, conform(case, model)) for case in cases]


def _named_path(source: str) -> tuple[str | None, Path]:
    name, equals, path = source.partition("=")
    return (name, Path(path)) if equals and not Path(source).exists() else (None, Path(source))


def _input_for(path: Path, model: ir.Model) -> str:
    names = [value.name or "" for value in required_inputs(model)]
    return names[0] if len(names) == 1 else path.stem


def _numbered(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: [int(n) for n in re.findall(r"\d+", path.name)])


def _read_folder(folder: Path, model: ir.Model) -> list[Case]:
    if sets := _numbered(folder.glob("test_data_set_*")):
        return [case for path in sets for case in _read_folder(path, model)]
    feed = {path.stem: read_arrays(path) for path in sorted(folder.glob("*.npy"))}
    declared = {value.name or "" for value in model.graph.inputs}
    by_position = [value.name or "" for value in required_inputs(model)]
    for index, path in enumerate(_numbered(folder.glob("input_*.pb"))):
        try:
            tensor = onnx.TensorProto.FromString(path.read_bytes())
            if tensor.external_data:
                raise ValueError("its data is in another file")
            is_named = tensor.name in declared or index >= len(by_position)
            feed[tensor.name if is_named else by_position[index]] = onnx.numpy_helper.to_array(
                tensor
            )
        except (OSError, DecodeError, TypeError, ValueError) as error:
            raise InputError(f"{path} cannot be read as an ONNX tensor: {error}") from error
    if not feed:
        raise InputError(f"{folder} holds no input_N.pb or .npy file, and no test_data_set_N")
    return [Case(str(folder), feed)]


def conform(case: Case, model: ir.Model) -> Feed:
    """The case's values as onnxruntime takes them. Raises `InputError` if they do not fit."""
    declared = {value.name or "": value for value in model.graph.inputs}
    for name in case.feed:
        if name not in declared:
            hint = suggestion(name, declared)
            raise InputError(f"{case.label}: the model has no input {name!r}. {hint}")
    for value in required_inputs(model):
        if value.name not in case.feed and not isinstance(value.type, ir.OptionalType):
            raise InputError(
                f"{case.label}: the input {value.name!r} ({describe(value)}) is missing"
            )
    return {name: _conform(case, declared[name], data) for name, data in case.feed.items()}


def _conform(case: Case, value: ir.Value, data: Any) -> Any:
    if not isinstance(value.type, ir.TensorType):
        return data
    array = np.asarray(data)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if value.dtype == ir.DataType.STRING:
        fits = array.dtype.kind in "OSU"
    else:
        fits = array.dtype == value.type.dtype.numpy()
    if fits and value.shape is not None:
        fits = array.ndim == len(value.shape) and all(
            size == dim or not isinstance(dim, int) or dim < 0
            for size, dim in zip(array.shape, value.shape, strict=True)
        )
    if not fits:
        found = f"{array.dtype}{list(array.shape)}"
        problem = f"the input {value.name!r} is {found}, but the model takes {describe(value)}"
        raise InputError(f"{case.label}: {problem}")
    return array.astype(str).astype(object) if array.dtype.kind in "SU" else array


def describe(value: ir.Value) -> str:
    if not isinstance(value.type, ir.TensorType):
        return str(value.type)
    dtype = "string" if value.dtype == ir.DataType.STRING else value.type.dtype.numpy().name
    if value.shape is None:
        return dtype
    sizes = (str(dim) if isinstance(dim, int) else dim.value or "?" for dim in value.shape)
    return f"{dtype}[{', '.join(sizes)}]"
