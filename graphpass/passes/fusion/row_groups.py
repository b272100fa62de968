"""A reduction can share a group only if every op after it provably keeps its rows whole."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from graphpass.graph.constants import constant_scalar, constant_tensor
from graphpass.graph.walk import operand, operands
from graphpass.kernels.rows import ROW_FORMULAS, elementwise_operands, row_axes
from graphpass.ops.kinds import REDUCTIONS
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Shape, padded, static_size


def row_of(node: ir.Node, facts: Facts, opset: int) -> Shape:
    """Return the sizes of the axes that the node reduces over, which may be none."""
    if node.op_type not in ROW_FORMULAS:
        return ()
    shape = facts[operand(node, 0)].shape or ()
    return shape[-row_axes(node, len(shape), opset) :]


def has_long_rows(node: ir.Node, facts: Facts, opset: int, min_row: int) -> bool:
    """Whether a kernel suits the rows, and the scale and the bias are what it takes them for."""
    row = row_of(node, facts, opset)
    x, *affine = elementwise_operands(node)
    if node.op_type == "InstanceNormalization":
        channels = (facts[x].shape or ())[1:2]
        fits = all(facts[v].shape == channels and constant_tensor(v) is not None for v in affine)
    else:
        # onnxruntime refuses a row of another length, so one that is not known is proven too.
        is_dynamic = len(row) == 1 and not isinstance(row[0], int)
        fits = all(
            facts[v].shape == row or (is_dynamic and _is_long(facts[v].shape, min_row))
            for v in affine
        )
    size = static_size(row)
    return fits and (size is None or size >= min_row)


def _is_long(shape: Shape | None, min_row: int) -> bool:
    return shape is not None and len(shape) == 1 and (static_size(shape) or 0) >= min_row


def keeps_rows(node: ir.Node, row: Shape, facts: Facts) -> bool:
    """Whether each tensor of the node either spans whole rows, or is constant along them."""
    has_own_rows = node.op_type in ROW_FORMULAS
    values = node.outputs[:1] if len(row) == 1 or has_own_rows else [*operands(node), *node.outputs]
    ends = (padded(facts[value].shape or (), len(row))[-len(row) :] for value in values)
    return all(end in (row, (1,) * len(row)) for end in ends)


def row_scalars(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """Return the nodes that compute one number a row from reductions alone. They come in order."""
    found: set[ir.Node] = set()
    for node in nodes:
        sources = [v.producer() for v in operands(node) if constant_scalar(v) is None]
        is_derived = node.op_type not in ROW_FORMULAS and sources and found.issuperset(sources)
        if node.op_type in REDUCTIONS or is_derived:
            found.add(node)
    return found
