"""This module recognizes the ops of onnxruntime's own domain."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import onnx_ir as ir

from graphpass.ops.standard import attribute

CONTRIB_DOMAIN = "com.microsoft"
BLOCKED_DOMAIN = "com.microsoft.nchwc"
"""Its ops work on images whose channels lie in blocks."""


def contrib_op(node: ir.Node | None) -> str | None:
    """Do for that domain what `standard_op` does for ONNX's."""
    if node is None or node.domain != CONTRIB_DOMAIN:
        return None
    return None if any(each.is_ref() for each in node.attributes.values()) else node.op_type


def unhandled_part(
    node: ir.Node, inputs: int, attributes: Collection[str], defaults: Mapping[str, object]
) -> str | None:
    """Name what a node has beyond its first `inputs`, these attributes and those defaults.

    These ops gain inputs and attributes with every release, and keep their version.
    """
    if any(value is not None for value in node.inputs[inputs:]):
        return f"an input beyond the first {inputs}"
    for name in node.attributes:
        if name not in attributes and (
            name not in defaults or attribute(node, name) != defaults[name]
        ):
            return f"the attribute {name}"
    return None
