"""A user may ask for these changes to a model's interface."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from graphpass.errors import InputError, suggestion
from graphpass.frontends.pins import Pins, pin_sizes
from graphpass.frontends.trim import Trim
from graphpass.graph.dataflow import varying_values
from graphpass.graph.edit import remove_dead_code, take_name
from graphpass.graph.names import Names
from graphpass.graph.scope import Scope
from graphpass.graph.selection import layer_hint, nodes_by_layer
from graphpass.graph.state import Key
from graphpass.graph.walk import defined_values, dependencies, escaping_values, is_used
from graphpass.ops.kinds import PRODUCTS
from graphpass.shapes.analysis import TRUSTS_DIM_NAMES, Facts
from graphpass.shapes.annotate import annotate

_WRT: Key[list[str]] = Key("wrt", ", ".join)
"""A model holds the names of the inputs that get gradients."""
_WEIGHTED = PRODUCTS | {"BatchNormalization", "FusedConv", "FusedGemm", "MatMulNBits", "Reshape"}
_WEIGHT_SLOTS = range(1, 5)
"""Passes fold or pack the constants that those ops read in these places."""


@dataclass(frozen=True)
class Edits:
    pins: Pins = field(default_factory=Pins)
    starts: Sequence[str] = ()
    """These inner values become inputs, and so does what these layers read."""
    outputs: Sequence[str] = ()
    trim: Trim = field(default_factory=Trim)
    freezes_initializers: bool = False
    trusts_dim_names: bool = False
    wrt: Sequence[str] = ()
    """These globs match the inputs and weights that get gradients."""

    def apply(self, model: ir.Model) -> bool:
        """Return whether the model's file can no longer serve as the reference for it."""
        TRUSTS_DIM_NAMES.set(model, self.trusts_dim_names)
        frozen = []
        if self.freezes_initializers:
            frozen = [value for value in model.graph.inputs if value.is_initializer()]
        for value in frozen:
            model.graph.inputs.remove(value)
        shapes = self.pins.shapes
        inner = {value.name for node in model.graph for value in node.outputs if self.starts}
        of_starts = {name: sizes for name, sizes in shapes.items() if name in inner}
        of_inputs = {name: sizes for name, sizes in shapes.items() if name not in of_starts}
        outputs, is_cut = self.outputs, bool(self.starts or self.outputs)
        if outputs and of_inputs:  # A node that goes does not have to follow the new shapes.
            _cut_by_name(model, (), outputs, kept=list(model.graph.inputs))
            outputs = ()
        was_resized = pin_sizes(model, replace(self.pins, shapes=of_inputs))
        if is_cut:
            _cut_by_name(model, self.starts, outputs, kept=())
            pin_sizes(model, replace(self.pins, shapes=of_starts, dims={}))
        was_trimmed = self.trim.apply(model)
        was_opened = _mark_for_gradients(model, self.wrt)
        return is_cut or was_resized or was_trimmed or was_opened or bool(frozen)


def overridable_weights(model: ir.Model) -> list[ir.Value]:
    """Return the inputs with defaults that passes could make use of, if they were constants."""

    def gains(node: ir.Node, index: int) -> bool:
        is_foldable = all(v.const_value is not None for v in dependencies(node))
        return is_foldable or (node.op_type in _WEIGHTED and index in _WEIGHT_SLOTS)

    defaults = (value for value in model.graph.inputs if value.is_initializer())
    return [value for value in defaults if any(gains(*use) for use in value.uses())]


def wrt_inputs(model: ir.Model) -> list[ir.Value]:
    inputs = {value.name: value for value in model.graph.inputs}
    return [inputs[name] for name in _WRT.get(model) or ()]


