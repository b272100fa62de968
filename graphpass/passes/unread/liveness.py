"""This module builds the nodes that find the live rows when the model runs.

A row is live if an output reads it, or if any query of any attention sees it. A query that sees no
key weighs them all alike, or gives NaN, so its whole sequence is live if the query matters. Each
sequence then keeps one span, from its first live row to its last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphpass.graph.walk import operand, operands, reachable
from graphpass.ops.purity import is_pure
from graphpass.ops.standard import attribute
from graphpass.passes.unread.attentions import MaskedAttention, strongest_fill
from graphpass.passes.unread.bounds import Bounds
from graphpass.passes.unread.emitter import Emitter
from graphpass.passes.unread.grid import Layout
from graphpass.passes.unread.padded import Masking, Picking, Plan
from graphpass.shapes.assumptions import Assumptions

_FLOAT, _BOOL, _INT64 = ir.DataType.FLOAT, ir.DataType.BOOL, ir.DataType.INT64

_LOWEST_SEEN = -64.0
"""A query is blind if no key has a higher bias than this."""
_UNDERFLOW = 104
"""exp(-104) is 0 in float32."""
_LARGEST_SCORE = 1e29
"""Added to the lowest float32, such a score is lost in the rounding and does not overflow."""
_LARGEST_ENTRY = 1e6
"""A value that has no bound of its own is tested against this one."""
_LARGEST_UNTESTED = 1e9


class Proof(NamedTuple):
    """What makes a hidden row harmless."""

    score_bound: float
    tested: list[ir.Value]
    """The bound holds only while these values are small."""

    @property
    def highest_hidden(self) -> float:
        """A key with a lower bias gets the weight 0 from each query that is not blind."""
        return _LOWEST_SEEN - 1.01 * (2 * self.score_bound + _UNDERFLOW)


class UnprovenError(Exception):
    def __init__(self, node: ir.Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


def prove(plan: Plan) -> Proof:
    """Bound the scores, and show that no dead row overflows where it is multiplied by 0."""
    graph, bounds = plan.scope.graph, Bounds(plan.facts, plan.scope.opset)
    attentions = {each.result: each for each in plan.attentions}
    entries = {value for node in [*plan.members, *plan.exits] for value in operands(node)}
    entries |= {v for each in plan.attentions for v in (each.query, each.key, each.value)}
    entries -= plan.waiting
    tested, score_bound = [], 0.0

    def test_entries(values: Sequence[ir.Value]) -> None:
        for value in values:
            dtype = plan.facts[value].dtype
            is_open = value in entries and bounds.magnitude(value) > _LARGEST_UNTESTED
            if is_open and dtype is not None and dtype.is_floating_point():
                bounds.limit(value, _LARGEST_ENTRY)
                tested.append(value)

    def require(is_bounded: bool, node: ir.Node, values: Sequence[ir.Value]) -> None:
        if not is_bounded:
            cause = next((bounds.causes[value] for value in values if value in bounds.causes), node)
            raise UnprovenError(cause, "its results in padded rows are not known to stay finite")

    test_entries(graph.inputs)
    for node in graph:
        bounds.add(node)
        if node.outputs and (attention := attentions.get(node.outputs[0])):
            own, values = attention.score_bound(bounds), attention.value_bound(bounds)
            bounds.limit(attention.result, values)
            is_bounded = own < _LARGEST_SCORE and bounds[attention.result] is not None
            require(is_bounded, node, [attention.query, attention.key, attention.value])
            bounds.causes.pop(attention.result, None)
            score_bound = max(score_bound, own)
        test_entries(node.outputs)
        if node.op_type == "Mul" and node in plan.exits:
            masked = operand(node, plan.exits[node])
            require(bounds[masked] is not None, node, [masked])
    proof = Proof(score_bound, tested)
    for attention in plan.attentions:
        if (fill := strongest_fill(attention)) <= -proof.highest_hidden:
            reason = f"a fill of -{fill:g} may not hide scores that can reach {score_bound:.3g}"
            raise UnprovenError(attention.node, reason)
    return proof


class Spans(NamedTuple):
    """The values that describe the live rows. All but the first are empty unless that is true."""

    packs: ir.Value
    starts: ir.Value
    """The position of each sequence's first live row."""
    counts: ir.Value
    offsets: ir.Value
    """Where each sequence starts among the packed rows."""
    longest: ir.Value
    rows: ir.Value
    """The place in the grid of each packed row."""
    stacked_rows: ir.Value
    """The same, in a grid that has only the spans, each padded to the longest."""
    slots: ir.Value
    """The packed row for each place in the grid. A dead one gets its sequence's first."""


