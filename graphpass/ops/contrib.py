"""This module recognizes the ops of onnxruntime's own domain."""

from __future__ import annotations

import onnx_ir as ir

CONTRIB_DOMAIN = "com.microsoft"
BLOCKED_DOMAIN = "com.microsoft.nchwc"
"""The domain of the ops that work on images whose channels lie in blocks."""


def contrib_op(node: ir.Node | None) -> str | None:
    """Do for that domain what `standard_op` does for ONNX's."""
    if node is None or node.domain != CONTRIB_DOMAIN:
        return None
    return None if any(each.is_ref() for each in node.attributes.values()) else node.op_type
