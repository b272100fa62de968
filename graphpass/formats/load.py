"""This module reads a model file into a sorted, well-formed graph."""

from __future__ import annotations

import mmap
import os
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphpass.errors import InputError, reading
from graphpass.formats import gaps, wire
from graphpass.formats.loops import declare_stacked_shapes
from graphpass.formats.size import check_size
from graphpass.formats.validate import check_data, validate
from graphpass.formats.weights import attach_external_data, attach_inline_data, checksums_in
from graphpass.graph.collector import collector_paused
from graphpass.graph.names import rename_duplicates
from graphpass.graph.order import CycleError, sort_nodes
from graphpass.graph.walk import all_graphs, root_graphs

_OVERRIDABLE_IR_VERSION = 4
_HEAD_BYTES = 64

_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer. Fetch the model with `git lfs pull`",
    b"<": "it is an HTML or XML page. Download the model itself, not the page that links to it",
    b"PK\x03\x04": "it is a zip archive, such as a PyTorch checkpoint. Export it to ONNX first",
    b"\x80\x02": "it is a pickle, such as a PyTorch checkpoint. Export it to ONNX first",
}


def load_model(path: Path) -> ir.Model:
    """Load a binary model. Its large weights stay on disk until something reads them."""
    label = str(path)
    with reading(label):
        with path.open("rb") as file:
            if not os.fstat(file.fileno()).st_size:
                raise InputError(f"{label}: the file is empty")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                try:
                    skeleton, spans = wire.without_weights(data)
                except (ValueError, DecodeError):
                    raise _not_a_model(data[:_HEAD_BYTES], label) from None
        return model_from_proto(parse_binary(skeleton, label), path, label, spans)


@collector_paused()
def model_from_proto(
    proto: onnx.ModelProto,
    path: Path | None,
    label: str,
    spans: Mapping[str, wire.Span] | None = None,
) -> ir.Model:
    """`path` is the file that the model came from, and `spans` the weights that were left in it."""
    try:
        return _from_proto(proto, path, spans or {})
    except (InputError, CycleError) as error:
        raise InputError(f"{label}: {error}") from error


def parse_binary(data: bytes, label: str) -> onnx.ModelProto:
    if not data:
        raise InputError(f"{label}: the file is empty")
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(data)
    except DecodeError as error:
        raise _not_a_model(data, label) from error
    if not proto.HasField("graph") or not proto.ir_version or not proto.opset_import:
        raise _not_a_model(data, label)
    return proto


def _not_a_model(head: bytes, label: str) -> InputError:
    return InputError(f"{label}: not an ONNX model: {_diagnose(head)}")


def _diagnose(data: bytes) -> str:
    if data[4:8] == b"ORTM":
        return "it is in onnxruntime's .ort format. Use the .onnx file that it was made from"
    start = data[:_HEAD_BYTES].lstrip()
    for magic, explanation in _LOOKALIKES.items():
        if start.startswith(magic):
            return explanation
    if data.startswith(b"\x08"):  # the tag of ir_version, which exporters write first
        return "it is truncated, damaged or too deeply nested. Copy or export it again"
    return "its contents are in another format"


def _from_proto(
    proto: onnx.ModelProto, path: Path | None, spans: Mapping[str, wire.Span]
) -> ir.Model:
    if proto.training_info:
        raise InputError("it has training_info, which would be lost. Export an inference model")
    check_size(proto)
    checksums = checksums_in(proto)
    try:
        hidden = gaps.hide(proto)
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, IndexError) as error:
        raise InputError(f"malformed model: {_root_cause(error)}") from error
    gaps.HIDDEN.set(model, hidden)
    for root in root_graphs(model):
        if "ai.onnx" in root.opset_imports:
            root.opset_imports[""] = root.opset_imports.pop("ai.onnx")

    validate(model)
    if path is not None:
        attach_inline_data(model, path, spans)
    attach_external_data(model, path, checksums)
    check_data(model)
    declare_stacked_shapes(model, proto)
    for graph in all_graphs(model):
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
