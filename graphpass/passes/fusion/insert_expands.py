"""The insert-expands pass gives all operands of an op in a group the same shape.

    y = Add (x, bias)     ->    shape = Shape (x)
                                wide = Expand (bias, shape)
                                y = Add (x, wide)

It also moves each Split up to the group's inputs. In this explicit form, code generation needs one
rule: an Expand is a stride of 0, and a Split is an offset.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_array
from graphpass.graph.order import producers
from graphpass.graph.scope import function_scope
from graphpass.graph.state import Key
from graphpass.graph.walk import is_used, operand, operands, reachable
from graphpass.kernels.anchor import ANCHOR
from graphpass.kernels.formulas import FORMULAS
from graphpass.ops.standard import standard_op
from graphpass.passes.base import Context, Pass
from graphpass.shapes import dims
from graphpass.shapes.dims import Shape

COMPACT: Key[ir.Function] = Key("compact_form", lambda body: " ".join(n.op_type for n in body))
"""The function that an explicit function was made from."""


@dataclass(frozen=True)
class InsertExpands(Pass):
    """In each group, make every broadcast an Expand and move every Split up to the inputs."""

    def run(self, context: Context) -> None:
        for function, calls in context.groups().items():
            if not COMPACT.is_set(function) and not ANCHOR.is_set(function):
                explicit = make_explicit(context, function, [call for _, call in calls])
                context.model.functions[function.identifier()] = explicit
                context.count("groups made explicit")
                context.count("expands", sum(node.op_type == "Expand" for node in explicit))


def make_explicit(context: Context, compact: ir.Function, calls: Sequence[ir.Node]) -> ir.Function:
    """Return an equivalent function, in which the operands of each op have one shape."""
    body = ir.Graph([], [], nodes=[], opset_imports=dict(compact.opset_imports))
    explicit = ir.Function(compact.domain, compact.name, graph=body, attributes=[])
    COMPACT.set(explicit, compact)
    # What is proven of one call's arguments says nothing about another's.
    arguments = calls[0].inputs if len(calls) == 1 else [None] * len(compact.inputs)
    shapes = {v: fact.shape for v, fact in context.facts.inside(compact, arguments).items()}
    _ExpandInserter(Builder(function_scope(explicit, context.names)), shapes).copy(compact.graph)
    return explicit


class _ExpandInserter:
    def __init__(self, builder: Builder, shapes: dict[ir.Value, Shape | None]) -> None:
        self._builder = builder
        self._shapes = shapes
        self._copies: dict[ir.Value, ir.Value] = {}

    def copy(self, source: ir.Graph) -> None:
        body = self._builder.scope.graph
        for value in source.inputs:
            self._copies[value] = ir.Value(name=value.name)
            body.inputs.append(self._copies[value])
        cones = {node: _cone(node) for node in source if node.op_type == "Split"}
        moved = {node for cone in cones.values() for node in cone}
        for node in source:
            if node in cones:
                self._move_split(node, cones[node])
            elif node not in moved:
                is_pointwise = standard_op(node) in FORMULAS
                expanded = self._expanded(operands(node)) if is_pointwise else self._copies
                self._copies.update(self._clone(node, expanded))
        body.outputs.extend(self._copies[value] for value in source.outputs)

    def _clone(self, node: ir.Node, inputs: dict[ir.Value, ir.Value]) -> dict[ir.Value, ir.Value]:
        """Copy a node onto `inputs`, and give the copies of its results."""
        copied = [value and (inputs.get(value) or self._copies[value]) for value in node.inputs]
        return dict(zip(node.outputs, self._builder.like(node, copied).outputs, strict=True))

    def _expanded(self, values: Sequence[ir.Value]) -> dict[ir.Value, ir.Value]:
        """Return each value that is no immediate, at the shape that they all broadcast to."""
        tensors = [value for value in dict.fromkeys(values) if constant_array(value) is None]
        if len(tensors) < 2:
            return {value: self._copies[value] for value in tensors}
        shapes = [known for value in tensors if (known := self._shapes[value]) is not None]
        common = dims.broadcast(shapes) if len(shapes) == len(tensors) else None
        full = [v for v in tensors if common is not None and self._shapes[v] == common]
        model = (full or tensors)[0]
        widest = self._copies[model]
        if not full:
            for other in tensors[1:]:
                shape = self._builder.op("Shape", self._copies[other])
                widest = self._builder.op("Expand", widest, shape)
        expanded = {value: self._copies[value] for value in full} | {model: widest}
        if smaller := [value for value in tensors if value not in expanded]:
            target = self._builder.op("Shape", widest)
            for value in smaller:
                expanded[value] = self._builder.op("Expand", self._copies[value], target)
        return {value: expanded[value] for value in tensors}

    def _move_split(self, split: ir.Node, cone: list[ir.Node]) -> None:
        """Turn split(f(x, y)) into f on each piece of split(x) and split(y)."""
        whole = operand(split, 0)
        read = [whole, *(value for node in cone for value in operands(node))]
        leaves = self._expanded([value for value in read if value.producer() not in cone])
        pieces = {leaf: self._clone(split, {whole: full}) for leaf, full in leaves.items()}
        for result in filter(is_used, split.outputs):
            values = {leaf: pieces[leaf][result] for leaf in leaves}
            for node in cone:
                values.update(self._clone(node, values))
            self._copies[result] = values[whole]


def _cone(split: ir.Node) -> list[ir.Node]:
    """Return the ops of the group that compute the Split's input, in order."""
    whole = operand(split, 0).producer()
    found = reachable(filter(None, [whole]), producers)
    return [node for node in split.graph or () if node in found and node.op_type != "Constant"]
