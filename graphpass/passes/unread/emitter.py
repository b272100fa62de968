"""A rewrite that rests on assumptions builds their test, and a switch wherever it changes a thing.

With the switch off, the model computes just what it did before, on the same shapes. So the rewrite
is right on every input, and needs no proof for the odd ones.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import Array, constant_tensor
from graphpass.graph.order import sort_nodes
from graphpass.graph.scope import Scope
from graphpass.graph.walk import defined_values, nested_graphs, operands
from graphpass.ops.purity import is_pure
from graphpass.shapes import dims
from graphpass.shapes.analysis import Facts
from graphpass.shapes.assumptions import TESTS, Assumptions
from graphpass.shapes.dims import Dim

Body: TypeAlias = Callable[["Emitter"], Sequence[ir.Value]]


class Sizes:
    """This table has the first value whose shape holds each dim."""

    def __init__(self, graph: ir.Graph, facts: Facts, proven: Facts) -> None:
        self.inputs = graph.inputs
        self.inputs_by_size = {dims.product(facts[v].shape or ()): v for v in graph.inputs}
        self.sources: dict[Dim, tuple[ir.Value, int]] = {}
        self.fixed: set[object] = set()
        """The nodes that must keep their shapes: the sources, and those of unproven rank."""
        for value in [*graph.inputs, *(result for node in graph for result in node.outputs)]:
            shape = facts[value].shape or ()
            if proven[value].rank != facts[value].rank:
                self.fixed.add(value.producer())
                continue
            for axis, dim in enumerate(shape):
                if self.sources_of(dim) is None:
                    self.sources[dim] = (value, axis)
                    self.fixed.add(value.producer())

    def sources_of(self, dim: Dim) -> set[ir.Value] | None:
        """Return the values from whose shapes a dim is computed, if it can be."""
        if isinstance(dim, int):
            return set()
        parts = [dim] if dim in self.sources else [a for _, own in dims.expanded(dim) for a in own]
        is_known = all(part in self.sources for part in parts)
        return {self.sources[part][0] for part in parts} if is_known else None


class Emitter(Builder):
    """An emitter builds nothing twice. It appends nodes, so the graph has to be sorted after it."""

    def __init__(self, scope: Scope, sizes: Sizes, outer: Emitter | None = None) -> None:
        super().__init__(scope)
        self.sizes, self._outer = sizes, outer
        self._built: dict[Hashable, ir.Value] = {}

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        key = (op_type, inputs, repr(attributes))
        if key not in self._built:
            self._built[key] = super().op(op_type, *inputs, **attributes)
        return self._built[key]

    def again(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Value:
        """Apply the op of a node with one result to other inputs."""
        key = (node.domain, node.op_type, tuple(inputs), repr([*node.attributes.values()]))
        if key not in self._built:
            self._built[key] = self.like(node, inputs).outputs[0]
        return self._built[key]

    def constant(self, data: Array | ir.TensorProtocol, name: str | None = None) -> ir.Value:
        if self._outer is not None:
            return self._outer.constant(data, name)
        key = (str(data.dtype), str(data.shape), data.tobytes())
        if key not in self._built:
            self._built[key] = super().constant(data, name)
        return self._built[key]

    def number(self, number: float) -> ir.Value:
        return self.scalar(number, ir.DataType.FLOAT)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.op("Cast", value, to=dtype)

    def positions(self, count: Dim) -> ir.Value:
        zero, one = (self.scalar(number, ir.DataType.INT64) for number in (0, 1))
        return self.op("Range", zero, self.squeeze(self.vector([count]), [0]), one)

    def vector(self, sizes: Sequence[Dim]) -> ir.Value:
        """Compute dims, whose facts must hold."""
        if all(isinstance(size, int) for size in sizes):
            return self.ints([size for size in sizes if isinstance(size, int)])
        parts = [self._size(size) for size in sizes]
        return parts[0] if len(parts) == 1 else self.concat(parts, 0)

    def count(self, size: Dim) -> ir.Value:
        """Compute a size in one step, if an input has that many elements."""
        value = self.sizes.inputs_by_size.get(size)
        return self.vector([size]) if value is None else self.op("Size", value)

    def choose(self, switch: ir.Value | None, new: ir.Value, old: ir.Value) -> ir.Value:
        """Switch between small tensors of one shape. A rewrite on proven facts has no switch."""
        return new if switch is None else self.op("Where", switch, new, old)

    def branch(self, condition: ir.Value, then: Body, otherwise: Body) -> Sequence[ir.Value]:
        bodies = {"then_branch": self._body(then), "else_branch": self._body(otherwise)}
        count = len(bodies["then_branch"].outputs)
        return self.insert(ir.node("If", [condition], bodies, num_outputs=count)).outputs

    def stack(self, count: Dim, item: Callable[[Emitter, ir.Value], ir.Value]) -> ir.Value:
        """Return the items for the indices below a positive count, along a new first axis."""
        index, goes_on = (
            ir.val(self.scope.names.fresh(name), dtype, [])
            for name, dtype in [("index", ir.DataType.INT64), ("goes_on", ir.DataType.BOOL)]
        )
        body = self._body(lambda inner: [goes_on, item(inner, index)], [index, goes_on])
        trips = self.squeeze(self.vector([count]), [0])
        return self.insert(ir.node("Loop", [trips, None], {"body": body})).outputs[0]

    def test(self, assumptions: Assumptions) -> ir.Value:
        """Return whether the inputs meet the assumptions."""
        if assumptions.test is not None:
            return assumptions.test
        inputs, groups = self.sizes.inputs, assumptions.groups
        positions = sorted({position for group in groups for position, _ in group.members})
        everything = self.concat(
            [self.ints([1]), *(self.op("Shape", inputs[p]) for p in positions)], 0
        )
        ranks = (assumptions.facts[inputs[position]].rank or 0 for position in positions)
        first = dict(zip(positions, itertools.accumulate(ranks, initial=1), strict=False))
        # Each dim is compared with the first of its group. The 1 stands in for a dim that may be 0.
        places = [(0, 0, 0)]
        for group in groups:
            own = [first[position] + axis for position, axis in group.members]
            places += [(place, own[0], own[0] if group.is_positive else 0) for place in own]
        dim, leader, size = (
            self.op("Gather", everything, self.ints(column)) for column in zip(*places, strict=True)
        )
        sizes = self.op("Where", self.op("Equal", dim, leader), size, self.ints([0]))
        holds = self.cast(self.reduce("Min", sizes, [0]), ir.DataType.BOOL)
        TESTS.set(holds, groups)
        return holds

    def _size(self, dim: Dim) -> ir.Value:
        if isinstance(dim, int):
            return self.ints([dim])
        if dim in self.sizes.sources:
            return self.dim(*self.sizes.sources[dim])
        terms = []
        for coefficient, atoms in dims.expanded(dim):
            factors = [coefficient, *atoms] if coefficient != 1 or not atoms else atoms
            terms.append(self.fold("Mul", [self._size(factor) for factor in factors]))
        return self.fold("Add", terms)

    def fold(self, op_type: str, values: Sequence[ir.Value]) -> ir.Value:
        return functools.reduce(functools.partial(self.op, op_type), values)

    def _body(self, build: Body, inputs: Sequence[ir.Value] = ()) -> ir.Graph:
        graph = ir.Graph(inputs, [], nodes=[], name=self.scope.names.fresh("body"))
        inner = Emitter(replace(self.scope, graph=graph), self.sizes, self)
        for result in build(inner):
            producer = result.producer()
            if producer is None or producer.graph is not graph or result.is_graph_output():
                result = Builder(inner.scope).op("Identity", result)
            graph.outputs.append(result)
        _recompute_neighbours(inner.scope)
        return graph


def _recompute_neighbours(scope: Scope) -> None:
    """Keep a body from reading both the operand and the result of an outer node.

    onnxruntime would warn, on every load, that it cannot remove such a node.
    """
    graphs = list(nested_graphs(scope.graph))
    local = {value for graph in graphs for value in defined_values(graph)}
    reads = (value for graph in graphs for node in graph for value in operands(node))
    outer = dict.fromkeys(value for value in reads if value not in local)
    builder = Builder(scope, before=scope.graph[0])
    copies: dict[ir.Value, ir.Value] = {}
    for value in outer:
        node = value.producer()
        if node is None or not is_pure(node) or len(node.outputs) > 1:
            continue
        computed = [source for source in operands(node) if constant_tensor(source) is None]
        if len(computed) == 1 and computed[0] in outer:
            inputs = [copies.get(v, v) if v else v for v in node.inputs]
            copy = copies[value] = builder.like(node, inputs).outputs[0]
            for user, index in value.uses():
                if user.graph in graphs:
                    user.replace_input_with(index, copy)
    sort_nodes(scope.graph)
