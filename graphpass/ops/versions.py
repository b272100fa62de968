"""The first version of ONNX's operator set that has an op, or a form of one."""

from graphpass.graph import builder

CAST_TO_AS_INT = 6
TILE_BY_REPEATS = 6
BROADCASTING = 7
"""Older opsets broadcast by an `axis` attribute, not by numpy's rule."""
EXPAND = 8
SUM_BROADCASTS = 8
SCAN_WITHOUT_BATCH = 9
RANGE = 11
RESIZE_WITH_ROI = 11
SOFTMAX_ON_ONE_AXIS = 13
RESHAPE_ALLOWZERO = 14
LAYER_NORM = 17
GELU = 20
RMS_NORM = 23

# The builder chooses between the old and the new form of these ops itself.
SLICE_BY_INPUTS = builder.SLICE_BY_INPUTS_SINCE
SPLIT_BY_INPUT = builder.SPLIT_BY_INPUT_SINCE
