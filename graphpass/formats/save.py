"""A model is written with its large weights inline or in one data file, one at a time."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from graphpass.errors import InputError
from graphpass.formats import gaps, wire
from graphpass.formats.references import is_model_file
from graphpass.formats.weights import data_files, stored_tensors
from graphpass.graph.collector import collector_paused
from graphpass.graph.tensors import chunks
from graphpass.graph.walk import nested_graphs, users

_MAX_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph itself
_MIN_EXTERNAL_BYTES = 1024
_MAX_PARAMETER_BYTES = 2**20
_ALIGNMENT = 64

Weights = Mapping[ir.Value, ir.TensorProtocol]

# Below IR version 10, onnx-ir warns of each optional result that a function's node skips.
logging.getLogger("onnx_ir.serde").addFilter(lambda log: "name not set for node" not in log.msg)


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


@collector_paused()
def save_model(model: ir.Model, path: Path, external: bool | None = None) -> list[Path]:
    """Return the files written. By default, weights go outside if they came from there, or must."""
    is_huge = weight_bytes(model) > _MAX_INLINE_BYTES
    if is_huge and external is False:
        raise InputError(f"cannot write {path.name} as one file: ONNX allows it at most 2 GiB")
    if external is None:
        external = is_huge or not all(map(is_model_file, data_files(model)))
    if external and (weights := large_weights(model, nested_graphs(model.graph))):
        with data_path(path).open("wb") as file:
            offsets = {value: append_aligned(chunks(t), file) for value, t in weights.items()}
        with stored_elsewhere(offsets, data_path(path).name):
            path.write_bytes(to_proto(model).SerializeToString())
        return [data_path(path), path]
    with path.open("wb") as file:
        _write_inline(model, file)
    return [path]


def weight_bytes(model: ir.Model) -> int:
    return sum(t.nbytes for t in stored_tensors(model) if t.dtype != ir.DataType.STRING)


def large_weights(model: ir.Model, graphs: Iterable[ir.Graph]) -> Weights:
    stay_sparse = (gaps.HIDDEN.get(model) or gaps.Hidden()).sparse
    return {
        value: tensor
        for graph in graphs
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and tensor.nbytes >= _MIN_EXTERNAL_BYTES
        and value.name not in stay_sparse
        and not _may_be_read_on_loading(value, tensor)
    }


def _may_be_read_on_loading(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    """onnxruntime infers shapes from lists of sizes and the like, but not from a data file.

    They may reach their op through a call or a body, so any vector of integers counts as one.
    """
    is_vector = tensor.dtype in (ir.DataType.INT32, ir.DataType.INT64) and len(tensor.shape) == 1
    if is_vector and tensor.nbytes <= _MAX_PARAMETER_BYTES:
        return True
    return any(user.op_type == "OneHot" for user in users(value))  # old opsets check the indices


@contextmanager
def stored_elsewhere(offsets: Mapping[ir.Value, int], location: str) -> Iterator[None]:
    """Until the block ends, these initializers only say where their data is."""
    weights = {value: value.const_value for value in offsets if value.const_value is not None}
    try:
        for value, tensor in weights.items():
            value.const_value = external_tensor(tensor, location, offsets[value], value.name or "")
        yield
    finally:
        for value, tensor in weights.items():
            value.const_value = tensor


def external_tensor(
    like: ir.TensorProtocol, location: str, offset: int, name: str
) -> ir.ExternalTensor:
    return ir.ExternalTensor(
        location,
        offset,
        None if like.dtype == ir.DataType.STRING else like.nbytes,
        like.dtype,
        shape=ir.Shape(like.shape.numpy()),
        name=name,
        doc_string=like.doc_string,
        metadata_props=dict(like.metadata_props),
    )


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto, hidden = ir.serde.serialize_model(model), gaps.HIDDEN.get(model) or gaps.Hidden()
    gaps.restore(proto, hidden)
    for tensor in proto.graph.initializer:
        _drop_repeated_metadata(tensor)
    # An initializer declares its own type; onnx-ir says it a second time.
    initializers = {tensor.name for tensor in proto.graph.initializer}
    declared = [
        info
        for info in proto.graph.value_info
        if info.name not in hidden.sparse
        and (info.name not in initializers or info.doc_string or info.metadata_props)
    ]
    del proto.graph.value_info[:]
    proto.graph.value_info.extend(declared)
    return proto


def append_aligned(parts: Iterable[bytes | memoryview], file: BinaryIO) -> int:
    """Add a weight to a data file, and return its offset."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    file.writelines(parts)
    return offset


def _write_inline(model: ir.Model, file: BinaryIO) -> None:
    weights = large_weights(model, [model.graph])
    with stored_elsewhere(dict.fromkeys(weights, 0), ""):
        proto = to_proto(model)
    by_name = {value.name: tensor for value, tensor in weights.items()}
    heads: list[tuple[bytes, ir.TensorProtocol | None]] = []
    for initializer in proto.graph.initializer:
        tensor, size, tail = by_name.get(initializer.name), 0, b""
        if tensor is not None:
            initializer.ClearField("external_data")
            initializer.ClearField("data_location")
            size, tail = tensor.nbytes, wire.header(wire.RAW_DATA, tensor.nbytes)
        head = initializer.SerializeToString() + tail
        heads.append((wire.header(wire.INITIALIZER, len(head) + size) + head, tensor))
    proto.graph.ClearField("initializer")
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")

    length = len(graph) + sum(len(head) + (t.nbytes if t else 0) for head, t in heads)
    file.writelines([proto.SerializeToString(), wire.header(wire.GRAPH, length), graph])
    for head, tensor in heads:
        file.write(head)
        file.writelines(() if tensor is None else chunks(tensor))


def _drop_repeated_metadata(tensor: onnx.TensorProto) -> None:
    entries = {entry.key: entry.value for entry in tensor.metadata_props}
    if len(entries) < len(tensor.metadata_props):
        del tensor.metadata_props[:]
        for key, value in entries.items():
            tensor.metadata_props.add(key=key, value=value)