class _Early:
    """Exporters take the sizes for a mask from any layer. This builds such values without it."""

    def __init__(self, plan: Plan, emitter: Emitter) -> None:
        self._plan, self._emitter = plan, emitter
        self._built: dict[ir.Value, ir.Value] = {}

    def __call__(self, wanted: ir.Value) -> ir.Value:
        def is_missing(value: ir.Value) -> bool:
            return value in self._plan.waiting and value not in self._built

        def sources(value: ir.Value) -> list[ir.Value]:
            node = value.producer()
            return operands(node) if node and is_missing(value) and node.op_type != "Shape" else []

        missing = filter(is_missing, reachable([wanted], sources))
        nodes = {node for value in missing if (node := value.producer())}
        for node in self._plan.in_order(nodes):
            self._built[node.outputs[0]] = self._build(node)
        return self._built.get(wanted, wanted)

    def _build(self, node: ir.Node) -> ir.Value:
        if node.op_type != "Shape" and is_pure(node) and len(node.outputs) == 1:
            return self._emitter.again(node, [v and self._built.get(v, v) for v in node.inputs])
        shape = self._plan.facts[operand(node, 0)].shape if node.op_type == "Shape" else None
        sizes = (shape or ())[attribute(node, "start", 0) : attribute(node, "end")]
        sources = [self._plan.sizes.sources_of(size) for size in sizes]
        if shape is None or any(own is None or own & self._plan.waiting for own in sources):
            raise UnprovenError(node, "a mask needs its result before any row is known to be live")
        return self._emitter.vector(sizes)


