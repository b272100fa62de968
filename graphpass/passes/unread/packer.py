"""This module carries out a plan: it packs the live rows, and attends within each sequence."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import onnx_ir as ir

from graphpass.graph.edit import remove_nodes, replace_value, take_name
from graphpass.graph.layers import layers_of, layers_of_all, set_layers
from graphpass.graph.walk import nested_nodes, operand, subgraphs
from graphpass.passes.unread.attentions import MaskedAttention
from graphpass.passes.unread.demand import Part
from graphpass.passes.unread.emitter import Emitter
from graphpass.passes.unread.grid import Layout
from graphpass.passes.unread.liveness import Spans
from graphpass.passes.unread.padded import Plan
from graphpass.passes.unread.shrink import Shrinker, shrunk_shape
from graphpass.shapes import dims
from graphpass.shapes.follow import Axis


class Packer(Shrinker):
    def __init__(self, emitter: Emitter, plan: Plan, spans: Spans) -> None:
        super().__init__(emitter, plan.facts, spans.packs)
        self._plan, self._spans = plan, spans

    def pack(self) -> None:
        plan, scope = self._plan, self.emitter.scope
        self.shrunk |= plan.results
        self.shrink(plan.members)
        unpack = functools.cache(self._unpack)
        for node, index in plan.exits.items():
            node.replace_input_with(index, unpack(operand(node, index)))
        results = [self._attend(attention) for attention in plan.attentions]
        for attention, result in zip(plan.attentions, results, strict=True):
            if not attention.result.is_graph_output():
                take_name(scope, attention.result, result)
            replace_value(scope, attention.result, result)
        remove_nodes(scope.graph, [node for each in plan.attentions for node in each.nodes])

    def cut(self, value: ir.Value, part: Part, like: ir.Value) -> ir.Value:
        # Both branches give one rank, which later passes need to know.
        added = range((self.facts[like].rank or 0) - (self.facts[value].rank or 0))
        return self.emitter.branch(
            self._spans.packs,
            lambda inner: [self._pack(inner, value, part, like)],
            lambda inner: [inner.unsqueeze(value, added) if added else value],
        )[0]

    def _pack(self, emitter: Emitter, value: ir.Value, part: Part, like: ir.Value) -> ir.Value:
        layout = self._plan.layout(like, part.axes)
        value, layout = layout.broadcast(emitter, value, self.facts[value].shape or ())
        merged = layout.merge(emitter, value)
        return emitter.op("Gather", merged, self._spans.rows, axis=layout.index)

    def _unpack(self, value: ir.Value) -> ir.Value:
        layout = self._plan.layout(value, self.shrunk[value].axes)

        def unpack(emitter: Emitter) -> list[ir.Value]:
            rows = emitter.op("Gather", value, self._spans.slots, axis=layout.index)
            return [layout.split(emitter, rows)]

        return self.emitter.branch(self._spans.packs, unpack, lambda _: [value])[0]

    def _attend(self, attention: MaskedAttention) -> ir.Value:
        (result,) = self.emitter.branch(
            self._spans.packs,
            lambda inner: [self._attend_apart(inner, attention)],
            lambda inner: [self._copy(inner, attention, {}, keeps_names=True)],
        )
        switch, layers = result.producer(), layers_of_all(self._plan.in_order(attention.nodes))
        assert switch is not None
        for node in (switch, *nested_nodes(*subgraphs(switch))):
            set_layers(node, layers_of(node) or layers)
        return result

    def _attend_apart(self, emitter: Emitter, attention: MaskedAttention) -> ir.Value:
        """Run the attention once for each sequence, and put the results together."""
        plan, shape = self._plan, self.facts[attention.result].shape or ()
        packed = {
            value: value if value in self.shrunk else self._pack(emitter, value, part, value)
            for value, part in plan.packed_operands(attention).items()
        }
        batch, queries = plan.grid.batch, plan.queries_of(attention)
        stack = emitter.stack(batch, functools.partial(self._attend_one, attention, packed))
        if queries is None:
            if place := attention.roles[attention.result].batch:
                order = [*range(1, place + 1), 0, *range(place + 1, len(shape) + 1)]
                stack = emitter.op("Transpose", stack, perm=order)
            return emitter.op("Reshape", stack, emitter.vector(shape))
        own, index = shrunk_shape(shape, queries.axes), queries.axes[0].index
        layout = Layout((batch, *own), (Axis(index + 1, own[index]), Axis(0, batch)))
        merged = layout.merge(emitter, stack, layout.packed[1:])
        return emitter.op("Gather", merged, self._spans.stacked_rows, axis=index)

    def _attend_one(
        self,
        attention: MaskedAttention,
        packed: Mapping[ir.Value, ir.Value],
        emitter: Emitter,
        index: ir.Value,
    ) -> ir.Value:
        """Cut each operand to one sequence's span, and attend."""
        plan, spans, sequence = self._plan, self._spans, emitter.unsqueeze(index, [0])
        start, count, offset = (
            emitter.op("Gather", column, sequence)
            for column in (spans.starts, spans.counts, spans.offsets)
        )
        queries, parts = plan.queries_of(attention), plan.packed_operands(attention)
        pieces = {
            value: _piece(emitter, packed[value], {part.axes[0].index: (offset, count)})
            for value, part in parts.items()
        }
        for value, roles in attention.roles.items():
            if value in pieces or value is attention.result:
                continue
            axes = [roles.key, roles.query if queries else None]
            ranges = {axis: (start, count) for axis in axes if axis is not None}
            if roles.batch is not None and plan.grid.batch != 1:
                heads = emitter.vector([dims.floor_divide(attention.scores[0], plan.grid.batch)])
                ranges[roles.batch] = (emitter.op("Mul", sequence, heads), heads)
            pieces[value] = _piece(emitter, value, ranges)
        result = self._copy(emitter, attention, pieces)
        if queries is None:
            return result
        # A Loop stacks results of one shape.
        rank, axis = self.facts[attention.result].rank or 0, queries.axes[0].index
        places = emitter.ints([int(place == rank + axis) for place in range(2 * rank)])
        missing = emitter.op("Sub", spans.longest, count)
        return emitter.op("Pad", result, emitter.op("Mul", places, missing))

    def _copy(
        self,
        emitter: Emitter,
        attention: MaskedAttention,
        operands: Mapping[ir.Value, ir.Value],
        keeps_names: bool = False,
    ) -> ir.Value:
        values = dict(operands)
        for node in self._plan.in_order(attention.nodes):
            copy = emitter.like(node, [value and values.get(value, value) for value in node.inputs])
            copy.resize_outputs(1)
            copy.metadata_props.update(node.metadata_props)
            if node.name:
                copy.name = node.name if keeps_names else emitter.scope.names.fresh(node.name)
            values[node.outputs[0]] = copy.outputs[0]
        return values[attention.result]


def _piece(
    emitter: Emitter, value: ir.Value, ranges: Mapping[int, tuple[ir.Value, ir.Value]]
) -> ir.Value:
    """Slice a value by a start and a count for some axes."""
    if not ranges:
        return value
    starts = [start for start, _ in ranges.values()]
    ends = [emitter.op("Add", start, count) for start, count in ranges.values()]
    bounds = (parts[0] if len(parts) == 1 else emitter.concat(parts, 0) for parts in (starts, ends))
    return emitter.op("Slice", value, *bounds, emitter.ints([*ranges]))
