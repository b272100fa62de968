"""Reading a model file into a sorted, well-formed graph."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphpass.errors import InputError
from graphpass.formats import sparse
from graphpass.formats.validate import validate
from graphpass.formats.weights import attach_external_data
from graphpass.graph.names import rename_duplicates
from graphpass.graph.order import CycleError, sort_nodes
from graphpass.graph.walk import nested_graphs, root_graphs

SPARSE_INITIALIZERS = "graphpass.sparse_initializers"

_OVERRIDABLE_IR_VERSION = 4

_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer. Fetch the model with `git lfs pull`",
    b"<": "it is an HTML or XML page. Download the model itself, not the page that links to it",
    b"PK\x03\x04": "it is a zip archive, such as a PyTorch checkpoint. Export it to ONNX first",
    b"\x80\x02": "it is a pickle, such as a PyTorch checkpoint. Export it to ONNX first",
}


def load_model(path: Path) -> ir.Model:
    """Load a binary model. External weights stay on disk until something reads them."""
    try:
        return model_from_proto(parse_binary(path.read_bytes(), str(path)), path.parent, str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error


def model_from_proto(proto: onnx.ModelProto, folder: Path, label: str) -> ir.Model:
    try:
        return _from_proto(proto, folder)
    except (InputError, CycleError) as error:
        raise InputError(f"{label}: {error}") from error


def parse_binary(data: bytes, label: str) -> onnx.ModelProto:
    if not data:
        raise InputError(f"{label}: the file is empty")
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(data)
    except DecodeError as error:
        raise InputError(f"{label}: not an ONNX model: {_diagnose(data)}") from error
    if not proto.HasField("graph") or not proto.ir_version or not proto.opset_import:
        raise InputError(f"{label}: not an ONNX model: {_diagnose(data)}")
    return proto


def _diagnose(data: bytes) -> str:
    if data[4:8] == b"ORTM":
        return "it is in onnxruntime's .ort format. Use the .onnx file that it was made from"
    start = data[:64].lstrip()
    for magic, explanation in _LOOKALIKES.items():
        if start.startswith(magic):
            return explanation
    if data.startswith(b"\x08"):  # the tag of ir_version, which exporters write first
        return "it starts like one, but is truncated or damaged. Copy or export it again"
    return "its contents are in another format"


def _from_proto(proto: onnx.ModelProto, folder: Path) -> ir.Model:
    if proto.training_info:
        raise InputError("it has training_info, which would be lost. Export an inference model")
    try:
        sparse_initializers = sparse.densify(proto)
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, IndexError) as error:
        raise InputError(f"malformed model: {_root_cause(error)}") from error
    model.meta[SPARSE_INITIALIZERS] = sparse_initializers
    for root in root_graphs(model):
        if "ai.onnx" in root.opset_imports:
            root.opset_imports[""] = root.opset_imports.pop("ai.onnx")

    validate(model)
    attach_external_data(model, folder)
    for root in root_graphs(model):
        for graph in nested_graphs(root):
            sort_nodes(graph)
            _settle_initializers(graph, model.ir_version)
    model.ir_version = max(model.ir_version, _OVERRIDABLE_IR_VERSION)
    rename_duplicates(model)
    return model


def _settle_initializers(graph: ir.Graph, ir_version: int) -> None:
    if ir_version < _OVERRIDABLE_IR_VERSION:
        # Every weight had to be listed as an input then, and none could be overridden.
        for value in [value for value in graph.inputs if value.is_initializer()]:
            graph.inputs.remove(value)
    for value in graph.initializers.values():
        tensor = value.const_value
        if tensor is not None and not value.is_graph_input() and not value.is_graph_output():
            # Stored value_info may be stale, and onnx-ir lets it override the tensor.
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error
