"""Which dynamic dims of a model's inputs have to agree, with each other or with a weight."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import onnx_ir as ir

from graphpass.graph.walk import nested_graphs, operands
from graphpass.ops import pointwise
from graphpass.ops.standard import attribute, standard_op
from graphpass.shapes import dims
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Dim

Axis: TypeAlias = tuple[str, int]
"""An input's name, and one of its axes."""


def read_ties(
    model: ir.Model, inputs: Sequence[ir.Value], facts: Facts
) -> list[tuple[Axis, Axis | int]]:
    axes: dict[Dim, Axis] = {
        dim: (value.name or "", axis)
        for value in inputs
        for axis, dim in enumerate(facts[value].shape or ())
        if not isinstance(dim, int)
    }
    ties: dict[tuple[Axis, Axis | int], None] = {}
    for node in (node for graph in nested_graphs(model.graph) for node in graph):
        for meeting in _meetings(node, facts):
            members = [member for dim in meeting for member in dims.broadcast_members(dim)]
            tied = sorted(axes[dim] for dim in members if dim in axes)
            sizes = [dim for dim in members if isinstance(dim, int) and dim > 1]
            others: list[Axis | int] = [*tied[1:], *sizes]
            ties.update({(tied[0], other): None for other in others if tied})
    return list(ties)


def _meetings(node: ir.Node, facts: Facts) -> Iterator[Sequence[Dim]]:
    op_type = standard_op(node)
    shapes = [shape for value in operands(node) if (shape := facts[value].shape) is not None]
    if len(shapes) < max(2, len(operands(node))):
        return
    left, right = shapes[:2]
    if op_type in pointwise.ARITHMETIC or op_type in pointwise.PREDICATES:
        rank = max(map(len, shapes))
        yield from zip(*(dims.padded(shape, rank) for shape in shapes), strict=True)
    elif op_type == "MatMul" and left and right:
        yield left[-1], right[-min(2, len(right))]
    elif op_type == "Gemm" and len(left) == len(right) == 2:
        inner = int(bool(attribute(node, "transB")))
        yield left[0 if attribute(node, "transA") else 1], right[inner]
        yield right[1 - inner], *(shapes[2][-1:] if shapes[2:] else ())
    elif op_type == "Conv" and len(left) == len(right) > 2:
        yield left[1], right[1] * attribute(node, "group", 1)
