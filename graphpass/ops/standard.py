"""This module recognizes ONNX's own operators, and reads their parameters across opsets."""

from __future__ import annotations

import functools
from typing import Any

import onnx
import onnx_ir as ir

from graphpass.graph.constants import constant_array
from graphpass.graph.walk import optional_operand


def standard_op(node: ir.Node | None) -> str | None:
    """Return the node's op type, if it means what the ONNX specification says.

    None for another domain, and for a node with an attribute that its function's caller supplies.
    """
    if node is None or node.domain != "":
        return None
    return None if any(map(ir.Attr.is_ref, node.attributes.data.values())) else node.op_type


def produced_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    producer = None if value is None else value.producer()
    return producer if standard_op(producer) == op_type else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.data.get(name)
    return default if found is None else found.value


def attribute_or_default(node: ir.Node, name: str) -> Any:
    """Return the attribute, or else its default in the newest version of ONNX's op."""
    return attribute(node, name, _default(node.op_type, name))


@functools.cache
def _default(op_type: str, name: str) -> Any:
    formal = onnx.defs.get_schema(op_type).attributes[name]
    return ir.serde.deserialize_attribute(formal.default_value).value


def has_parameter(node: ir.Node, name: str, index: int) -> bool:
    """Tell whether a parameter is given, as an attribute or as later opsets' input `index`."""
    return name in node.attributes or optional_operand(node, index) is not None


def constant_ints(node: ir.Node, name: str, index: int) -> list[int] | None:
    """Return such a parameter's value, or None if it is absent or computed at run time."""
    if name in node.attributes:
        return list(node.attributes[name].as_ints())
    array = constant_array(optional_operand(node, index))
    return None if array is None else [int(item) for item in array.flat]


def from_first(axis: int, rank: int | None) -> int:
    """Count an axis from the first one. A negative one stays so if the rank is not known."""
    return axis + rank if axis < 0 and rank is not None else axis
