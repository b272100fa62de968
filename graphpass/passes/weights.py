"""Passes meet a weight as a stored constant, perhaps behind a Transpose."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from graphpass.graph.constants import Array, constant_tensor
from graphpass.graph.walk import operand, use_count, users
from graphpass.ops.standard import attribute, produced_by


def stored_weight(value: ir.Value) -> ir.Value | None:
    """Return the constant that `value` is, or is the transpose of."""
    transpose = produced_by(value, "Transpose")
    source = value if transpose is None else operand(transpose, 0)
    return source if constant_tensor(source) is not None else None


def weight_reader(value: ir.Value) -> Callable[[], Array]:
    """Return a function that gives the weight's array, whatever has become of the graph."""
    tensor, transpose = constant_tensor(stored_weight(value)), produced_by(value, "Transpose")
    assert tensor is not None
    if transpose is None:
        return tensor.numpy
    order = attribute(transpose, "perm")
    return lambda: tensor.numpy().transpose(order)


def is_weight_of(value: ir.Value, readers: Iterable[ir.Node]) -> bool:
    """Tell whether the stored weight is not needed once the readers do without it."""
    stored = stored_weight(value)
    if stored is None or stored.is_graph_output() or value.is_graph_output():
        return False
    return (stored is value or use_count(stored) == 1) and set(users(value)) <= set(readers)
