"""The convolution family has 1-D and 2-D Conv and ConvTranspose with constant weights.

pack-conv picks an algorithm, stores the weights for it, and moves the op into a function:

    y = Conv <pads = [1, 1]> (x, w, b)    ->    y = graphpass.packed_conv_0 (x, packed, b)
    w: float[32, 8, 3]                          packed: float[1, 2, 24, 16]

`csrc/conv/conv.c` has an overview of the kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.family import AnchorPass
from graphpass.backends.cpu.layouts import PANEL, Layout
from graphpass.backends.cpu.ort.fusions import layout_changes
from graphpass.backends.cpu.packing import PackedAnchor, pack
from graphpass.graph.constants import constant_tensor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, operands
from graphpass.kernels.types import UnsupportedError
from graphpass.ops.standard import attribute, standard_op
from graphpass.ops.windows import auto_pad
from graphpass.passes.base import Context, option
from graphpass.shapes.analysis import Facts

_CONVS_PER_LAYOUT_CHANGE = {16: 8, 8: 1}
"""For each vector width, onnxruntime's 2-D kernels win where it keeps its layout for this long."""
_MIN_WINOGRAD_CHANNELS = 24
_MIN_SAVED_PRODUCTS = {16: 144, 8: 24}
"""For each vector width, Winograd has to save this much for each channel that it transforms."""
_MIN_SUBNORMAL_SHARE = 0.01
_MAX_WINDOW = 2**16

HeightWidth: TypeAlias = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Conv(PackedAnchor):
    """Its operands are an image, the weights and perhaps a bias. In 1-D the height is 1."""

    family = "conv"

    spatial_axes: int
    in_channels: int
    out_channels: int
    groups: int
    is_transposed: bool
    window: HeightWidth
    strides: HeightWidth
    dilations: HeightWidth
    pads_before: HeightWidth
    pads_after: HeightWidth
    output_padding: HeightWidth
    in_panels: bool = False
    """Whether the filters are packed in panels. Too few to fill half of one stay as they are."""
    use_winograd: bool = False
    flush_subnormals: bool = False

    @property
    def variant(self) -> str:
        if self.flush_subnormals:
            return "flushed"
        if self.use_winograd:
            return "winograd"
        return "direct" if self.in_panels else "by-filter"


@dataclass(frozen=True)
class PackConv(AnchorPass):
    """Give convolutions with constant weights a kernel, and store the weights as it reads them."""

    images: bool | None = option(None, "take all 2-D convolutions, or none; default: if it pays")
    winograd: bool | None = option(
        None, "use Winograd wherever it fits, or never; default: if it pays"
    )

    def alternatives(self) -> list[Self | None]:
        images = [replace(self, images=flag) for flag in (True, False)]
        winograd = [replace(self, winograd=flag) for flag in (False, True)]
        return [*images, *winograd, None]

    def run_on(self, context: Context, scope: Scope) -> None:
        facts, lanes = context.facts, max(context.target.backend.lanes, 8)
        min_saved = {None: _MIN_SAVED_PRODUCTS[lanes], True: 0, False: math.inf}[self.winograd]
        nodes = [node for node in scope.graph if standard_op(node) in ("Conv", "ConvTranspose")]
        images = {node for node in nodes if facts[operand(node, 1)].rank == 4}
        takes_images = self.images
        if takes_images is None and images:
            changes = layout_changes(scope.graph, facts, block=lanes)
            takes_images = changes * _CONVS_PER_LAYOUT_CHANGE[lanes] >= len(images)
        anchors: dict[ir.Node, Conv] = {}
        for node in nodes:
            is_left = node in images and not takes_images and node.op_type == "Conv"
            if is_left and (self.images is False or not _has_subnormals(node)):
                context.remark(node, "onnxruntime keeps it in a blocked layout with its neighbours")
                continue
            try:
                anchors[node] = _anchor(node, facts, min_saved)
            except UnsupportedError as error:
                context.remark(node, f"kernels do not support {error}")
        pack(context.model, scope, anchors)
        context.count("convolutions packed", len(anchors))


def _anchor(node: ir.Node, facts: Facts, min_saved: float) -> Conv:
    weights = constant_tensor(node.inputs[1])
    if weights is None or weights.dtype != ir.DataType.FLOAT or not weights.size:
        raise UnsupportedError("weights that are not float32 constants")
    conv = _with_packed_weights(_describe(node, tuple(weights.shape.numpy())))
    if any(facts[bias].shape != (conv.out_channels,) for bias in operands(node)[2:]):
        raise UnsupportedError("a bias that is not known to fit")
    if _has_subnormals(node):
        return replace(conv, flush_subnormals=True)
    return replace(conv, use_winograd=_gains_by_winograd(conv, min_saved))


