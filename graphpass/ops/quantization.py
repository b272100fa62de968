"""This module finds the nodes that a runtime may fuse with a quantization marker.

Those fusions are lossy, and which one applies depends on the exact ops beside the marker.
onnxruntime runs a MatMul of dequantized weights with 8-bit activations, say, but not a Gemm that
transposes them. So a rewrite must not put other ops next to a marker.
"""

from __future__ import annotations

import itertools

import onnx_ir as ir

from graphpass.graph.walk import first_sources, operands, users
from graphpass.ops.kinds import RESHAPES

QUANTIZATION_MARKERS = frozenset({"QuantizeLinear", "DequantizeLinear"})
"""Runtimes read these in pairs around other ops, so each stays where it is."""

# Runtimes move a marker across these ops, or drop them.
_TRANSPARENT = RESHAPES | {"Cast", "Dropout", "Identity", "MaxPool", "Slice", "Transpose"}
_ABSORBED_BY_QUANTIZE = _TRANSPARENT | {"Clip", "Relu"}
_MAX_DISTANCE = 16


def is_dequantized(value: ir.Value | None) -> bool:
    """Tell whether the value is what a DequantizeLinear gives, perhaps rearranged."""
    for node in itertools.islice(first_sources(value), _MAX_DISTANCE):
        if node.op_type not in _TRANSPARENT:
            return node.op_type == "DequantizeLinear"
    return False


def gets_quantized(value: ir.Value) -> bool:
    """Tell whether a QuantizeLinear reads the value, perhaps rearranged or clipped."""
    values = [value]
    for _ in range(_MAX_DISTANCE):
        readers = [user for each in values for user in users(each) if user.inputs[0] is each]
        if any(user.op_type == "QuantizeLinear" for user in readers):
            return True
        passing = [user for user in readers if user.op_type in _ABSORBED_BY_QUANTIZE]
        values = [output for user in passing for output in user.outputs[:1]]
    return False


def borders_quantization(node: ir.Node) -> bool:
    return any(map(is_dequantized, operands(node))) or any(map(gets_quantized, node.outputs))
