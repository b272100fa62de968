"""A sequence is one tensor that holds a value for each step of a recurrence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_array
from graphpass.graph.edit import replace_node
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, operands, sole_user, use_count, users
from graphpass.ops.standard import attribute, constant_ints, from_first, produced_by, standard_op
from graphpass.passes.cuts import cut_of
from graphpass.passes.weights import stored_weight
from graphpass.shapes.analysis import Facts


class Indexing(NamedTuple):
    """Step t is at the index `first + t * stride` of `axis`. The C calls it `gp_sequence`."""

    axis: int = 0
    first: int = 0
    stride: int = 0
    """The stride is 0 for a tensor that every step uses whole."""

    def pick(self, builder: Builder, tensor: ir.Value, step: int) -> ir.Value:
        if not self.stride:
            return tensor
        index = builder.scalar(self.first + step * self.stride, ir.DataType.INT64)
        return builder.op("Gather", tensor, index, axis=self.axis)


def as_sequence(
    builder: Builder, values: Sequence[ir.Value], facts: Facts
) -> tuple[ir.Value, Indexing]:
    """Return a tensor that holds these values of one shape: their source, if they have one."""
    if (found := _common_source(values, facts)) is not None:
        return found
    if (found := _batched_product(builder, values, facts)) is not None:
        return found
    stacked = builder.concat([builder.unsqueeze(value, [0]) for value in values], 0)
    return stacked, Indexing(stride=1)


def _common_source(values: Sequence[ir.Value], facts: Facts) -> tuple[ir.Value, Indexing] | None:
    picks = [pick for value in values if (pick := _pick_of(value, facts)) is not None]
    if len(picks) < len(values):
        return None
    (source, axis, first), (_, _, second) = picks[:2]
    stride = second - first
    if not stride or picks != [(source, axis, first + t * stride) for t in range(len(picks))]:
        return None
    return source, Indexing(axis, first, stride)


def _pick_of(value: ir.Value, facts: Facts) -> tuple[ir.Value, int, int] | None:
    """Return the tensor, the axis and the index at which a value is picked."""
    if (gather := produced_by(value, "Gather")) is not None:
        source, index = operand(gather, 0), constant_array(gather.inputs[1])
        axis = from_first(attribute(gather, "axis", 0), facts[source].rank)
        is_one = index is not None and index.ndim == 0 and index >= 0 and axis >= 0
        return (source, axis, int(index)) if index is not None and is_one else None
    if (squeeze := produced_by(value, "Squeeze")) is None:
        return None
    piece, axes = operand(squeeze, 0), constant_ints(squeeze, "axes", 1) or []
    cut = cut_of(piece, facts)
    if cut is None or [from_first(axis, facts[piece].rank) for axis in axes] != [cut.axis]:
        return None
    return cut.source, cut.axis, cut.start


def _batched_product(
    builder: Builder, values: Sequence[ir.Value], facts: Facts
) -> tuple[ir.Value, Indexing] | None:
    """Multiply all steps at once. In a stack of layers, that is legal once the lower is one op."""
    products = [node for v in values if (node := produced_by(v, "MatMul")) and use_count(v) == 1]
    if len(products) < len(values) or len({node.inputs[1] for node in products}) > 1:
        return None
    weight, rows = operand(products[0], 1), [operand(node, 0) for node in products]
    if stored_weight(weight) is None or facts[weight].rank != 2 or facts[rows[0]].rank != 2:
        return None
    if (found := _common_source(rows, facts)) is None:
        return None
    source, indexing = found
    length = (facts[source].shape or ())[indexing.axis]
    if indexing.axis == 2 or not isinstance(length, int) or 3 * length > 4 * len(values):
        return None
    return builder.op("MatMul", source, weight), indexing


@dataclass(frozen=True)
class Stacking:
    """A Concat has the matrices of all steps in a row among its inputs, from `start` on."""

    concat: ir.Node
    start: int
    steps: int
    indexing: Indexing
    adds_axis: bool
    """Whether each goes through an Unsqueeze."""

    @property
    def nodes(self) -> set[ir.Node]:
        """These read the steps only to stack them."""
        parts = operands(self.concat)[self.start : self.start + self.steps]
        lifts = (part.producer() for part in parts if self.adds_axis and sole_user(part))
        return {self.concat, *filter(None, lifts)}

    def read_from(self, scope: Scope, stack: ir.Value, width: int) -> list[ir.Value]:
        """Put the whole stack in the place of its steps, and return the former inputs."""
        builder, parts = Builder(scope, before=self.concat), operands(self.concat)
        if not self.adds_axis:
            columns = width * self.steps if self.indexing.axis else width
            stack = builder.op("Reshape", stack, builder.ints([-1, columns]))
        joined = [*parts[: self.start], stack, *parts[self.start + self.steps :]]
        if len(joined) > 1:
            stack = builder.concat(joined, self.indexing.axis)
        replace_node(scope, self.concat, [stack])
        return parts


def find_stacking(matrices: Sequence[ir.Value]) -> Stacking | None:
    first, last, members = matrices[0], len(matrices) - 1, set(matrices)
    lifted = [node.outputs[0] for node in users(first) if standard_op(node) == "Unsqueeze"]
    for part in (first, *lifted):
        adds_axis = part is not first
        for concat, position in part.uses():
            if standard_op(concat) != "Concat" or concat.graph is not first.graph:
                continue
            axis = from_first(attribute(concat, "axis"), 3 if adds_axis else 2)
            parts = [_below_unsqueeze(v, axis) if adds_axis else v for v in operands(concat)]
            if sum(part in members for part in parts) > len(matrices):
                continue
            for start, stride in ((position, 1), (position - last, -1)):
                if start >= 0 and axis < 2 and parts[start:][: last + 1] == [*matrices[::stride]]:
                    indexing = Indexing(axis, position - start, stride)
                    return Stacking(concat, start, len(matrices), indexing, adds_axis)
    return None


def _below_unsqueeze(value: ir.Value, axis: int) -> ir.Value | None:
    node = produced_by(value, "Unsqueeze")
    if node is None or constant_ints(node, "axes", 1) not in ([axis], [axis - 3]):
        return None
    return operand(node, 0)
