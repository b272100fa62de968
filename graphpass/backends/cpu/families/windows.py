"""The window and the weights of a convolution, or the window of a pool, as kernels take them."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from graphpass.graph.constants import Array, constant_array, constant_tensor
from graphpass.graph.walk import operands
from graphpass.kernels.attributes import require_known_attributes
from graphpass.kernels.types import UnsupportedError
from graphpass.ops.standard import attribute
from graphpass.ops.windows import auto_pad
from graphpass.shapes.analysis import Facts

_MAX_WINDOW = 2**16
_MIN_SUBNORMAL_SHARE = 0.01

HeightWidth: TypeAlias = tuple[int, int]


class Padding(enum.Enum):
    EXPLICIT = enum.auto()
    SAME_UPPER = enum.auto()
    SAME_LOWER = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Window:
    """In 1-D the height is 1."""

    size: HeightWidth
    strides: HeightWidth = (1, 1)
    dilations: HeightWidth = (1, 1)
    pads_before: HeightWidth = (0, 0)
    pads_after: HeightWidth = (0, 0)
    output_padding: HeightWidth = (0, 0)
    padding: Padding = Padding.EXPLICIT
    """The padding is explicit unless the pads depend on the size of the input."""
    rounds_up: bool = False


def window_of(node: ir.Node, size: Sequence[int]) -> Window:
    """Read the attributes of an op whose window has this size, or raise `UnsupportedError`."""
    require_known_attributes(node)
    axes = len(size)
    if axes not in (1, 2):
        raise UnsupportedError(f"{axes}-D windows")

    def on_both_axes(values: Sequence[int] | None, default: int) -> HeightWidth:
        given = list(values) if values else [default] * axes
        if len(given) != axes or not all(default <= value <= _MAX_WINDOW for value in given):
            raise UnsupportedError(f"{given} as the sizes, strides or pads of a {axes}-D window")
        return (default, given[0]) if axes == 1 else (given[0], given[1])

    window = Window(
        size=on_both_axes(size, 1),
        strides=on_both_axes(attribute(node, "strides"), 1),
        dilations=on_both_axes(attribute(node, "dilations"), 1),
        output_padding=on_both_axes(attribute(node, "output_padding"), 0),
        rounds_up=bool(attribute(node, "ceil_mode", 0)),
    )
    if window.size != on_both_axes(attribute(node, "kernel_shape") or size, 1):
        raise UnsupportedError("a kernel_shape that contradicts the weights")
    if attribute(node, "output_shape") or any(
        extra >= stride for extra, stride in zip(window.output_padding, window.strides, strict=True)
    ):
        raise UnsupportedError("an output_shape, or an output_padding as large as the stride")
    mode = auto_pad(node)
    if mode == "NOTSET":
        pads = attribute(node, "pads", ())
        before, after = on_both_axes(pads[:axes], 0), on_both_axes(pads[axes:], 0)
        return replace(window, pads_before=before, pads_after=after)
    if window.rounds_up:
        raise UnsupportedError("a ceil_mode together with an auto_pad")
    if mode == "VALID":
        return window
    if mode not in ("SAME_UPPER", "SAME_LOWER") or node.op_type == "ConvTranspose":
        raise UnsupportedError(f"the auto_pad {mode} in a {node.op_type}")
    return _keeping_size(window, Padding[mode])


def _keeping_size(window: Window, padding: Padding) -> Window:
    # Where the stride skips inputs, the versions of onnxruntime differ in where they start.
    skips = any(stride > size + 1 for stride, size in zip(window.strides, window.size, strict=True))
    if skips or window.dilations != (1, 1):
        raise UnsupportedError("an auto_pad with a dilation, or with a stride beyond the window")
    if window.strides != (1, 1):
        return replace(window, padding=padding)
    height, width = window.size
    less, more = ((height - 1) // 2, (width - 1) // 2), (height // 2, width // 2)
    if padding == Padding.SAME_UPPER:
        return replace(window, pads_before=less, pads_after=more)
    return replace(window, pads_before=more, pads_after=less)


def float_weights(layer: ir.Node) -> Array:
    """Return the weights of a layer whose kernel computes in float32."""
    weights = constant_array(layer.inputs[1])
    if weights is None or weights.dtype != np.float32 or not weights.size:
        raise UnsupportedError("weights that are not float32 constants")
    # Zero times Inf is a NaN, and kernels multiply other parts of the padding than onnxruntime.
    if not np.isfinite(weights).all():
        raise UnsupportedError("weights that are not finite")
    return weights


def channels_of(conv: ir.Node, weights: Sequence[int], facts: Facts) -> tuple[int, int, int]:
    """Return the groups of a convolution, and the channels of its input and of its result."""
    groups = attribute(conv, "group", 1)
    if groups < 1 or weights[0] % groups:
        raise UnsupportedError("groups that do not divide the channels")
    inputs, outputs = weights[1] * groups, weights[0]
    if conv.op_type == "ConvTranspose":
        inputs, outputs = outputs, inputs
    if any(facts[bias].shape != (outputs,) for bias in operands(conv)[2:]):
        raise UnsupportedError("a bias that is not known to fit")
    return groups, inputs, outputs


def has_subnormals(conv: ir.Node) -> bool:
    """Whether so many weights are subnormal that `csrc/simd/subnormals.h` pays."""
    weights = constant_tensor(conv.inputs[1])
    if weights is None or weights.dtype != ir.DataType.FLOAT:
        return False
    sizes = np.abs(weights.numpy())
    count = np.count_nonzero((sizes > 0) & (sizes < np.finfo(np.float32).smallest_normal))
    return bool(count > _MIN_SUBNORMAL_SHARE * weights.size)
