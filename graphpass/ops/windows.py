"""This module reads the parameters of convolutions and pools."""

from __future__ import annotations

import onnx_ir as ir

from graphpass.ops.standard import attribute


def auto_pad(node: ir.Node) -> str:
    """Return the node's padding mode. onnxruntime reads an empty one as NOTSET."""
    mode: str = attribute(node, "auto_pad") or "NOTSET"
    return mode
