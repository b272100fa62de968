"""This module keeps the shapes that a Loop's stacked results have when it runs no iteration.

onnxruntime makes them up from what it infers of the body's results when it loads the model. A
rewrite or a kernel may hide those shapes from it, so they are written into the body's outputs.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir

from graphpass.formats.protos import bodies
from graphpass.graph.walk import all_nodes, subgraphs
from graphpass.ops.loops import unsettled_results


def declare_stacked_shapes(model: ir.Model, proto: onnx.ModelProto) -> None:
    """`model` has to be as it was read from `proto`, with its nodes in the same order."""
    if not any(map(unsettled_results, all_nodes(model))):
        return
    try:
        inferred = onnx.shape_inference.infer_shapes(proto)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return  # onnxruntime will not learn more than the model declares either
    pending = [(model.graph, inferred.graph)]
    while pending:
        graph, twin = pending.pop()
        for node, node_twin in zip(graph, twin.node, strict=True):
            pending.extend(zip(subgraphs(node), bodies(node_twin), strict=False))
            for value in unsettled_results(node):
                declared = {info.name: info.type for info in bodies(node_twin)[0].output}
                _declare(value, declared[value.name or ""].tensor_type)


def _declare(value: ir.Value, inferred: onnx.TypeProto.Tensor) -> None:
    if not inferred.elem_type or not inferred.HasField("shape") or value.is_graph_input():
        return
    # Inference invents names for the dims that it does not know.
    unknown = [None] * len(inferred.shape.dim)
    declared = list(unknown if value.shape is None else value.shape)
    if len(declared) == len(unknown):
        value.type = ir.TensorType(ir.DataType(inferred.elem_type))
        value.shape = ir.Shape(
            dim.dim_value if dim.HasField("dim_value") else own
            for dim, own in zip(inferred.shape.dim, declared, strict=True)
        )
