"""Turning the body of an attention group into a kernel."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from graphpass.graph.constants import constant_scalar
from graphpass.graph.walk import operand, operands
from graphpass.kernels.loop import Kernel
from graphpass.kernels.lowering import Lowering
from graphpass.kernels.products import Attention
from graphpass.shapes.fact import Fact


def lower_attention(body: ir.Graph, facts: Mapping[ir.Value, Fact], product: Attention) -> Kernel:
    """The body has the form that the attention pass has matched."""
    nodes = list(body)
    first, second = (node for node in nodes if node.op_type == "MatMul")
    (softmax,) = (node for node in nodes if node.op_type == "Softmax")
    paths = [_path_from_input(value) for value in (*operands(first), operand(second, 1))]
    lowering = Lowering(body, facts)
    lowering.add_product(product, [source for source, _ in paths], first.outputs[0])
    on_paths = {node for _, path in paths for node in path}
    for node in nodes[nodes.index(first) + 1 : nodes.index(softmax)]:
        if node not in on_paths:
            lowering.add(node)
    return lowering.kernel([operand(softmax, 0)])


def _path_from_input(value: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    path = []
    while (node := value.producer()) is not None:
        path.append(node)
        value = next(source for source in operands(node) if constant_scalar(source) is None)
    return value, path
