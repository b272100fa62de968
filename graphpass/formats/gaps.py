"""What onnx-ir cannot hold is hidden from it on loading, and restored on saving.

- It drops sparse tensors, so they are dense in memory.
- It refuses a list of strings that are not UTF-8, such as a vocabulary of byte tokens. In memory
  each such string is a marker followed by its bytes in hex.
- A graph may declare a value twice: as an input and an output, or as two outputs. onnx-ir keeps the
  last declaration, and onnxruntime goes by the first.
- It lacks map types, which `maps.py` spells as opaque ones.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import numpy_helper

from graphpass.errors import InputError
from graphpass.formats.maps import hide_maps, restore_maps
from graphpass.formats.protos import attributes, graphs_and_functions
from graphpass.graph.state import Key

_MAX_DENSE_BYTES = 2**31
_MARKER = b"\0graphpass.hex:"


@dataclass(frozen=True)
class Hidden:
    """The parts of the main graph that cannot be rebuilt from the model in memory, by name."""

    sparse: dict[str, onnx.SparseTensorProto] = field(default_factory=dict)
    passthroughs: dict[str, tuple[onnx.TypeProto, onnx.ValueInfoProto]] = field(
        default_factory=dict
    )
    """Each input that is also an output: its type as the one, and its declaration as the other."""


HIDDEN: Key[Hidden] = Key("hidden", show=None)


def hide(model: onnx.ModelProto) -> Hidden:
    graph, hidden = model.graph, Hidden()
    inputs = {info.name: info for info in graph.input}
    for info in graph.output:
        if info.name in inputs and info != inputs[info.name]:
            hidden.passthroughs[info.name] = copy.deepcopy((inputs[info.name].type, info))
    _lift_sparse_outputs(graph)
    hidden.sparse.update({t.values.name: copy.deepcopy(t) for t in graph.sparse_initializer})
    for owner in graphs_and_functions(model):
        if isinstance(owner, onnx.GraphProto):
            _repeat_first_declarations(owner)
            owner.initializer.extend(_dense(tensor) for tensor in owner.sparse_initializer)
            owner.ClearField("sparse_initializer")
        for node in owner.node:
            if (sparse := _sparse_constant(node)) is not None:
                node.attribute[0].CopyFrom(onnx.helper.make_attribute("value", _dense(sparse)))
    for attribute in attributes(model):
        for index, item in enumerate(attribute.strings):
            if item.startswith(_MARKER) or item.decode(errors="ignore").encode() != item:
                attribute.strings[index] = _MARKER + item.hex().encode()
    hide_maps(model)
    return hidden


def restore(model: onnx.ModelProto, hidden: Hidden) -> None:
    graph = model.graph
    for index in reversed(range(len(graph.initializer))):
        if (original := hidden.sparse.get(graph.initializer[index].name)) is not None:
            graph.sparse_initializer.append(original)
            del graph.initializer[index]
    for attribute in attributes(model):
        for index, item in enumerate(attribute.strings):
            if item.startswith(_MARKER):
                attribute.strings[index] = bytes.fromhex(item.removeprefix(_MARKER).decode())
    restore_maps(model)
    for info in graph.output:
        as_input, as_output = hidden.passthroughs.get(info.name, (None, info))
        if info.type == as_input:  # Otherwise the user has changed the input.
            info.CopyFrom(as_output)


def _repeat_first_declarations(graph: onnx.GraphProto) -> None:
    first = {info.name: info for info in graph.input if info.type.WhichOneof("value")}
    for info in graph.output:
        if info.name in first:
            info.CopyFrom(first[info.name])
        elif info.type.WhichOneof("value"):
            first[info.name] = info


def _sparse_constant(node: onnx.NodeProto) -> onnx.SparseTensorProto | None:
    if (
        node.op_type == "Constant"
        and node.attribute
        and node.attribute[0].HasField("sparse_tensor")
    ):
        return node.attribute[0].sparse_tensor
    return None


def _lift_sparse_outputs(graph: onnx.GraphProto) -> None:
    """onnxruntime returns such a Constant as a sparse tensor, as it does a sparse initializer."""
    outputs = {info.name for info in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        if outputs.intersection(node.output[:1]) and (sparse := _sparse_constant(node)) is not None:
            graph.sparse_initializer.append(sparse)
            graph.sparse_initializer[-1].values.name = node.output[0]
            del graph.node[index]


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values = numpy_helper.to_array(sparse.values)
    indices = numpy_helper.to_array(sparse.indices)
    if np.prod(sparse.dims, dtype=float) * values.itemsize >= _MAX_DENSE_BYTES:
        raise InputError(f"the sparse tensor {sparse.values.name!r} is over 2 GiB when dense")
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    if values.dtype == object:
        dense.fill("")
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return numpy_helper.from_array(dense, sparse.values.name)