def _describe(node: ir.Node, weights: tuple[int, ...]) -> Conv:
    axes, groups = len(weights) - 2, attribute(node, "group", 1)
    if axes not in (1, 2) or groups < 1 or weights[0] % groups:
        raise UnsupportedError("convolutions that are not 1-D or 2-D")

    def on_both_axes(values: Sequence[int] | None, default: int) -> HeightWidth:
        given = list(values) if values else [default] * axes
        if len(given) != axes or not all(default <= value <= _MAX_WINDOW for value in given):
            raise UnsupportedError("such sizes, strides or pads")
        return (default, given[0]) if axes == 1 else (given[0], given[1])

    is_transposed, padding = node.op_type == "ConvTranspose", auto_pad(node)
    window = on_both_axes(weights[2:], 1)
    strides = on_both_axes(attribute(node, "strides"), 1)
    dilations = on_both_axes(attribute(node, "dilations"), 1)
    if padding in ("NOTSET", "VALID"):
        pads = attribute(node, "pads", ()) if padding == "NOTSET" else ()
        before, after = on_both_axes(pads[:axes], 0), on_both_axes(pads[axes:], 0)
    elif padding in ("SAME_UPPER", "SAME_LOWER"):
        if is_transposed or strides != (1, 1) or dilations != (1, 1):
            raise UnsupportedError("padding that depends on the size of the input")
        less, more = ((window[0] - 1) // 2, (window[1] - 1) // 2), (window[0] // 2, window[1] // 2)
        before, after = (less, more) if padding == "SAME_UPPER" else (more, less)
    else:
        raise UnsupportedError("such an auto_pad")
    if window != on_both_axes(attribute(node, "kernel_shape") or weights[2:], 1):
        raise UnsupportedError("a kernel_shape that contradicts the weights")
    extra = on_both_axes(attribute(node, "output_padding"), 0)
    if is_transposed and (
        attribute(node, "output_shape")
        or dilations != (1, 1)
        or any(k % s or e >= s for k, s, e in zip(window, strides, extra, strict=True))
    ):
        raise UnsupportedError("a transposed convolution whose stride does not divide its window")
    first, second = weights[0], weights[1] * groups
    return Conv(
        layout=Layout(weights),
        spatial_axes=axes,
        in_channels=first if is_transposed else second,
        out_channels=second if is_transposed else first,
        groups=groups,
        is_transposed=is_transposed,
        window=window,
        strides=strides,
        dilations=dilations,
        pads_before=before,
        pads_after=after,
        output_padding=extra,
    )


def _with_packed_weights(conv: Conv) -> Conv:
    """Pack [group, filter, depth] as [group, panel, depth, filter in the panel]."""
    layout, groups, filters = conv.layout, conv.groups, conv.out_channels // conv.groups
    if conv.is_transposed:
        # It is a plain convolution with a filter for each channel and phase of its stride.
        (ky, kx), (sy, sx) = conv.window, conv.strides
        by_phase = (groups, conv.in_channels // groups, filters, ky // sy, sy, kx // sx, sx)
        layout = layout.permuted(by_phase, (0, 2, 4, 6, 1, 3, 5))
        filters *= sy * sx
    if filters < PANEL // 2:
        return replace(conv, layout=layout)
    depth = math.prod(layout.shape) // groups // filters
    layout = layout.in_panels((groups, filters, depth), axis=1, order=(0, 1, 3, 2))
    return replace(conv, layout=layout, in_panels=True)


def _has_subnormals(node: ir.Node) -> bool:
    """Whether enough of the weights are subnormal to slow the convolution down."""
    weights = constant_tensor(node.inputs[1])
    if weights is None or weights.dtype != ir.DataType.FLOAT:
        return False
    sizes = np.abs(weights.numpy())
    count = np.count_nonzero((sizes > 0) & (sizes < np.finfo(np.float32).smallest_normal))
    return bool(count > _MIN_SUBNORMAL_SHARE * weights.size)


def _gains_by_winograd(conv: Conv, min_saved: float) -> bool:
    taps = conv.window[0] if conv.window[0] > 1 else conv.window[1]
    is_plain = not conv.is_transposed and conv.groups == 1 and conv.strides == (1, 1)
    channels = conv.in_channels, conv.out_channels
    saved = (taps // 2 + 1) * math.prod(conv.window) // taps * math.prod(channels)
    is_deep = min(channels) >= _MIN_WINOGRAD_CHANNELS and saved >= min_saved * sum(channels)
    return is_plain and is_deep and taps > 1 and taps % 2 == 1
