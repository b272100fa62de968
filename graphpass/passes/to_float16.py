"""Under `--precision 16 --target portable`, this pass makes a standard model of float16.

    p = MatMul (x, w)          half = Cast <to = FLOAT16> (x)
    y = Exp (p)          ->    p = MatMul (half, w as float16)
                               wide = Cast <to = FLOAT> (p)
                               y = Exp (wide)

The search says which nodes and weights. The inputs and outputs of every graph keep their types.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_tensor
from graphpass.graph.edit import take_name
from graphpass.graph.scope import Scope
from graphpass.graph.tensors import derived_tensor
from graphpass.graph.walk import nested_nodes, operands
from graphpass.passes.base import Context, Pass
from graphpass.passes.float16_limits import is_weight, narrow_slots

HALF, SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT

Part: TypeAlias = ir.Node | ir.Value
"""A node, or a weight."""


def parts_of(model: ir.Model) -> list[Part]:
    """List the nodes, each after the weights that it is the first to read."""
    nodes = nested_nodes(model.graph)
    return list(dict.fromkeys(part for node in nodes for part in with_weights(node)))


def with_weights(node: ir.Node) -> list[Part]:
    return [*(value for value in operands(node) if is_weight(value)), node]


@dataclass(frozen=True)
class ToFloat16(Pass):
    """Compute and store in float16 what `--precision 16` has chosen."""

    _chosen: Set[int] = frozenset()
    """These are positions in `parts_of`."""

    def run(self, context: Context) -> None:
        if not self._chosen:
            return
        parts, opset = parts_of(context.model), context.model.opset_imports[""]
        chosen = [parts[index] for index in sorted(self._chosen)]
        nodes = [part for part in chosen if isinstance(part, ir.Node)]
        slots = {node: narrow_slots(node, context.facts, opset) for node in nodes}
        converter = _Converter({part for part in chosen if isinstance(part, ir.Value)}, slots)
        for scope in [scope for scope in context.scopes() if not scope.in_function]:
            converter.convert(scope)
        context.count("nodes in float16", len(nodes))
        context.count("weights in float16", len(chosen) - len(nodes))
        context.drop_unread_constants()
        context.facts.refresh()


class _Converter:
    def __init__(
        self, weights: set[ir.Value], slots: dict[ir.Node, tuple[list[int], list[int]]]
    ) -> None:
        self._weights, self._slots = weights, slots
        self._halves = {node.outputs[i] for node, (_, own) in slots.items() for i in own}
        self._constants: dict[ir.Value, ir.Value] = {}
        self._casts: dict[tuple[ir.Graph, ir.Value], ir.Value] = {}

    def convert(self, scope: Scope) -> None:
        for node in list(scope.graph):
            narrow = self._slots[node][0] if node in self._slots else ()
            for index, value in enumerate(node.inputs):
                if value is not None:
                    own = self._as_read(scope, node, value, wants_half=index in narrow)
                    node.replace_input_with(index, own)
        for index, value in enumerate(scope.graph.outputs):
            if value in self._halves:
                wide = self._cast(Builder(scope), value, SINGLE)
                if not wide.is_graph_output():
                    take_name(scope, value, wide)
                wide.type, wide.shape, wide.doc_string = value.type, value.shape, value.doc_string
                wide.metadata_props.update(value.metadata_props)
                scope.graph.outputs[index] = wide
        for value in (value for node in scope.graph for value in node.outputs):
            if value in self._halves and value.type is not None:
                value.type = ir.TensorType(HALF)

    def _as_read(
        self, scope: Scope, reader: ir.Node, value: ir.Value, wants_half: bool
    ) -> ir.Value:
        if value in self._weights or (wants_half and constant_tensor(value) is not None):
            value = self._stored(scope, value)
        if (value in self._halves) == wants_half or reader.op_type in ("Shape", "Size"):
            return value
        return self._cast(Builder(scope, before=reader), value, HALF if wants_half else SINGLE)

    def _cast(self, builder: Builder, value: ir.Value, to: ir.DataType) -> ir.Value:
        if (key := (builder.scope.graph, value)) not in self._casts:
            self._casts[key] = builder.op("Cast", value, to=to)
        return self._casts[key]

    def _stored(self, scope: Scope, value: ir.Value) -> ir.Value:
        if value not in self._constants:
            tensor, graph = constant_tensor(value), value.graph
            assert tensor is not None and isinstance(graph, ir.Graph)
            half = derived_tensor(
                lambda: tensor.numpy().astype(np.float16), HALF, tensor.shape.numpy()
            )
            owner = Builder(replace(scope, graph=graph))
            self._constants[value] = owner.constant(half, scope.names.unique(f"{value.name}.half"))
            self._halves.add(self._constants[value])
        return self._constants[value]
