"""This module fixes the sizes of a model's inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from graphpass.errors import InputError, suggestion
from graphpass.frontends.held_sizes import holder_of_size
from graphpass.graph.names import node_label
from graphpass.graph.walk import nested_graphs
from graphpass.shapes.analysis import Facts
from graphpass.shapes.annotate import declared_names
from graphpass.shapes.fact import Fact


@dataclass(frozen=True)
class Pins:
    shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    """The shape for each input's name, in which a string names a dynamic dim."""
    dims: Mapping[str, int] = field(default_factory=dict)
    """The size for each dynamic dim's name."""


def dim_names(model: ir.Model) -> set[str]:
    return {name for value in model.graph.inputs for name in declared_names(value) if name}


def declare(value: ir.Value, fact: Fact) -> None:
    """Give an input or output the type and the fixed sizes that are proven, if it has none."""
    if value.type is None and fact.dtype is not None:
        value.type = ir.TensorType(fact.dtype)
    if value.shape is None and value.type is not None and fact.shape is not None:
        value.shape = ir.Shape(size if isinstance(size, int) else None for size in fact.shape)


def pin_sizes(model: ir.Model, pins: Pins) -> bool:
    """Write the sizes into the inputs, and into the outputs whose sizes then follow.

    Return whether one that was fixed has changed, so that the original would refuse it.
    """
    if not pins.shapes and not pins.dims:
        return False
    changes: dict[int | str, list[tuple[str, int]]] = defaultdict(list)
    inputs = {value.name or "": value for value in model.graph.inputs}
    for name, sizes in pins.shapes.items():
        if name not in inputs:
            raise InputError(f"the model has no input {name!r}. {suggestion(name, inputs)}")
        for axis in _changed_axes(inputs[name], sizes):
            changes[sizes[axis]].append((name, axis))
    for size, axes in changes.items():
        _refuse_if_held(model, axes, size)
    for name, sizes in pins.shapes.items():
        inputs[name].shape = ir.Shape(sizes)
    known = dim_names(model)
    for name, size in pins.dims.items():
        if name not in known:
            raise InputError(f"no input has a dim {name!r}. {suggestion(name, sorted(known))}")
        if size < 0:
            raise InputError(f"the dim {name!r} cannot have the size {size}")
    for value in inputs.values():
        _set_known(value, [pins.dims.get(name or "") for name in declared_names(value)])
    facts = Facts(model)
    if changes:
        _forget_sizes(model)
    for value in model.graph.outputs:
        _set_known(value, facts[value].shape or ())
    return bool(changes)


def _forget_sizes(model: ir.Model) -> None:
    """What the model declares of its other values may follow from the sizes that it had."""
    for graph in nested_graphs(model.graph):
        inner_inputs = () if graph is model.graph else graph.inputs
        for value in (*inner_inputs, *(value for node in graph for value in node.outputs)):
            if value.shape is not None:
                value.shape = ir.Shape(None if isinstance(d, int) else d for d in value.shape)


def _refuse_if_held(model: ir.Model, axes: Sequence[tuple[str, int]], size: int | str) -> None:
    if (node := holder_of_size(model, axes)) is not None:
        name, axis = axes[0]
        raise InputError(
            f"axis {axis} of the input {name!r} cannot become {size}, as the {node.op_type} "
            f"{node_label(node)!r} is built for its old size. Export the model with a dynamic axis"
        )


def _changed_axes(value: ir.Value, sizes: Sequence[int | str]) -> list[int]:
    """Return the axes that were fixed at another size."""
    if not isinstance(value.type, ir.TensorType):
        raise InputError(f"the input {value.name!r} is not a tensor, so it has no shape to set")
    wanted = "x".join(map(str, sizes))
    declared = list(sizes if value.shape is None else value.shape)
    if len(declared) != len(sizes):
        raise InputError(
            f"the input {value.name!r} has {len(declared)} axes, but {wanted} does not"
        )
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise InputError(f"the input {value.name!r} cannot have the shape {wanted}")
    pairs = enumerate(zip(declared, sizes, strict=True))
    return [axis for axis, (old, new) in pairs if isinstance(old, int) and 0 <= old != new]


def _set_known(value: ir.Value, sizes: Sequence[object]) -> None:
    if value.shape is not None and len(value.shape) == len(sizes):
        pairs = zip(value.shape, sizes, strict=True)
        value.shape = ir.Shape(new if isinstance(new, int) else old for old, new in pairs)
