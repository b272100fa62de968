"""Making a model on the CPU round as TF32 does, which keeps 11 bits of each factor of a product."""

from __future__ import annotations

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.names import Names
from graphpass.graph.scope import Scope
from graphpass.graph.walk import nested_graphs
from graphpass.shapes.analysis import Facts
from graphpass.verify.compare.tolerance import PRODUCTS

_WHERE_SINCE = 9
_SPLITTER = 2**13 + 1
"""Veltkamp's splitting by this drops the 13 lowest bits of a float32."""


def round_factors(model: ir.Model, names: Names, scale: ir.Value) -> None:
    """The factors are rounded at a `scale`, a new input, so each value of it rounds differently."""
    facts = Facts(model)
    model.graph.inputs.append(scale)
    if model.opset_imports.get("", 0) < _WHERE_SINCE:
        return
    sites = [
        (Scope(graph, model.opset_imports, False, names), node, index, value)
        for graph in nested_graphs(model.graph)
        for node in graph
        if node.op_type in PRODUCTS
        for index, value in enumerate(node.inputs)
        if value is not None and facts[value].dtype == ir.DataType.FLOAT
    ]
    for scope, node, index, value in sites:
        builder = Builder(scope, before=node)
        scaled = builder.op("Mul", value, scale)
        spread = builder.op("Mul", scaled, builder.scalar(_SPLITTER, ir.DataType.FLOAT))
        high = builder.op("Sub", spread, builder.op("Sub", spread, scaled))
        overflowed, rounded = builder.op("IsNaN", high), builder.op("Div", high, scale)
        node.replace_input_with(index, builder.op("Where", overflowed, value, rounded))
