"""Finding the nodes that their op does not allow, such as for the types of their operands."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from graphpass.formats.validate import schema_of
from graphpass.graph.names import describe_node
from graphpass.graph.walk import nested_nodes
from graphpass.shapes.analysis import Facts


def type_errors(model: ir.Model, facts: Facts) -> Iterator[str]:
    """Only ONNX's own ops, and types that are proven, are looked at."""
    opset = model.opset_imports.get("", 0)
    for node in nested_nodes(model.graph):
        if node.domain not in model.opset_imports:
            yield f"the model does not import the domain {node.domain!r}"
        elif node.domain != "":
            continue
        elif not onnx.defs.has(node.op_type, opset):
            yield f"opset {opset} has no {node.op_type}"
        elif problem := _problem(node, opset, facts):
            yield f"{describe_node(node)} {problem}"


def _problem(node: ir.Node, opset: int, facts: Facts) -> str | None:
    schema, attributes = schema_of(node.op_type, opset)
    if unknown := node.attributes.keys() - attributes.keys():
        return f"cannot have the attribute {min(unknown)!r}"
    formals, bound = schema.inputs, dict[str, str]()
    for index, value in enumerate(node.inputs):
        if value is None or (dtype := facts[value].dtype) is None:
            continue
        formal, name = formals[min(index, len(formals) - 1)], dtype.name.lower()
        if not any(f"tensor({name})" in allowed for allowed in formal.types):
            return f"does not take {name} as its input {formal.name}"
        if formal.is_homogeneous and bound.setdefault(formal.type_str, name) != name:
            return f"mixes {bound[formal.type_str]} and {name}"
    return None
