"""The attributes that kernels either follow, or know to make no difference.

A later opset may add one that changes what an op computes. A node that has it is left alone.
"""

from __future__ import annotations

import onnx_ir as ir

from graphpass.kernels.types import UnsupportedError
from graphpass.ops.contrib import CONTRIB_DOMAIN
from graphpass.ops.kinds import REDUCTIONS

_WINDOW = "auto_pad dilations kernel_shape pads strides"
_STANDARD = {
    **dict.fromkeys(["Celu", "Elu", "LeakyRelu", "Swish", "ThresholdedRelu"], "alpha"),
    **dict.fromkeys(["Concat", "LogSoftmax", "Softmax"], "axis"),
    **dict.fromkeys(["Conv", "ConvInteger"], f"{_WINDOW} group"),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], "axis epsilon stash_type"),
    **dict.fromkeys(REDUCTIONS, "axes keepdims noop_with_empty_axes"),
    "AveragePool": f"{_WINDOW} ceil_mode count_include_pad",
    "BatchNormalization": "epsilon momentum training_mode",
    "Cast": "round_mode saturate to",
    "Clip": "max min",
    "ConvTranspose": f"{_WINDOW} group output_padding output_shape",
    "Gelu": "approximate",
    "HardSigmoid": "alpha beta",
    "InstanceNormalization": "epsilon",
    "IsInf": "detect_negative detect_positive",
    "MaxPool": f"{_WINDOW} ceil_mode storage_order",
    "Resize": "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside"
    " extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
    "Selu": "alpha gamma",
    "Slice": "axes ends starts",
    "Split": "axis num_outputs split",
    "Transpose": "perm",
}
_KNOWN = {"": _STANDARD, CONTRIB_DOMAIN: {"QuickGelu": "alpha"}}


def require_known_attributes(node: ir.Node) -> None:
    known = _KNOWN.get(node.domain, {}).get(node.op_type, "").split()
    for name in node.attributes:
        if name not in known:
            raise UnsupportedError(f"the attribute {name}")
