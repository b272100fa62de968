"""This module finds the cheapest way to put the operands of several matmuls side by side."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.walk import operand, operands
from graphpass.ops.axes import permutation
from graphpass.ops.quantization import borders_quantization
from graphpass.ops.standard import produced_by, standard_op
from graphpass.passes.cuts import cut_of
from graphpass.passes.weights import stored_weight, weight_reader
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Shape

ROWS, COLUMNS = -2, -1


def is_matrix_product(node: ir.Node | None, facts: Facts) -> bool:
    """Tell whether the node is a MatMul of (batches of) matrices that may be regrouped."""
    if node is None or standard_op(node) != "MatMul" or borders_quantization(node):
        return False
    is_wide = facts[node.outputs[0]].dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    return is_wide and all((facts[value].rank or 0) >= 2 for value in operands(node))


def shape_of(value: ir.Value, facts: Facts) -> Shape:
    shape = facts[value].shape
    assert shape is not None
    return shape


class Joiner:
    """A joiner concatenates operands within one graph, and reuses the weights that it joins."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._weights: dict[tuple[tuple[ir.Value, ...], int], ir.Value] = {}

    def order(self, values: Sequence[ir.Value], axis: int) -> list[int]:
        """Return the order in which the values make up one tensor, or else the order given."""
        starts = [cut.start for value in values if (cut := cut_of(value, self.facts))]
        if len(starts) == len(values):
            order = sorted(range(len(values)), key=starts.__getitem__)
            if self._whole([values[index] for index in order], axis) is not None:
                return order
        return list(range(len(values)))

    def is_free(self, values: Sequence[ir.Value], axis: int) -> bool:
        """Tell whether joining the values leaves nothing to do at run time."""
        return all(map(stored_weight, values)) or self._whole(values, axis) is not None

    def join(self, builder: Builder, values: Sequence[ir.Value], axis: int) -> ir.Value:
        if (whole := self._whole(values, axis)) is not None:
            return whole
        if not all(map(stored_weight, values)):
            return self._concat(builder, values, axis)
        key = (tuple(values), axis)
        # In a function the result is a node, which an earlier reader could not use.
        if key not in self._weights or builder.scope.in_function:
            joined = np.concatenate([weight_reader(value)() for value in values], axis)
            self._weights[key] = builder.constant(np.ascontiguousarray(joined))
        return self._weights[key]

    def _concat(self, builder: Builder, values: Sequence[ir.Value], axis: int) -> ir.Value:
        """Transposed matrices are joined first, so that one Transpose is left."""
        rank = len(shape_of(values[0], self.facts))
        flips = [node for value in values if (node := produced_by(value, "Transpose"))]
        are_flipped = all(permutation(node, 2) == (1, 0) for node in flips)
        if rank == 2 and len(flips) == len(values) and are_flipped:
            sources = builder.concat([operand(node, 0) for node in flips], -1 - axis)
            return builder.op("Transpose", sources, perm=[1, 0])
        return builder.concat(values, axis + rank)

    def _whole(self, values: Sequence[ir.Value], axis: int) -> ir.Value | None:
        """Return the tensor that the values are all the pieces of, in order along the axis."""
        cuts = [cut for value in values if (cut := cut_of(value, self.facts))]
        if len(cuts) < len(values) or len({(cut.source, cut.axis) for cut in cuts}) != 1:
            return None
        source, shape = cuts[0].source, shape_of(cuts[0].source, self.facts)
        if cuts[0].axis != axis + len(shape) or not isinstance(shape[axis], int):
            return None
        ends = [0, *(cut.start + cut.length for cut in cuts)]
        return source if ends == [*(cut.start for cut in cuts), shape[axis]] else None
