"""The operands of matmuls, and the cheapest way to put several side by side."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.walk import operand, operands
from graphpass.ops.quantization import (
    borders_quantization,
)
from graphpass.ops.standard import (
    attribute,
    constant_ints,
    has_parameter,
    produced_by,
    standard_op,
)
from graphpass.passes.weights import stored_weight, weight_reader
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Shape

ROWS, COLUMNS = -2, -1


def is_matrix_product(node: ir.Node | None, facts: Facts) -> bool:
    """Whether the node is a MatMul of matrices, or batches of them, in a type that sums well."""
    if node is None or standard_op(node) != "MatMul" or borders_quantization(node):
        return False
    is_wide = facts[node.outputs[0]].dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    return is_wide and all((facts[value].rank or 0) >= 2 for value in operands(node))


def shape_of(value: ir.Value, facts: Facts) -> Shape:
    shape = facts[value].shape
    assert shape is not None
    return shape


@dataclass(frozen=True)
class _Span:
    source: ir.Value
    start: int
    stop: int


def _span(value: ir.Value, axis: int, facts: Facts) -> _Span | None:
    """The stretch of another tensor along a negative `axis` that `value` is."""
    node = value.producer()
    if node is None or standard_op(node) not in ("Split", "Slice"):
        return None
    source = operand(node, 0)
    shape = facts[source].shape
    if shape is None or not isinstance(size := shape[axis], int):
        return None
    if node.op_type == "Split":
        lengths = [shape_of(piece, facts)[axis] for piece in node.outputs]
        known = [length for length in lengths if isinstance(length, int)]
        if attribute(node, "axis", 0) not in (axis, axis + len(shape)) or known != lengths:
            return None
        index = node.outputs.index(value)
        return _Span(source, sum(known[:index]), sum(known[: index + 1]))
    axes = constant_ints(node, "axes", 3) if has_parameter(node, "axes", 3) else [0]
    steps = constant_ints(node, "steps", 4) if has_parameter(node, "steps", 4) else [1]
    starts, ends = constant_ints(node, "starts", 1), constant_ints(node, "ends", 2)
    if axes not in ([axis], [axis + len(shape)]) or steps != [1] or not starts or not ends:
        return None
    start, stop, _ = slice(starts[0], ends[0]).indices(size)
    return _Span(source, start, stop) if len(starts) == 1 and start <= stop else None


class Joiner:
    """Joins operands along a negative axis. One serves a graph, and reuses the weights it joins."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._weights: dict[tuple[tuple[ir.Value, ...], int], ir.Value] = {}

    def order(self, values: Sequence[ir.Value], axis: int) -> list[int]:
        """The order in which the values are the pieces of one tensor, or else the order given."""
        spans = [_span(value, axis, self.facts) for value in values]
        starts = [span.start for span in spans if span is not None]
        if len(starts) == len(values):
            order = sorted(range(len(values)), key=starts.__getitem__)
            if self._whole([values[index] for index in order], axis) is not None:
                return order
        return list(range(len(values)))

    def is_free(self, values: Sequence[ir.Value], axis: int) -> bool:
        """Whether joining the values leaves nothing to do at run time."""
        return all(map(stored_weight, values)) or self._whole(values, axis) is not None

    def join(self, builder: Builder, values: Sequence[ir.Value], axis: int) -> ir.Value:
        if (whole := self._whole(values, axis)) is not None:
            return whole
        rank = len(shape_of(values[0], self.facts))
        if rank == 2 and not all(map(stored_weight, values)):
            flips = [n for v in values if (n := produced_by(v, "Transpose"))]
            if len(flips) == len(values) and all(
                list(attribute(n, "perm", [1, 0])) == [1, 0] for n in flips
            ):
                sources = builder.concat([operand(node, 0) for node in flips], -1 - axis)
                return builder.op("Transpose", sources, perm=[1, 0])
        if not all(map(stored_weight, values)):
            return builder.concat(values, axis + rank)
        key = (tuple(values), axis)
        # In a function the result is a node, which an earlier reader could not use.
        if key not in self._weights or builder.scope.in_function:
            joined = np.concatenate([weight_reader(value)() for value in values], axis)
            self._weights[key] = builder.constant(np.ascontiguousarray(joined))
        return self._weights[key]

    def _whole(self, values: Sequence[ir.Value], axis: int) -> ir.Value | None:
        spans = [span for value in values if (span := _span(value, axis, self.facts))]
        if len(spans) < len(values) or len({span.source for span in spans}) != 1:
            return None
        source = spans[0].source
        adjacent = all(a.stop == b.start for a, b in itertools.pairwise(spans))
        covers = spans[0].start == 0 and spans[-1].stop == shape_of(source, self.facts)[axis]
        return source if adjacent and covers else None
