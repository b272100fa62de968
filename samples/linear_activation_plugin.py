"""A backend pass: one onnxruntime FusedGemm for a linear layer and its activation.

graphpass optimize samples/mlp.onnx --plugin samples/linear_activation_plugin.py
"""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

import graphpass

ACTIVATIONS = ("Relu", "Sigmoid", "Tanh")


@dataclass(frozen=True)
class FuseLinearActivation(graphpass.Pass):
    """Fuse a Gemm and the activation after it into onnxruntime's FusedGemm."""

    needs_bias: bool = field(default=False, metadata={"help": "leave layers without a bias"})

    def run(self, context: graphpass.PassContext) -> None:
        for graph in context.graphs():
            for node in list(graph):
                if node.op_identifier() == ("", "Gemm", ""):
                    self.fuse(context, graph, node)

    def fuse(self, context: graphpass.PassContext, graph: ir.Graph, linear: ir.Node) -> None:
        (result,) = linear.outputs
        readers = result.consumers()
        if len(readers) != 1 or result.is_graph_output() or readers[0].graph is not graph:
            return context.remark(linear, "its result is needed as it is")
        (activation,) = readers
        if activation.domain or activation.op_type not in ACTIVATIONS:
            return context.remark(linear, "no activation follows it")
        if context.dtype(result) != ir.DataType.FLOAT or (
            self.needs_bias and not linear.inputs[2:]
        ):
            return context.remark(linear, "FusedGemm is not used for this kind of layer")

        attributes = [*linear.attributes.values(), ir.AttrString("activation", activation.op_type)]
        fused = ir.Node("com.microsoft", "FusedGemm", linear.inputs, attributes)
        fused.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
        ir.convenience.replace_nodes_and_values(
            graph, activation, [linear, activation], [fused], activation.outputs, fused.outputs
        )
        context.model.opset_imports.setdefault("com.microsoft", 1)
        return context.count("layers fused")


PASSES = {"linear-activation": FuseLinearActivation}
