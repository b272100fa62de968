"""This module fixes the sizes of a model's inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import onnx_ir as ir

from graphpass.errors import InputError, suggestion
from graphpass.frontends.batch.flow import BATCH, Batch, Flow
from graphpass.frontends.batch.rewrite import free_batch
from graphpass.frontends.held_sizes import holder_of_size
from graphpass.graph.names import describe_node
from graphpass.graph.walk import nested_graphs
from graphpass.shapes.analysis import TRUSTS_DIM_NAMES, Facts
from graphpass.shapes.annotate import declared_names
from graphpass.shapes.fact import Fact

_Axes: TypeAlias = Sequence[tuple[str, int]]
_Change: TypeAlias = tuple[int | str, bool]
"""A new size, and whether the dim is called a batch."""


@dataclass(frozen=True)
class Pins:
    shapes: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    """The shape for each input's name, in which a string names a dynamic dim."""
    dims: Mapping[str, int] = field(default_factory=dict)
    """The size for each dynamic dim's name."""
    batch: Collection[tuple[str, int]] = ()
    """These axes of the inputs are known to be the batch, whatever they are called."""
    fold: Callable[[ir.Model], None] = lambda model: None
    """This inlines calls and folds constants, which shows the sizes that an exporter computes."""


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
    inputs = {value.name or "": value for value in model.graph.inputs}
    changes: dict[_Change, list[tuple[str, int]]] = defaultdict(list)
    for name, sizes in pins.shapes.items():
        if name not in inputs:
            raise InputError(f"the model has no input {name!r}. {suggestion(name, inputs)}")
        for axis in _changed_axes(inputs[name], sizes):
            is_named = "batch" in str(sizes[axis]).lower() or (name, axis) in pins.batch
            changes[sizes[axis], is_named].append((name, axis))
    batch = _possible_batch(model, changes)
    for key, axes in changes.items():
        if key != batch:
            _refuse_if_held(holder_of_size(model, axes), axes, key[0])
    if batch is not None:
        # Its constants are rewritten for the sizes that the other dims will have.
        for name, sizes in pins.shapes.items():
            shape = list(sizes)
            for axis in (axis for each, axis in changes[batch] if each == name):
                shape[axis] = _old_size(model, [(name, axis)])
            inputs[name].shape = ir.Shape(shape)
        holder = _free(model, changes[batch], batch[1], pins)
        _refuse_if_held(holder, changes[batch], batch[0])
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
    if names := [size for size, _ in changes if isinstance(size, str)]:
        _name_dims(model, names)
    return bool(changes)


def _name_dims(model: ir.Model, names: Collection[str]) -> None:
    """Give the outputs the names of the dims that have become dynamic."""
    trusted = TRUSTS_DIM_NAMES.get(model)
    TRUSTS_DIM_NAMES.set(model, True)
    facts = Facts(model)
    TRUSTS_DIM_NAMES.set(model, bool(trusted))
    for value in model.graph.outputs:
        shape = facts[value].shape or ()
        if value.shape is not None and len(value.shape) == len(shape):
            own = (None if isinstance(d, int) or not d.atom else d.atom.name for d in shape)
            pairs = zip(value.shape, own, strict=True)
            value.shape = ir.Shape(new if new in names else old for old, new in pairs)


def _forget_sizes(model: ir.Model) -> None:
    """What the model declares of its other values may follow from the sizes that it had."""
    for graph in nested_graphs(model.graph):
        inner_inputs = () if graph is model.graph else graph.inputs
        for value in (*inner_inputs, *(value for node in graph for value in node.outputs)):
            if value.shape is not None:
                value.shape = ir.Shape(None if isinstance(d, int) else d for d in value.shape)


def _possible_batch(model: ir.Model, changes: Mapping[_Change, _Axes]) -> _Change | None:
    """Return the change of the dim that is called a batch, or else that of the first axes."""
    named = [key for key in changes if key[1]]
    first = [key for key, axes in changes.items() if all(axis == 0 for _, axis in axes)]
    fitting = (key for key in named or first if _old_size(model, changes[key]))
    return None if BATCH.is_set(model) else next(fitting, None)


def _old_size(model: ir.Model, axes: _Axes) -> int:
    """Return 0 unless they all have one size."""
    shapes = {value.name: list(value.shape or ()) for value in model.graph.inputs}
    size, *others = {shapes[name][axis] for name, axis in axes}
    return size if isinstance(size, int) and not others else 0


def _free(model: ir.Model, axes: _Axes, is_named: bool, pins: Pins) -> ir.Node | None:
    """Let a batch have any size, and return a node that still holds the old one.

    A dim that is not called a batch, and that nothing holds, need not be one.
    """
    batch = Batch(axes, _old_size(model, axes), is_held=True)
    if holder_of_size(model, axes) is None:
        folded = _folded(model.clone(), axes, pins)
        is_held = holder_of_size(folded, axes) is not None
        if not is_held and not is_named:
            return None
        batch = replace(batch, is_held=is_held or Flow(folded, batch).first_mixer() is not None)
    BATCH.set(model, batch)
    if not batch.is_held:
        return None
    if (mixer := free_batch(_folded(model, axes, pins), batch)) is not None:
        raise mixes_rows(mixer)
    return holder_of_size(model, axes, trusts_reshapes=True)


def _refuse_if_held(node: ir.Node | None, axes: _Axes, size: int | str) -> None:
    if node is not None:
        name, axis = axes[0]
        raise InputError(
            f"axis {axis} of the input {name!r} cannot become {size}, as {describe_node(node)} "
            "is built for its old size. Export the model with a dynamic axis"
        )


def _folded(model: ir.Model, axes: _Axes, pins: Pins) -> ir.Model:
    """The batch is dynamic meanwhile, so that what the model computes from its size stays."""
    declared = {value: value.shape for value in model.graph.inputs}
    for value, shape in declared.items():
        if shape is not None:
            sizes = enumerate(shape)
            value.shape = ir.Shape(None if (value.name, i) in axes else dim for i, dim in sizes)
    pins.fold(model)
    for value, shape in declared.items():
        value.shape = shape
    return model


def mixes_rows(node: ir.Node) -> InputError:
    return InputError(
        f"its batch cannot change, as {describe_node(node)} would not give each row the result "
        "that it has alone. Export the model with a dynamic batch"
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
