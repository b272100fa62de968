"""This module creates nodes in the form that a scope's opset expects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.graph.constants import Array
from graphpass.graph.layers import Layers, layers_of, layers_of_all, set_layers
from graphpass.graph.scope import Scope

SLICE_BY_INPUTS_SINCE = 10
SPLIT_BY_INPUT_SINCE = 13
_SQUEEZE_BY_INPUT_SINCE = 13
_SUM_BY_INPUT_SINCE = 13
_REDUCE_BY_INPUT_SINCE = 18


class Builder:
    """A builder inserts nodes before an anchor node, or else at the end of the graph.

    They get the layers of the `origins`, whose work they do. The default is the anchor.
    """

    def __init__(
        self, scope: Scope, before: ir.Node | None = None, origins: Sequence[ir.Node] = ()
    ) -> None:
        self.scope = scope
        self.created: list[ir.Node] = []
        self._before = before
        self._origins = origins or [*filter(None, [before])]

    def insert(self, node: ir.Node, layers: Layers = ()) -> ir.Node:
        """Name a new node and its outputs, and add it to the graph."""
        stem = node.op_type.lower()
        node.name = self.scope.names.fresh(node.op_type)
        set_layers(node, layers or layers_of_all(self._origins))
        for output in node.outputs:
            if output.name is None:
                output.name = self.scope.names.fresh(stem)
        if self._before is None:
            self.scope.graph.append(node)
        else:
            self.scope.graph.insert_before(self._before, node)
        self.created.append(node)
        return node

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.insert(ir.node(op_type, inputs, attributes)).outputs[0]

    def like(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
        """Apply the op and attributes of `node`, which holds no subgraph, to other inputs."""
        attributes = list(node.attributes.values())
        copy = ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=len(node.outputs))
        return self.insert(copy, layers_of(node))

    def constant(self, data: Array | ir.TensorProtocol, name: str | None = None) -> ir.Value:
        tensor = ir.Tensor(data) if isinstance(data, np.ndarray) else data
        if self.scope.in_function:  # functions have no initializers
            return self.op("Constant", value=tensor)
        value = ir.Value(
            name=name or self.scope.names.fresh("constant"),
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        self.scope.graph.register_initializer(value)
        return value

    def ints(self, values: Sequence[int]) -> ir.Value:
        return self.constant(np.array(values, np.int64))

    def scalar(self, number: float, dtype: ir.DataType) -> ir.Value:
        return self.constant(np.array(number, dtype.numpy()))

    def concat(self, values: Sequence[ir.Value], axis: int) -> ir.Value:
        return self.op("Concat", *values, axis=axis)

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.op("Reshape", value, self.ints(shape))

    def split(self, value: ir.Value, axis: int, sizes: Sequence[int]) -> Sequence[ir.Value]:
        if self.scope.opset >= SPLIT_BY_INPUT_SINCE:
            return self.split_by(value, axis, self.ints(sizes), len(sizes))
        attributes: dict[str, Any] = {"axis": axis, "split": list(sizes)}
        return self.insert(ir.node("Split", [value], attributes, num_outputs=len(sizes))).outputs

    def split_by(
        self, value: ir.Value, axis: int, sizes: ir.Value, count: int
    ) -> Sequence[ir.Value]:
        """Split by sizes that are computed at run time. This needs opset 13."""
        node = ir.node("Split", [value, sizes], {"axis": axis}, num_outputs=count)
        return self.insert(node).outputs

    def slice(self, value: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
        if self.scope.opset >= SLICE_BY_INPUTS_SINCE:
            return self.op("Slice", value, self.ints([start]), self.ints([stop]), self.ints([axis]))
        return self.op("Slice", value, starts=[start], ends=[stop], axes=[axis])

    def dim(self, value: ir.Value, axis: int) -> ir.Value:
        """Return the size of one axis, as a vector of one element."""
        return self.op("Gather", self.op("Shape", value), self.ints([axis]))

    def unsqueeze(self, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self._with_axes("Unsqueeze", value, axes, _SQUEEZE_BY_INPUT_SINCE)

    def squeeze(self, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self._with_axes("Squeeze", value, axes, _SQUEEZE_BY_INPUT_SINCE)

    def mean(self, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        return self._with_axes("ReduceMean", value, axes, _REDUCE_BY_INPUT_SINCE)

    def reduce(
        self, kind: str, value: ir.Value, axes: Sequence[int], keepdims: bool = False
    ) -> ir.Value:
        since = _SUM_BY_INPUT_SINCE if kind == "Sum" else _REDUCE_BY_INPUT_SINCE
        return self._with_axes(f"Reduce{kind}", value, axes, since, keepdims=int(keepdims))

    def _with_axes(
        self, op_type: str, value: ir.Value, axes: Sequence[int], since: int, **attributes: Any
    ) -> ir.Value:
        if self.scope.opset >= since:
            return self.op(op_type, value, self.ints(axes), **attributes)
        return self.op(op_type, value, axes=list(axes), **attributes)
