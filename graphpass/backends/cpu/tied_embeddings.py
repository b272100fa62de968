"""An embedding table that is also a matmul's weight is stored once, as the kernel reads it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.layouts import Layout, exact_half
from graphpass.graph.builder import Builder
from graphpass.graph.edit import replace_node
from graphpass.graph.scope import Scope
from graphpass.graph.tensors import derived_tensor
from graphpass.graph.walk import nested_graphs, operand, users
from graphpass.kernels.types import FLOAT
from graphpass.ops import versions
from graphpass.ops.standard import attribute, produced_by, standard_op
from graphpass.passes.weights import stored_weight, weight_reader


def lookups_of(weight: ir.Value, matmuls: list[ir.Node], scope: Scope) -> list[ir.Node]:
    """Return the Gathers of rows, if only they and the matmuls' Transpose read the table."""
    if set(users(weight)) != set(matmuls) or weight.is_graph_output():
        return []
    table, transpose = stored_weight(weight), produced_by(weight, "Transpose")
    if table is None or transpose is None or list(attribute(transpose, "perm", [1, 0])) != [1, 0]:
        return []
    if scope.opset < versions.RANGE or scope.in_function or table.is_graph_output():
        return []
    others = [user for user, _ in table.uses() if user is not transpose]
    graphs = set(nested_graphs(scope.graph))
    are_lookups = all(
        standard_op(node) == "Gather" and attribute(node, "axis", 0) == 0 and node.graph in graphs
        for node in others
    )
    return others if are_lookups else []


def look_up_in_panels(scope: Scope, gather: ir.Node, flat: ir.Value, layout: Layout) -> None:
    """Item k of row r lies at [r / panel][k][r % panel] of the flat packed weights."""
    builder = Builder(scope, before=gather)
    (width, rows), panel = layout.shape, layout.panel_width
    assert panel is not None

    def number(value: int) -> ir.Value:
        return builder.scalar(value, ir.DataType.INT64)

    row = builder.unsqueeze(builder.op("Cast", operand(gather, 1), to=ir.DataType.INT64), [-1])
    # Picking from a range counts a negative index from the end, and refuses one beyond it.
    row = builder.op("Gather", builder.op("Range", number(0), number(rows), number(1)), row)
    first = builder.op("Mul", builder.op("Div", row, number(panel)), number(width * panel))
    start = builder.op("Add", first, builder.op("Mod", row, number(panel)))
    positions = builder.op("Add", start, builder.constant(np.arange(width, dtype=np.int64) * panel))
    found = builder.op("Gather", flat, positions)
    if layout.element != FLOAT:
        found = builder.op("Cast", found, to=ir.DataType.FLOAT)
    replace_node(scope, gather, [found])


def look_up_in_halves(scope: Scope, gathers: list[ir.Node]) -> None:
    """Beside rounded panels the lookups need a table of their own, in 16 bits if that is exact."""
    table = operand(gathers[0], 0) if gathers else None
    if table is None or (half := exact_half((read := weight_reader(table))(), scope.opset)) is None:
        return
    tensor = derived_tensor(lambda: read().astype(half.onnx.numpy()), half.onnx, read().shape)
    halves = Builder(scope).constant(tensor)
    for gather in gathers:
        builder = Builder(scope.around(gather), before=gather)
        found = builder.op("Gather", halves, operand(gather, 1))
        replace_node(builder.scope, gather, [builder.op("Cast", found, to=ir.DataType.FLOAT)])
