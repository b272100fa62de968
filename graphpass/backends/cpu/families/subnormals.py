"""Convolutions with subnormal weights take those for zero: see `csrc/simd/subnormals.h`."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphpass.graph.constants import constant_tensor

_MIN_SUBNORMAL_SHARE = 0.01


def has_subnormals(conv: ir.Node) -> bool:
    """Whether enough of the weights are subnormal to slow the convolution down."""
    weights = constant_tensor(conv.inputs[1])
    if weights is None or weights.dtype != ir.DataType.FLOAT:
        return False
    sizes = np.abs(weights.numpy())
    count = np.count_nonzero((sizes > 0) & (sizes < np.finfo(np.float32).smallest_normal))
    return bool(count > _MIN_SUBNORMAL_SHARE * weights.size)
