"""Storing an op's weights in the order in which a kernel reads them.

onnxruntime gives a custom op no way to replace a weight, so packing at load time would hold each
twice. The model stores them packed, and the op moves into a function that first unpacks them.
Without the library, onnxruntime inlines that function and folds the unpacking away.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.tied_tables import look_up_in_panels, lookups_of
from graphpass.graph.builder import Builder
from graphpass.graph.constants import Array
from graphpass.graph.edit import remove_orphans, replace_node
from graphpass.graph.outline import new_function
from graphpass.graph.scope import Scope, function_scope
from graphpass.graph.tensors import derived_tensor
from graphpass.graph.walk import operand, operands, users
from graphpass.kernels.products import PANEL, PRODUCT, MatMul, Product
from graphpass.ops.purity import is_pure
from graphpass.passes.weights import is_weight_of, weight_reader

OPSET_SINCE = 8


@dataclass(frozen=True)
class Step:
    """Reshape to `shape`, then either transpose, or pad one axis with zeros to whole panels."""

    shape: tuple[int, ...]
    order: tuple[int, ...] = ()
    padded_axis: int | None = None

    @property
    def result(self) -> tuple[int, ...]:
        if self.padded_axis is None:
            return tuple(self.shape[axis] for axis in self.order)
        return tuple(
            n + -n % PANEL * (axis == self.padded_axis) for axis, n in enumerate(self.shape)
        )

    def on_array(self, array: Array) -> Array:
        array = array.reshape(self.shape)
        if self.padded_axis is None:
            return array.transpose(self.order)
        return np.concatenate([array, self._zeros()], self.padded_axis)

    def on_value(self, builder: Builder, value: ir.Value) -> ir.Value:
        value = builder.op("Reshape", value, builder.ints(self.shape))
        if self.padded_axis is None:
            return builder.op("Transpose", value, perm=self.order)
        return builder.concat([value, builder.constant(self._zeros())], self.padded_axis)

    def undo(self, builder: Builder, value: ir.Value) -> ir.Value:
        if self.order == (0,):
            return value
        if self.padded_axis is None:
            return builder.op("Transpose", value, perm=np.argsort(self.order).tolist())
        return builder.slice(value, self.padded_axis, 0, self.shape[self.padded_axis])

    def _zeros(self) -> Array:
        pairs = zip(self.shape, self.result, strict=True)
        return np.zeros([new - old or old for old, new in pairs], np.float32)


def into_panels(before: tuple[int, ...], columns: int, after: tuple[int, ...]) -> list[Step]:
    """The steps that cut one axis into panels, and make the position in a panel the last axis."""
    axis = len(before)
    panels = (*before, -(-columns // PANEL), PANEL, *after)
    # A matmul's columns come after its depth, and a convolution's before.
    order = (*range(axis + 1), *range(axis + 2, len(panels)), axis + 1) if after else (1, 0, 2)
    padding = [Step((*before, columns, *after), padded_axis=axis)] if columns % PANEL else []
    return [*padding, Step(panels, order)]


@dataclass(frozen=True)
class Plan:
    product: Product
    weight_shape: tuple[int, ...]
    steps: tuple[Step, ...]


Fallback = Callable[[Builder, ir.Node, list[ir.Value]], ir.Value]
"""Builds, from the op's usual inputs, what onnxruntime runs when there is no library."""


def pack(
    model: ir.Model, scope: Scope, plans: Iterable[tuple[ir.Node, Plan]], fallback: Fallback
) -> int:
    """Replace each node, whose second input is its weight, with a call. Return how many."""
    readers: dict[tuple[ir.Value, tuple[Step, ...]], list[tuple[ir.Node, Plan]]] = defaultdict(list)
    for node, plan in plans:
        readers[operand(node, 1), plan.steps].append((node, plan))
    functions: dict[tuple[Plan, int], ir.Function] = {}
    for (weight, steps), sites in readers.items():
        builder, nodes = Builder(scope, before=sites[0][0]), [node for node, _ in sites]
        is_matmul = isinstance(sites[0][1].product, MatMul) and set(users(weight)) == set(nodes)
        if is_matmul and not weight.is_graph_output() and (lookups := lookups_of(weight, scope)):
            steps = (*steps, Step((math.prod(steps[-1].result),), order=(0,)))
            sites = [(node, replace(plan, steps=steps)) for node, plan in sites]
            packed, (width, rows) = _stored(builder, weight, steps), sites[0][1].weight_shape
            for gather in lookups:
                look_up_in_panels(scope, gather, packed, rows, width)
        else:
            packed = _packed(builder, weight, steps, nodes)
        for node, plan in sites:
            key = plan, len(operands(node))
            if key not in functions:
                functions[key] = _function(model, scope, node, plan, fallback)
            image, _, *bias = operands(node)
            call = ir.Node(functions[key].domain, functions[key].name, [image, packed, *bias])
            Builder(scope, before=node).insert(call)
            call.name = node.name
            replace_node(scope, node, call.outputs)
        remove_orphans([weight], is_pure)
    return sum(map(len, readers.values()))


def _packed(
    builder: Builder, weight: ir.Value, steps: tuple[Step, ...], readers: list[ir.Node]
) -> ir.Value:
    if steps and is_weight_of(weight, readers):
        return _stored(builder, weight, steps)
    # Others need the weight as it is. onnxruntime folds these nodes, and the file does not grow.
    for step in steps:
        weight = step.on_value(builder, weight)
    return weight


def _stored(builder: Builder, weight: ir.Value, steps: tuple[Step, ...]) -> ir.Value:
    read = weight_reader(weight)

    def packed() -> Array:
        return functools.reduce(lambda array, step: step.on_array(array), steps, read())

    return builder.constant(derived_tensor(packed, ir.DataType.FLOAT, steps[-1].result))


def _function(
    model: ir.Model, caller: Scope, node: ir.Node, plan: Plan, fallback: Fallback
) -> ir.Function:
    function = new_function(model, caller, f"packed_{node.op_type.lower()}")
    function.meta[PRODUCT] = plan.product
    inputs = [ir.Value(name=f"in{index}") for index in range(len(operands(node)))]
    function.inputs.extend(inputs)
    builder = Builder(function_scope(function, caller.names))
    earlier_shapes = [plan.weight_shape, *(step.result for step in plan.steps)]
    for step, shape in reversed(list(zip(plan.steps, earlier_shapes, strict=False))):
        inputs[1] = step.undo(builder, inputs[1])
        if shape != step.shape:
            inputs[1] = builder.op("Reshape", inputs[1], builder.ints(shape))
    function.outputs.append(fallback(builder, node, inputs))
    return function
