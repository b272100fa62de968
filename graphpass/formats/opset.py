"""This module converts a model to another opset, with ONNX's own converter."""

from __future__ import annotations

import onnx
import onnx.version_converter
import onnx_ir as ir

from graphpass.errors import InputError
from graphpass.formats.save import large_weights, stored_elsewhere
from graphpass.graph.names import rename_duplicates
from graphpass.graph.state import copy_state
from graphpass.graph.walk import all_nodes, nested_graphs


def convert_opset(model: ir.Model, version: int) -> ir.Model:
    """The model has to be without local functions, which the converter does not know."""
    current = model.opset_imports.get("", version)
    if current == version:
        return model
    label = f"cannot convert opset {current} to {version}"
    if model.functions:
        raise InputError(f"{label}: the model has local functions that cannot be inlined")
    weights = large_weights(model, nested_graphs(model.graph))
    with stored_elsewhere(dict.fromkeys(weights, 0), "weights"):
        proto = ir.serde.serialize_model(model)
    for info in (*proto.graph.output, *proto.graph.value_info):
        if info.type.HasField("sparse_tensor_type"):  # in memory its value is dense
            info.ClearField("type")
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)], True)
    proto.ir_version = max(proto.ir_version, needed)
    try:
        converted = ir.serde.deserialize_model(
            onnx.version_converter.convert_version(proto, version)
        )
    except Exception as error:  # the converter's errors share no narrower base class
        raise InputError(f"{label}: {str(error).rpartition('failed: ')[2].strip()}") from error

    by_name = {value.name: tensor for value, tensor in weights.items()}
    for graph in nested_graphs(converted.graph):
        for name, value in graph.initializers.items():
            value.const_value = by_name.get(name, value.const_value)
    for node in all_nodes(converted):
        if not node.domain and not onnx.defs.has(node.op_type, version):
            raise InputError(f"{label}, which has no {node.op_type}")
    # It infers shapes for the interface too, and by guessing.
    for ours, theirs in (
        (model.graph.inputs, converted.graph.inputs),
        (model.graph.outputs, converted.graph.outputs),
    ):
        for old, new in zip(ours, theirs, strict=True):
            new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
    converted.metadata_props.update(model.metadata_props)
    copy_state(model, converted)
    rename_duplicates(converted)
    return converted
