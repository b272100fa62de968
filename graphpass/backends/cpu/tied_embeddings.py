"""An embedding table that is also a matmul's weight is stored once, as the kernel reads it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.layouts import Layout
from graphpass.backends.cpu.rounded_layout import Round, start_in_panels
from graphpass.graph.builder import Builder
from graphpass.graph.edit import replace_node
from graphpass.graph.scope import Scope
from graphpass.graph.walk import nested_graphs, operand, users
from graphpass.kernels.types import FLOAT
from graphpass.ops import versions
from graphpass.ops.standard import attribute, produced_by, standard_op
from graphpass.passes.weights import stored_weight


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


def look_up_in_panels(scope: Scope, gather: ir.Node, packed: ir.Value, layout: Layout) -> None:
    """A row of the table is a column of the packed weights. Unless they are rounded, those are
    flat, and item k of row r lies at [r / panel][k][r % panel].
    """
    builder = Builder(scope, before=gather)
    (width, rows), panel, move = layout.shape, layout.panel_width, layout.moves[-1]
    assert panel is not None
    ids = builder.op("Cast", operand(gather, 1), to=ir.DataType.INT64)
    # Picking from a range counts a negative index from the end, and refuses one beyond it.
    numbers = builder.op("Range", *(builder.scalar(n, ir.DataType.INT64) for n in (0, rows, 1)))
    if isinstance(move, Round):
        found = _rounded_rows(builder, move, packed, numbers, ids)
    else:
        row = builder.op("Gather", numbers, builder.unsqueeze(ids, [-1]))
        steps = builder.constant(np.arange(width, dtype=np.int64) * panel)
        positions = builder.op("Add", start_in_panels(builder, row, width, panel), steps)
        found = builder.op("Gather", packed, positions)
        if layout.element != FLOAT:
            found = builder.op("Cast", found, to=ir.DataType.FLOAT)
    replace_node(scope, gather, [found])


def _rounded_rows(
    builder: Builder, move: Round, packed: ir.Value, numbers: ir.Value, ids: ir.Value
) -> ir.Value:
    """A Reshape cannot give or work out a size of 0. So one more row is decoded, and the places of
    the others are first laid out with a 1 for each such size.
    """
    flat = builder.concat([builder.reshape(ids, [-1]), builder.ints([0])], 0)
    rows = move.look_up(builder, packed, builder.op("Gather", numbers, flat))
    shape = builder.op("Shape", ids)
    zero, one = (builder.scalar(n, ir.DataType.INT64) for n in (0, 1))
    sizes = builder.op("Where", builder.op("Equal", shape, zero), one, shape)
    places = builder.op("Range", zero, builder.op("ReduceProd", sizes, keepdims=0), one)
    places = builder.op("Expand", builder.op("Reshape", places, sizes), shape)
    return builder.op("Gather", rows, places)
