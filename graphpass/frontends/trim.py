"""A user may declare parts of the outputs unread. The passes then drop the work for those parts.

The original gets the same edit before it serves as the reference, so no tolerance changes.
"""

from __future__ import annotations

import ast
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from graphpass.errors import InputError, suggestion
from graphpass.graph.builder import Builder
from graphpass.graph.edit import take_name
from graphpass.graph.names import Names
from graphpass.graph.scope import Scope
from graphpass.ops import versions
from graphpass.ops.contrib import contrib_op
from graphpass.shapes.analysis import Facts
from graphpass.shapes.assumptions import assume
from graphpass.shapes.dims import INT64_MAX
from graphpass.shapes.follow import Axes, Axis, spread

_RECORD = "graphpass.trimmed"
"""This key of the metadata keeps a model from being trimmed twice."""
_VERSION = 1

_Index: TypeAlias = int | slice | list[int] | EllipsisType


@dataclass(frozen=True)
class Trim:
    mask: str | None = None
    """The input whose zeros mark the padded positions."""
    slices: Sequence[str] = ()

    def apply(self, model: ir.Model) -> bool:
        """Return whether the model has changed."""
        done = _recorded(model)
        taken = [parse_slice(text) for text in done["slices"]]
        slices = [text for text in self.slices if parse_slice(text) not in taken]
        is_masked = self.mask is not None and self.mask not in done["zeroed"]
        if not slices and not is_masked:
            return False
        scope = Scope(model.graph, model.opset_imports, False, Names(model))
        if scope.opset < versions.RANGE:
            raise InputError(
                f"outputs can be trimmed from opset {versions.RANGE} on. Optimize the model with "
                f"--target portable --opset {versions.RANGE} first, and trim the result"
            )
        if self.mask is not None and is_masked:
            done["zeroed"][self.mask] = _zero_padding(model, scope, self.mask)
        for text in slices:
            _slice_output(model, scope, text)
        done["slices"] += slices
        model.metadata_props[_RECORD] = json.dumps({"version": _VERSION, **done})
        return True

    def apply_to_arrays(
        self, model: ir.Model, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Trim the outputs that another framework gave, as the model's own have been."""
        trimmed = dict(outputs)
        for name in trimmed.keys() & _recorded(model)["zeroed"].get(self.mask, ()):
            mask, data = inputs[self.mask or ""], trimmed[name]
            if data.shape[:2] == mask.shape:
                trimmed[name] = data.copy()
                trimmed[name][mask == 0] = 0
        for name, indices in map(parse_slice, self.slices):
            if name in trimmed:
                for axis, index in _by_axis(indices, trimmed[name].ndim, name):
                    trimmed[name] = trimmed[name][(*[slice(None)] * axis, index)]
        return trimmed


def recorded_flags(model: ir.Model) -> list[str]:
    """Return the flags with which a model says that it was trimmed."""
    done = _recorded(model)
    masks = [f"--ignore-padding {shlex.quote(mask)}" for mask in done["zeroed"]]
    return [*masks, *(f"--slice {shlex.quote(text)}" for text in done["slices"])]


def _recorded(model: ir.Model) -> dict[str, Any]:
    try:
        done = json.loads(model.metadata_props.get(_RECORD, "{}"))
        if done.get("version", _VERSION) != _VERSION:
            raise InputError("a later graphpass has trimmed its outputs. Upgrade to read that")
        zeroed = {mask: [*map(str, names)] for mask, names in done.get("zeroed", {}).items()}
        return {"zeroed": zeroed, "slices": [*map(str, done.get("slices", []))]}
    except (AttributeError, RecursionError, TypeError, ValueError):
        raise InputError(f"its metadata {_RECORD} is damaged") from None


def can_ignore_padding(model: ir.Model, mask: str) -> bool:
    inputs = (value for value in model.graph.inputs if value.name == mask)
    outputs = (_token_outputs(model, Facts(model), value) for value in inputs)
    return mask in _recorded(model)["zeroed"] or any(outputs)


def _token_outputs(model: ir.Model, proven: Facts, mask: ir.Value) -> list[ir.Value]:
    """Return the outputs whose first two axes are those of a mask."""
    facts = assume(model, proven).facts
    grid = facts[mask].shape or ()
    computed = (value for value in model.graph.outputs if value.producer())
    found = [value for value in computed if (facts[value].shape or ())[:2] == grid]
    if len(grid) != 2 or not isinstance(grid[1], int):
        return found if len(grid) == 2 else []
    # A fixed length may equal the number of features, so the tokens are followed from the inputs.
    tokens: Axes = (Axis(1, grid[1]),)
    embedded = (n.outputs[0] for n in model.graph if contrib_op(n) == "EmbedLayerNormalization")
    starts = (v for v in [*model.graph.inputs, *embedded] if (facts[v].shape or ())[:2] == grid)
    followed = spread(model.graph, facts, model.opset_imports[""], dict.fromkeys(starts, tokens))
    return [value for value in found if followed.get(value) == tokens]


def _zero_padding(model: ir.Model, scope: Scope, name: str) -> list[str | None]:
    inputs = {value.name or "": value for value in model.graph.inputs}
    if name not in inputs:
        raise InputError(
            f"--ignore-padding: there is no input {name!r}. {suggestion(name, inputs)}"
        )
    facts, builder = Facts(model), Builder(scope)
    if facts[inputs[name]].rank != 2:
        raise InputError(f"--ignore-padding: {name!r} is no mask of the shape [batch, tokens]")
    outputs = _token_outputs(model, facts, inputs[name])
    if not outputs:
        raise InputError(
            f"--ignore-padding: no output is known to have a value for each token of {name!r}. "
            "Padding that no output reads is skipped without this flag"
        )
    is_real = builder.op("Cast", inputs[name], to=ir.DataType.BOOL)
    names = [output.name for output in outputs]
    for output in outputs:
        features, dtype = range(2, facts[output].rank or 0), output.dtype or ir.DataType.FLOAT
        keeps = builder.unsqueeze(is_real, features) if features else is_real
        if dtype == ir.DataType.BOOL:
            zeroed = builder.op("And", keeps, output)
        elif dtype.is_integer():  # onnxruntime's Where lacks several of these types.
            zeroed = builder.op("Mul", output, builder.op("Cast", keeps, to=dtype))
        else:
            zeroed = builder.op("Where", keeps, output, builder.scalar(0, dtype))
        _replace_output(scope, output, zeroed, output.shape)
    return names


def parse_slice(text: str) -> tuple[str, list[_Index]]:
    """Read an output's name, and indices as numpy has them."""
    try:
        match = re.fullmatch(r"(.+?)\s*(\[[\d\s,:.\[\]+-]*\])", text.strip())
        subscript = ast.parse(f"x{match[2] if match else ''}", mode="eval").body
        if match is None or not isinstance(subscript, ast.Subscript):
            raise ValueError(text)
        if not isinstance(subscript.value, ast.Name):
            raise ValueError(text)
        items = (
            subscript.slice.elts if isinstance(subscript.slice, ast.Tuple) else [subscript.slice]
        )
        return match[1], [_index(item) for item in items]
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        wanted = "an output with indices, such as 'logits[:, -1:]'"
        raise InputError(f"--slice takes {wanted}, and not {text!r}") from None


def _index(item: ast.expr) -> _Index:
    if isinstance(item, ast.Slice):
        start, stop, step = (part and _whole(part) for part in (item.lower, item.upper, item.step))
        if step == 0:
            raise ValueError(step)
        return slice(start, stop, step)
    if isinstance(item, ast.List) and item.elts:
        return [_whole(each) for each in item.elts]
    return ... if ast.literal_eval(item) is ... else _whole(item)


def _whole(item: ast.expr) -> int:
    number = ast.literal_eval(item)
    if not isinstance(number, int) or abs(number) > INT64_MAX:
        raise ValueError(number)
    return number


def _by_axis(indices: list[_Index], rank: int, name: str) -> list[tuple[int, Any]]:
    """Pair the indices with their axes, the last first, since a single index drops its axis."""
    given = len(indices) - indices.count(...)
    if given > rank or indices.count(...) > 1:
        raise InputError(f"--slice: the output {name!r} has {rank} axes, and cannot take these")
    if ... in indices:
        place = indices.index(...)
        indices = [*indices[:place], *[slice(None)] * (rank - given), *indices[place + 1 :]]
    return [(axis, index) for axis, index in enumerate(indices) if index != slice(None)][::-1]


def _slice_output(model: ir.Model, scope: Scope, text: str) -> None:
    name, indices = parse_slice(text)
    outputs = {value.name or "": value for value in model.graph.outputs}
    if name not in outputs:
        raise InputError(f"--slice: there is no output {name!r}. {suggestion(name, outputs)}")
    value, builder = outputs[name], Builder(scope)
    proven = Facts(model)[value].shape
    if value.shape is None and proven is None:
        raise InputError(f"--slice: the output {name!r} is no tensor of a known rank")
    shape: list[Any] = [None] * len(proven or ()) if value.shape is None else [*value.shape]
    for axis, index in _by_axis(indices, len(shape), name):
        size = proven[axis] if proven else None
        if isinstance(index, slice):
            step = index.step or 1
            start, stop = (0, INT64_MAX) if step > 0 else (-1, -INT64_MAX)
            start = start if index.start is None else index.start
            stop = stop if index.stop is None else index.stop
            bounds = (builder.ints([number]) for number in (start, stop, axis, step))
            value = builder.op("Slice", value, *bounds)
            shape[axis] = len(range(size)[index]) if isinstance(size, int) else None
            is_inside = shape[axis] != 0
        else:
            picks = np.array(index, np.int64)
            value = builder.op("Gather", value, builder.constant(picks), axis=axis)
            shape[axis : axis + 1] = picks.shape
            is_inside = not isinstance(size, int) or -size <= picks.min() <= picks.max() < size
        if not is_inside:
            raise InputError(f"--slice: {text} lies outside axis {axis}, which has the size {size}")
    if value is not outputs[name]:
        _replace_output(scope, outputs[name], value, ir.Shape(shape))


def _replace_output(scope: Scope, old: ir.Value, new: ir.Value, shape: ir.Shape | None) -> None:
    """Other nodes go on reading the whole value."""
    if old.is_graph_input() or old.is_initializer():
        raise InputError(f"the output {old.name!r} cannot be trimmed, as no node computes it")
    take_name(scope, old, new)
    new.type, new.shape, new.doc_string = old.type, shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    outputs = scope.graph.outputs
    for index in (index for index, value in enumerate(outputs) if value is old):
        outputs[index] = new
