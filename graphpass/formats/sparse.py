"""onnx-ir drops sparse tensors, so they are dense in memory and sparse again when saved."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import numpy_helper

from graphpass.errors import InputError
from graphpass.formats.protos import graphs_and_functions

_MAX_DENSE_BYTES = 2**31

SparseTensors = dict[str, onnx.SparseTensorProto]


def densify(model: onnx.ModelProto) -> SparseTensors:
    """Make every sparse tensor dense, and return the main graph's sparse initializers."""
    _lift_sparse_outputs(model.graph)
    originals: SparseTensors = {}
    for tensor in model.graph.sparse_initializer:
        originals[tensor.values.name] = onnx.SparseTensorProto()
        originals[tensor.values.name].CopyFrom(tensor)
    for owner in graphs_and_functions(model):
        if isinstance(owner, onnx.GraphProto):
            owner.initializer.extend(_dense(tensor) for tensor in owner.sparse_initializer)
            owner.ClearField("sparse_initializer")
        for node in owner.node:
            if node.op_type == "Constant" and node.attribute:
                attribute = node.attribute[0]
                if attribute.HasField("sparse_tensor"):
                    dense = _dense(attribute.sparse_tensor)
                    attribute.CopyFrom(onnx.helper.make_attribute("value", dense))
    return originals


def restore(model: onnx.ModelProto, originals: SparseTensors) -> None:
    """Swap the initializers that survived for their sparse originals."""
    initializers = model.graph.initializer
    for index in reversed(range(len(initializers))):
        if (original := originals.get(initializers[index].name)) is not None:
            model.graph.sparse_initializer.append(original)
            del initializers[index]
    declared = model.graph.value_info
    for index in reversed(range(len(declared))):
        if declared[index].name in originals:
            del declared[index]


def _lift_sparse_outputs(graph: onnx.GraphProto) -> None:
    """onnxruntime returns such a Constant as a sparse tensor, as it does a sparse initializer."""
    outputs = {info.name for info in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        is_output = node.op_type == "Constant" and node.output and node.output[0] in outputs
        if is_output and node.attribute and node.attribute[0].HasField("sparse_tensor"):
            graph.sparse_initializer.append(node.attribute[0].sparse_tensor)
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
