"""The steer pass."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.constants import constant_tensor
from graphpass.graph.walk import operands, users
from graphpass.ops.standard import standard_op
from graphpass.passes.base import Context, Pass
from graphpass.shapes.analysis import Facts

_SUM_BROADCASTS_SINCE = 8


@dataclass(frozen=True)
class Steer(Pass):
    """Keep onnxruntime from picking SkipLayerNormalization, which is slower than its parts."""

    def run(self, context: Context) -> None:
        for scope in context.scopes():
            for node in scope.graph if scope.opset >= _SUM_BROADCASTS_SINCE else ():
                if _is_residual(node, context.facts) and _feeds_layer_norm(node):
                    node.op_type = "Sum"
                    context.count("residual adds disguised")


def _is_residual(node: ir.Node, facts: Facts) -> bool:
    is_add = standard_op(node) == "Add" and facts[node.outputs[0]].dtype == ir.DataType.FLOAT
    return is_add and all(constant_tensor(value) is None for value in operands(node))


def _feeds_layer_norm(add: ir.Node) -> bool:
    """Whole, or in the plain ops that onnxruntime puts together."""
    readers = {standard_op(user) for user in users(add.outputs[0])}
    return "LayerNormalization" in readers or {"ReduceMean", "Sub"} <= readers