class Liveness:
    def __init__(self, plan: Plan, proof: Proof, min_rows: int, min_dead: float) -> None:
        self._plan, self._proof, self._grid = plan, proof, plan.grid
        self._min_rows, self._min_dead = max(min_rows, 1), min_dead

    def build(self, emitter: Emitter, assumptions: Assumptions) -> Spans:
        """Test the cheapest conditions first, so that a small request pays next to nothing."""

        def if_assumed(inner: Emitter) -> Sequence[ir.Value]:
            if not assumptions.groups:
                return self._if_any_is_hidden(inner)
            return inner.branch(inner.test(assumptions), self._if_any_is_hidden, _nothing)

        size = self._grid.batch * self._grid.length
        if isinstance(size, int):
            return Spans(*if_assumed(emitter))
        is_large = emitter.op("Greater", emitter.count(size), emitter.ints([self._min_rows - 1]))
        return Spans(*emitter.branch(is_large, if_assumed, _nothing))

    def _if_any_is_hidden(self, emitter: Emitter) -> Sequence[ir.Value]:
        """A batch without padding pays for this much."""
        early, plan = _Early(self._plan, emitter), self._plan
        biases = {each: each.bias(emitter, early) for each in plan.attentions}
        for each, bias in biases.items():
            if plan.facts[each.result].dtype != _FLOAT:
                biases[each] = emitter.cast(bias, _FLOAT)
        highest = _largest(
            emitter,
            [
                self._scores(each, as_key=True).largest(emitter, bias, each.bias_shape())
                for each, bias in biases.items()
            ],
        )
        limit = emitter.number(self._proof.highest_hidden)

        def find_spans(inner: Emitter) -> Sequence[ir.Value]:
            seen = inner.cast(inner.op("Not", inner.op("Less", highest, limit)), _FLOAT)
            return self._spans(inner, self._live(inner, seen, biases))

        is_any_hidden = emitter.op("Less", emitter.reduce("Min", highest, [0]), limit)
        return emitter.branch(is_any_hidden, find_spans, _nothing)

    def _scores(self, attention: MaskedAttention, as_key: bool) -> Layout:
        shape = attention.scores
        axes = self._grid.axes(shape, 0, len(shape) - (1 if as_key else 2))
        assert axes is not None
        return Layout(shape, axes)

    def _live(
        self, emitter: Emitter, seen: ir.Value, biases: dict[MaskedAttention, ir.Value]
    ) -> ir.Value:
        """Return a flag for each place in the grid."""
        early, plan = _Early(self._plan, emitter), self._plan
        read = [self._read_by(emitter, early, node, index) for node, index in plan.exits.items()]
        needed = _largest(emitter, [seen, *read])
        spoilers = []
        for attention, bias in biases.items():
            shape = (*attention.bias_shape()[:-1], 1)
            top = emitter.reduce("Max", bias, [-1], keepdims=True)
            is_blind = emitter.op("Less", top, emitter.number(_LOWEST_SEEN))
            # A comparison with NaN is false, so a NaN in the sum counts as not finite.
            total = emitter.reduce("Sum", bias, [-1], keepdims=True)
            spoils = emitter.op("Not", emitter.op("Less", total, emitter.number(math.inf)))
            if not attention.zeroes_nan:
                dtype = plan.facts[attention.result].dtype or _FLOAT
                lowest = max(float(dtype.min), float(_FLOAT.min)) + self._proof.score_bound
                spoils = emitter.op("Or", spoils, emitter.op("Less", top, emitter.number(lowest)))
            if plan.queries_of(attention):
                blind = emitter.cast(is_blind, _FLOAT)
                blind = self._scores(attention, as_key=False).largest(emitter, blind, shape)
                spoilers.append(emitter.op("Mul", blind, needed))
            else:
                spoils = emitter.op("Or", spoils, is_blind)
            keys = self._scores(attention, as_key=True)
            spoilers.append(keys.largest(emitter, emitter.cast(spoils, _FLOAT), shape))
        shape_of_grid = emitter.vector([self._grid.batch, self._grid.length])
        rows, spoiled = (
            emitter.op("Reshape", flags, shape_of_grid)
            for flags in (needed, _largest(emitter, spoilers))
        )
        whole = emitter.reduce("Max", spoiled, [1], keepdims=True)
        return emitter.cast(emitter.op("Max", rows, whole), _BOOL)

    def _read_by(self, emitter: Emitter, early: _Early, node: ir.Node, index: int) -> ir.Value:
        plan, value = self._plan, operand(node, index)
        layout, reading = plan.layout(value, plan.tokens[value]), plan.reading(node, index)
        if isinstance(reading, Masking):
            passes = emitter.cast(early(reading.mask), _BOOL)
            if reading.passes_unset:
                passes = emitter.op("Not", passes)
            shape = plan.facts[reading.mask].shape or ()
            return layout.largest(emitter, emitter.cast(passes, _FLOAT), shape)
        assert isinstance(reading, Picking)
        # The reader picks from the numbers of the rows, in place of the rows themselves.
        size, small = self._grid.batch * self._grid.length, layout.without_features(reading.axes)
        column = [-1 if dim == -1 else 1 for dim in small.packed]
        numbers = emitter.reshape(emitter.positions(size), column)
        numbers = emitter.op("Expand", numbers, emitter.ints([abs(dim) for dim in small.packed]))
        parameters = [other and early(other) for other in node.inputs[1:]]
        picked = emitter.again(node, [small.split(emitter, numbers), *parameters])
        picked = emitter.reshape(picked, [-1])
        zeros = emitter.op("Expand", emitter.number(0), emitter.vector([size]))
        ones = emitter.op("Expand", emitter.number(1), emitter.op("Shape", picked))
        return emitter.op("ScatterElements", zeros, picked, ones)

    def _spans(self, emitter: Emitter, live: ir.Value) -> Spans:
        op, grid = emitter.op, self._grid
        zero, one, length = (emitter.vector([size]) for size in (0, 1, grid.length))
        positions = emitter.positions(grid.length)
        # A sequence without a live row keeps its last, so that no span is empty.
        firsts = op("Where", live, positions, op("Sub", length, one))
        starts = emitter.reduce("Min", firsts, [1], keepdims=True)
        places = op("Sub", positions, starts)
        counts = op("Add", emitter.reduce("Max", op("Where", live, places, zero), [1], True), one)
        offsets = op("CumSum", counts, emitter.scalar(0, _INT64), exclusive=1)
        is_kept = op("And", op("Not", op("Less", places, zero)), op("Less", places, counts))
        places = op("Where", is_kept, places, zero)
        slots = emitter.reshape(op("Add", places, offsets), [-1])
        longest = emitter.reduce("Max", counts, [0])
        sequences = emitter.unsqueeze(emitter.positions(grid.batch), [1])
        blank = op("Expand", zero, emitter.reduce("Sum", counts, [0]))

        def by_slot(firsts: ir.Value) -> ir.Value:
            """A dead row writes what the first row of its sequence writes."""
            numbers = emitter.reshape(op("Add", firsts, places), [-1])
            return op("ScatterElements", blank, slots, numbers)

        rows = by_slot(op("Add", op("Mul", sequences, length), starts))
        stacked = by_slot(op("Mul", sequences, longest))

        share = op("ReduceMean", emitter.cast(is_kept, _FLOAT), keepdims=0)
        conditions = [op("Less", share, emitter.number(1 - self._min_dead))]
        for value in self._proof.tested:
            squares = op("ReduceSumSquare", emitter.cast(value, _FLOAT), keepdims=0)
            conditions.append(op("Less", squares, emitter.number(_LARGEST_ENTRY**2)))
        starts, counts, offsets = (emitter.reshape(v, [-1]) for v in (starts, counts, offsets))
        packs = emitter.fold("And", conditions)
        return Spans(packs, starts, counts, offsets, longest, rows, stacked, slots)


def _largest(emitter: Emitter, values: Sequence[ir.Value]) -> ir.Value:
    return emitter.fold("Max", [*dict.fromkeys(values)])


def _nothing(emitter: Emitter) -> Sequence[ir.Value]:
    return [emitter.constant(np.array(False)), *[emitter.ints([])] * (len(Spans._fields) - 1)]
