"""Inputs and outputs that the user gives, held against what a model declares."""

from __future__ import annotations

import enum
import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphpass.errors import InputError, listed, suggestion
from graphpass.formats.arrays import read_arrays
from graphpass.formats.captures import Named
from graphpass.formats.recording import Sample, is_recording, is_sample, samples_in
from graphpass.graph.selection import layer_hint, nodes_in_layers
from graphpass.runtime.setup import Feed
from graphpass.verify.counterparts import as_the_model_names
from graphpass.verify.datasets import CAPTURED, InputSource, Side, read_sets


class Origin(enum.StrEnum):
    GIVEN = "given"
    BASIC = "basic"
    """Generated to be ordinary."""
    EXTRA = "extra"
    """Generated to explore. It can show a mismatch, but where it is too noisy it is dropped."""


@dataclass(frozen=True, eq=False)
class Case:
    """One set of values for a model's inputs."""

    label: str
    feed: Feed
    origin: Origin = Origin.GIVEN

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: a.shape for name, a in self.feed.items() if isinstance(a, np.ndarray)}


def required_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def read_cases(
    sources: Iterable[InputSource],
    model: ir.Model,
    origin: Path | None = None,
    rivals: Collection[Path] = (),
) -> list[Case]:
    """A recording tells the sets of the model's file `origin` from those of the files `rivals`."""
    own: list[InputSource] = []
    for source in sources:
        folder = Path(source) if isinstance(source, str | os.PathLike) else None
        if folder is not None and is_recording(folder):
            own += _recorded_for(model, origin, rivals, folder)
        elif folder is not None and is_sample(folder):
            own += Sample(folder).files
        else:
            own.append(source)
    cases = [Case(*entry) for entry in read_sets(own, Side("input", model))]
    return [Case(case.label, conform(case, model)) for case in cases]


def _recorded_for(
    model: ir.Model, origin: Path | None, rivals: Collection[Path], folder: Path
) -> list[Path]:
    """Of the samples that fit, take the one whose model's path ends most like this one's."""
    if not (samples := [sample for sample in samples_in(folder) if sample.files]):
        raise InputError(f"the recording {folder} holds no inputs")
    by_likeness: dict[float, list[Sample]] = defaultdict(list)
    for sample in samples:
        if (own := sample.likeness(origin)) and own >= max(map(sample.likeness, rivals), default=0):
            by_likeness[own].append(sample)
    problem = None
    for _, alike in sorted(by_likeness.items(), reverse=True):
        unfit = {path: _why_unfit(path, model) for sample in alike for path in sample.files}
        fitting = {s: files for s in alike if (files := [p for p in s.files if not unfit[p]])}
        if len(fitting) > 1:
            folders = listed([str(sample.folder) for sample in fitting])
            raise InputError(
                f"{folder} has calls of several models that fit. Name one of {folders}"
            )
        if fitting:
            return fitting.popitem()[1]
        problem = problem or next(iter(unfit.values()))
    if problem is not None:
        raise InputError(f"no call in {folder} fits the model. {problem}")
    folders = listed([str(sample.folder) for sample in samples])
    raise InputError(f"{folder} has only the calls of other models. To use those, name {folders}")


def _why_unfit(path: Path, model: ir.Model) -> str | None:
    arrays = read_arrays(path)
    try:
        conform(Case(str(path), arrays if isinstance(arrays, dict) else {}), model)
    except InputError as error:
        return str(error)
    return None


class Expected(NamedTuple):
    outputs: Feed
    inner: Named
    """Each of these has the name of a layer or of an inner value."""
    captured: Named | None = None
    """A capture has all the outputs of its module, whether or not the model does."""


def read_expected(sources: Iterable[InputSource], model: ir.Model, count: int) -> list[Expected]:
    """The results that are stored for each of `count` sets of inputs."""
    sets = read_sets(sources, Side("output", model))
    if len(sets) != count:
        raise InputError(
            f"--inputs holds {count} set{'' if count == 1 else 's'} and --expected {len(sets)}. "
            "Give the outputs for each set of inputs, in the same order"
        )
    return [_expected(label, arrays, model.graph) for label, arrays in sets]


def _expected(label: str, arrays: Feed, graph: ir.Graph) -> Expected:
    declared = [value.name or "" for value in graph.outputs]
    layers, values = nodes_in_layers(graph), {v.name for node in graph for v in node.outputs}
    outputs, call = {}, arrays.pop(CAPTURED, None)
    inner = as_the_model_names(call.layers, layers) if call else []
    for name, data in arrays.items():
        if isinstance(data, np.ndarray) and data.dtype.kind == "V":
            raise InputError(
                f"{label}: {name!r} has a type that numpy cannot compare, such as bfloat16. "
                "Convert it to float32 first"
            )
        if name in declared:
            outputs[name] = data
        elif name in layers or name in values:
            inner.append((name, np.asarray(data)))
        else:
            hint = layer_hint(name, graph) or suggestion(name, declared)
            raise InputError(f"{label}: the model has no output {name!r}. {hint}")
    if not outputs:
        raise InputError(f"{label} holds no {'output of the model' if inner else 'arrays'}")
    return Expected(outputs, inner, call and call.outputs)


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
