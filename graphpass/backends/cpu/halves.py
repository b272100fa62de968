"""Many files of float32 hold only numbers of 16 bits, which can be stored so without loss."""

from __future__ import annotations

import math

import numpy as np

from graphpass.graph.constants import Array
from graphpass.kernels.types import BFLOAT16, FLOAT16, ElementType
from graphpass.ops import versions

_PIECE = 2**16


def exact_half(weights: Array, opset: int) -> ElementType | None:
    """Return a type of 16 bits that holds each of the weights."""
    elements = [BFLOAT16, FLOAT16] if opset >= versions.BFLOAT16 else [FLOAT16]
    return next((element for element in elements if _holds_exactly(element, weights)), None)


def _holds_exactly(element: ElementType, weights: Array) -> bool:
    """Compare bits, a piece at a time, as the first piece settles it for most weights."""
    flat = weights.reshape(-1)
    with np.errstate(over="ignore", invalid="ignore"):
        return all(
            piece.astype(element.onnx.numpy()).astype(np.float32).tobytes() == piece.tobytes()
            for piece in np.array_split(flat, math.ceil(flat.size / _PIECE))
        )
