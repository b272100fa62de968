"""Writing a model, with its large weights inline or in one data file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from graphpass.formats import sparse
from graphpass.formats.load import SPARSE_INITIALIZERS
from graphpass.formats.weights import data_files, stored_tensors
from graphpass.graph.walk import all_nodes, nested_graphs

_MAX_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph itself
_MIN_EXTERNAL_BYTES = 1024  # onnxruntime reads shape operands from the model file only
_ALIGNMENT = 64


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def save_model(model: ir.Model, path: Path) -> list[Path]:
    """Write `model` and return the files written. Weights go outside if they came from there."""
    external = bool(data_files(model)) or weight_bytes(model) > _MAX_INLINE_BYTES
    _load_external_attributes(model)
    if not external:
        path.write_bytes(_serialize(model))
        return [path]
    data = data_path(path)
    with data.open("wb") as file, _weights_in(model, file, data.name):
        path.write_bytes(_serialize(model))
    if data.stat().st_size == 0:
        data.unlink()
        return [path]
    return [data, path]


def weight_bytes(model: ir.Model) -> int:
    return sum(t.nbytes for t in stored_tensors(model) if t.dtype != ir.DataType.STRING)


def _serialize(model: ir.Model) -> bytes:
    serialized: bytes = _proto(model).SerializeToString()
    return serialized


def inline_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with all of its weights in it. They are in memory from then on."""
    _load_external_attributes(model)
    for graph in nested_graphs(model.graph):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = _in_memory(value.const_value)
    return _proto(model)


def _proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    sparse.restore(proto, model.meta.get(SPARSE_INITIALIZERS, {}))
    for tensor in proto.graph.initializer:
        _drop_repeated_metadata(tensor)
    # An initializer declares its own type; onnx-ir says it a second time.
    initializers = {tensor.name for tensor in proto.graph.initializer}
    declared = [
        info
        for info in proto.graph.value_info
        if info.name not in initializers or info.doc_string or info.metadata_props
    ]
    del proto.graph.value_info[:]
    proto.graph.value_info.extend(declared)
    return proto


def _drop_repeated_metadata(tensor: onnx.TensorProto) -> None:
    entries = {entry.key: entry.value for entry in tensor.metadata_props}
    if len(entries) < len(tensor.metadata_props):
        del tensor.metadata_props[:]
        for key, value in entries.items():
            tensor.metadata_props.add(key=key, value=value)


def _in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if isinstance(tensor, ir.ExternalTensor):
        return ir.external_data.convert_tensors_from_external([tensor])[0]
    return tensor


def _load_external_attributes(model: ir.Model) -> None:
    for node in all_nodes(model):
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                node.attributes[name] = ir.AttrTensor(name, _in_memory(attribute.as_tensor()))
            elif attribute.type == ir.AttributeType.TENSORS and not attribute.is_ref():
                tensors = [_in_memory(tensor) for tensor in attribute.as_tensors()]
                node.attributes[name] = ir.AttrTensors(name, tensors)


@contextmanager
def _weights_in(model: ir.Model, file: BinaryIO, location: str) -> Iterator[None]:
    """Write the large initializers to `file`, and refer to it until the block ends."""
    weights = {
        value: value.const_value
        for graph in nested_graphs(model.graph)
        for value in graph.initializers.values()
        if value.const_value is not None and value.const_value.dtype != ir.DataType.STRING
    }
    stay_sparse = model.meta.get(SPARSE_INITIALIZERS, {})
    try:
        for value, tensor in weights.items():
            if tensor.nbytes < _MIN_EXTERNAL_BYTES or value.name in stay_sparse:
                value.const_value = _in_memory(tensor)
                continue
            file.write(bytes(-file.tell() % _ALIGNMENT))
            value.const_value = ir.ExternalTensor(
                location,
                file.tell(),
                tensor.nbytes,
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=value.name or "",
                doc_string=tensor.doc_string,
                metadata_props=dict(tensor.metadata_props),
            )
            file.write(tensor.tobytes())
        yield
    finally:
        for value, tensor in weights.items():
            value.const_value = tensor
