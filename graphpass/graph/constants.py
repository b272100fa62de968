"""These functions find the values that are known before the model runs."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphpass.graph.walk import dependencies

Array = NDArray[Any]


def tensor_of(attribute: ir.Attr) -> ir.TensorProtocol:
    """Do what `as_tensor` does, without its slow check against a protocol."""
    tensor: ir.TensorProtocol = attribute.value
    return tensor


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the tensor that `value` always holds. Its data is not read."""
    if value is None:
        return None
    producer = value.producer()
    if producer is None:
        # An initializer that is also an input is a default, which the caller may override.
        return None if value.is_graph_input() else value.const_value
    if producer.op_type != "Constant" or producer.domain != "":
        return None
    for name, attribute in producer.attributes.items():
        if attribute.is_ref():
            return None
        if name == "value":
            return tensor_of(attribute)
        if name in ("value_float", "value_floats"):
            return ir.Tensor(np.array(attribute.value, np.float32))
        if name in ("value_int", "value_ints"):
            return ir.Tensor(np.array(attribute.value, np.int64))
    return None


def constant_array(value: ir.Value | None) -> Array | None:
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()


def constant_scalar(value: ir.Value | None) -> Array | None:
    """Return the constant's array, if it has exactly one element. Its rank may be above 0."""
    tensor = constant_tensor(value)
    return tensor.numpy() if tensor is not None and tensor.size == 1 else None


def constant_number(value: ir.Value | None, rank: int) -> float | None:
    """Return a constant of one element, if it adds no axis to a tensor of this rank."""
    scalar = constant_scalar(value)
    return float(scalar.item()) if scalar is not None and scalar.ndim <= rank else None


def constant_derived(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes of a sorted graph that read only constants, directly or indirectly."""
    found: set[ir.Node] = set()
    for node in graph:
        values = dependencies(node)
        if values and all(v.producer() in found or constant_tensor(v) is not None for v in values):
            found.add(node)
    return found
