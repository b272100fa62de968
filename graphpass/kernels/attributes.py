"""The attributes that kernels either follow, or know to make no difference.

A later opset may add one that changes what an op computes. A node that has it is left alone.
"""

from __future__ import annotations

import functools

import onnx
import onnx_ir as ir

from graphpass.kernels.types import UnsupportedError
from graphpass.ops.contrib import CONTRIB_DOMAIN

_OPSETS = range(9, 30)
"""Kernels know the attributes that their ops have in these. Widen it only for ones they follow."""

_OF_OTHER_DOMAINS = {(CONTRIB_DOMAIN, "QuickGelu"): {"alpha"}}


def require_known_attributes(node: ir.Node) -> None:
    for name in node.attributes:
        if name not in _known(node.domain, node.op_type):
            raise UnsupportedError(f"the attribute {name}")


@functools.cache
def _known(domain: str, op_type: str) -> set[str]:
    if domain:
        return _OF_OTHER_DOMAINS.get((domain, op_type), set())
    opsets = (opset for opset in _OPSETS if onnx.defs.has(op_type, opset))
    return {name for opset in opsets for name in onnx.defs.get_schema(op_type, opset).attributes}
