"""Each constant here is the first version of ONNX's opset that has an op, or a form of one."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from graphpass.graph import builder

RESHAPE_BY_INPUT = 5
CAST_TO_AS_INT = 6
TILE_BY_REPEATS = 6
BROADCASTING = 7
"""Older opsets broadcast by an `axis` attribute, not by numpy's rule."""
EXPAND = 8
SUM_BROADCASTS = 8
SCAN_WITHOUT_BATCH = 9
INTEGER_CONSTANTS = 9
WHERE = 9
RANGE = 11
RESIZE_WITH_ROI = 11
INTEGER_CLIP = 12
SOFTMAX_ON_ONE_AXIS = 13
BFLOAT16 = 13
LAYER_NORM = 17
AVERAGE_CLIPS = 19
"""From here on, onnxruntime counts no part of a window that lies beyond the padding."""
GELU = 20
RMS_NORM = 23

# The builder chooses between the old and the new form of these ops itself.
SLICE_BY_INPUTS = builder.SLICE_BY_INPUTS_SINCE
SPLIT_BY_INPUT = builder.SPLIT_BY_INPUT_SINCE


# Their ops gained these with defaults that mean what the older version did.
_ADDED_ATTRIBUTES = frozenset(
    """
    allowzero end round_mode saturate select_last_index sparse_value start value_float value_floats
    value_int value_ints value_string value_strings
    """.split()
)


def means_the_same(node: ir.Node, version: int, other: int) -> bool:
    """Tell whether two versions of a node's opset differ, for this node, at most in its types."""
    if not all(onnx.defs.has(node.op_type, each, node.domain) for each in (version, other)):
        return False
    first, second = (onnx.defs.get_schema(node.op_type, v, node.domain) for v in (version, other))
    return _signature(first, node) == _signature(second, node)


def _signature(schema: onnx.defs.OpSchema, node: ir.Node) -> object:
    defaults = {
        name: formal.default_value
        for name, formal in schema.attributes.items()
        if name in node.attributes or name not in _ADDED_ATTRIBUTES
    }
    return len(schema.inputs), len(schema.outputs), defaults