def _mark_for_gradients(model: ir.Model, patterns: Sequence[str]) -> bool:
    """Return whether a weight had to become an input."""
    graph = model.graph
    values = {value.name or "": value for value in (*graph.inputs, *graph.initializers.values())}
    floats = [
        name for name, v in values.items() if v.dtype is not None and v.dtype.is_floating_point()
    ]
    chosen: list[str] = []
    for pattern in _split_at_commas(patterns, values):
        if pattern in values and pattern not in floats:
            raise InputError(f"{pattern!r} is not of a float type, so it has no gradient")
        if pattern in values:
            matches = [pattern]
        else:
            matches = [name for name in floats if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            hint = suggestion(pattern, floats, or_list=len(floats) < 10)
            raise InputError(f"no float input or initializer matches {pattern!r}. {hint}".strip())
        chosen += matches
    chosen = list(dict.fromkeys(chosen))
    if chosen:
        _WRT.set(model, chosen)
    weights = [values[name] for name in chosen if not values[name].is_graph_input()]
    graph.inputs.extend(weights)
    return bool(weights)


def _cut_by_name(
    model: ir.Model, starts: Sequence[str], outputs: Sequence[str], kept: Container[ir.Value]
) -> None:
    graph = model.graph
    values = {value.name or "": value for value in defined_values(graph)}
    annotate(model, Facts(model))

    varying = varying_values(graph)

    def named(name: str, ends: Callable[[list[list[ir.Node]]], list[ir.Value]]) -> list[ir.Value]:
        if name and name in values:
            found = [values[name]]
        elif layers := nodes_by_layer(graph, name):
            # Layers also share sizes and constants, which are no data of theirs.
            found = [value for value in ends(list(layers.values())) if value in varying]
            if not found:
                raise InputError(f"the layer {name!r} computes nothing from the inputs' values")
        else:
            hint = layer_hint(name, graph) or suggestion(name, values, or_list=False)
            hint = hint or "`graphpass dump` shows the names"
            raise InputError(f"the main graph has no value or layer {name!r}. {hint}")
        for value in found:
            if value.type is None:
                problem = f"the graph cannot be cut at {value.name!r}, as its type is not known"
                raise InputError(problem)
        return found

    firsts = {name: named(name, _read_by) for name in _split_at_commas(starts, values)}
    lasts = (v for name in _split_at_commas(outputs, values) for v in named(name, _given_by))
    sources = list(dict.fromkeys(value for found in firsts.values() for value in found))
    names = {name: {value.name for value in found} for name, found in firsts.items()}
    cut(model, sources, list(dict.fromkeys(lasts)) or list(graph.outputs), kept)
    for name, own in names.items():
        if own.isdisjoint(value.name for value in graph.inputs):
            raise InputError(f"no output depends on {name!r}")


def _read_by(layers: list[list[ir.Node]]) -> list[ir.Value]:
    nodes = dict.fromkeys(node for layer in layers for node in layer)
    return [v for node in nodes for v in dependencies(node) if v.producer() not in nodes]


def _given_by(layers: list[list[ir.Node]]) -> list[ir.Value]:
    return [value for layer in layers for value in escaping_values(layer)]


def _split_at_commas(entries: Sequence[str], names: Container[str]) -> list[str]:
    """An entry may be several names with commas between them, unless it is one itself."""
    found = []
    for entry in entries:
        found += [entry] if entry in names else entry.split(",")
    return found


def cut(
    model: ir.Model,
    starts: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    kept: Container[ir.Value],
) -> None:
    """Leave only what computes the outputs. An input that nothing reads goes, unless kept."""
    graph = model.graph
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    scope = Scope(graph, model.opset_imports, False, Names(model))
    for old in starts:
        if old.is_graph_input():
            continue
        new = ir.Value(type=old.type, shape=old.shape)
        take_name(scope, old, new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.inputs.append(new)
    remove_dead_code(graph, lambda node: True)
    for value in [value for value in graph.inputs if not is_used(value) and value not in kept]:
        graph.inputs.remove(value)
        graph.initializers.pop(value.name or "", None)
