"""These functions traverse a model's protobuf, before or after onnx-ir sees it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """Return the graphs that a node holds directly, in the order of its attributes."""
    found: list[onnx.GraphProto] = []
    for attribute in node.attribute:
        graphs: Sequence[onnx.GraphProto] = attribute.graphs
        found.extend([attribute.g] if attribute.HasField("g") else graphs)
    return found


def graphs_and_functions(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    while pending:
        owner = pending.pop()
        yield owner
        for node in owner.node:
            pending.extend(bodies(node))


def attributes(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    """Yield the attributes of every node."""
    for owner in graphs_and_functions(model):
        for node in owner.node:
            yield from node.attribute


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every initializer and tensor attribute."""
    for owner in graphs_and_functions(model):
        if isinstance(owner, onnx.GraphProto):
            yield from owner.initializer
    for attribute in attributes(model):
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
