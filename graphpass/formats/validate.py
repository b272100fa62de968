"""Passes rely on these structural checks.

ONNX's own checker is stricter than onnxruntime, and rejects published models that run.
"""

from __future__ import annotations

import functools
from typing import Any

import onnx
import onnx_ir as ir

from graphpass import limits
from graphpass.errors import InputError
from graphpass.formats.weights import stored_tensors
from graphpass.graph.walk import defined_values, nested_graphs, operands, root_graphs


def validate(model: ir.Model) -> None:
    for root in root_graphs(model):
        for domain, version in root.opset_imports.items():
            if not 0 <= version < 2**31:
                raise InputError(f"malformed model: the opset {domain!r} has version {version}")
        graphs = list(nested_graphs(root))
        defined = {value for graph in graphs for value in defined_values(graph)}
        for graph in graphs:
            for value in (*(v for node in graph for v in operands(node)), *graph.outputs):
                if value not in defined:
                    raise InputError(f"malformed model: {value.name!r} is read but never defined")
            for node in graph:
                if node.domain == "":
                    _check_signature(node, root.opset_imports.get("", 0))


def check_data(model: ir.Model) -> None:
    """Check that each tensor in the model's file holds as much as it declares."""
    for tensor in stored_tensors(model):
        label = f"malformed model: the tensor {tensor.name or ''!r}"
        if not isinstance(tensor, ir.serde.TensorProtoTensor):
            continue
        try:
            if min(tensor.raw.dims, default=0) < 0 or tensor.nbytes > limits.MAX_TENSOR_BYTES:
                raise InputError(f"{label} declares the impossible shape {list(tensor.raw.dims)}")
            if tensor.numpy().shape != tuple(tensor.raw.dims):
                raise ValueError
        except (ValueError, TypeError, AssertionError) as error:
            raise InputError(f"{label} does not hold the type and shape it declares") from error


def _check_signature(node: ir.Node, opset: int) -> None:
    if not onnx.defs.has(node.op_type, opset):
        return
    schema, attributes = schema_of(node.op_type, opset)
    label = f"malformed model: the {node.op_type} node {node.name or ''!r}"
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    omitted = (schema.inputs[: n + 1][-1] for n, value in enumerate(node.inputs) if value is None)
    if len(node.inputs) > schema.max_input:
        raise InputError(f"{label} has too many inputs")
    if len(node.inputs) < schema.min_input or any(formal.option != optional for formal in omitted):
        raise InputError(f"{label} lacks an input")
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        raise InputError(f"{label} has the wrong number of outputs")
    for name, formal in attributes.items():
        given = node.attributes.data.get(name)
        if given is None and formal.required:
            raise InputError(f"{label} lacks the attribute {name!r}")
        if given is not None and not given.is_ref() and given.type != int(formal.type):
            raise InputError(f"{label} has the wrong type for its attribute {name!r}")


@functools.cache
def schema_of(op_type: str, opset: int) -> tuple[onnx.defs.OpSchema, dict[str, Any]]:
    return (schema := onnx.defs.get_schema(op_type, opset)), schema.attributes  # Both are copies.
