"""The convolution family has 1-D and 2-D Conv and ConvTranspose with constant weights.

pack-conv picks an algorithm, stores the weights for it, and moves the op into a function:

    y = Conv <pads = [1, 1]> (x, w, b)    ->    y = graphpass.packed_conv_0 (x, packed, b)
    w: float[32, 8, 3]                          packed: float[1, 2, 24, 16]

`csrc/conv/conv.c` has an overview of the kernel.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

import onnx_ir as ir

from graphpass.backends.cpu.families import windows
from graphpass.backends.cpu.families.conv_costs import why_runtime_wins
from graphpass.backends.cpu.families.region.grow import form_regions
from graphpass.backends.cpu.family import AnchorPass, require_floats
from graphpass.backends.cpu.formats import ProductFormat, take_format
from graphpass.backends.cpu.isa import Feature
from graphpass.backends.cpu.layouts import Layout
from graphpass.backends.cpu.ort.fusions import layout_changes
from graphpass.backends.cpu.packing import PackedAnchor, pack
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand
from graphpass.kernels.types import UnsupportedError
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.base import Context, option
from graphpass.passes.precision import APPROXIMATE
from graphpass.shapes.analysis import Facts

_CONVS_PER_LAYOUT_CHANGE = {16: 8, 8: 1}
"""For each vector width, onnxruntime's 2-D kernels win where it keeps its layout for this long."""
_MIN_PANEL_FILTERS = 4
"""With fewer in a group, a pass over the image for each is faster than a padded tile."""
_MIN_WINOGRAD_CHANNELS = 24
_MIN_SAVED_PRODUCTS = {16: 144, 8: 24}
"""For each vector width, Winograd has to save this much for each channel that it transforms."""


@dataclass(frozen=True, kw_only=True)
class Conv(PackedAnchor):
    """The operands are an image, the weights and perhaps a bias. In 1-D the height is 1."""

    family = "conv"

    spatial_axes: int
    in_channels: int
    out_channels: int
    groups: int
    is_transposed: bool
    window: windows.Window
    in_panels: bool = False
    """Whether the filters are packed in panels. A few stay as they are."""
    winograd_lanes: int = 0
    """Winograd is used on vectors of up to this many floats."""
    flush_subnormals: bool = False

    @property
    def variant(self) -> str:
        if self.layout.format:
            return self.layout.format.name
        if self.flush_subnormals:
            return "flushed"
        if self.winograd_lanes:
            return "winograd"
        return "direct" if self.in_panels else "by-filter"

    def parameters(self) -> dict[str, object]:
        return super().parameters() | {"format": self.layout.format}


@dataclass(frozen=True)
class PackConv(AnchorPass):
    """Give convolutions with constant weights a kernel, and store the weights as it reads them."""

    images: bool | None = option(None, "take all 2-D convolutions, or none; default: if it pays")
    winograd: bool | None = option(
        None, "use Winograd, which changes the results; default: under --precision, if it pays"
    )
    regions: bool = option(True, "run 2-D convolutions and the ops between them as one kernel")

    def alternatives(self) -> list[Self | None]:
        images = [replace(self, images=flag) for flag in (True, False)]
        return [*images, replace(self, regions=False), None]

    def run_on(self, context: Context, scope: Scope) -> None:
        # Winograd rounds each pixel by its place in a tile, which breaks counts and ties.
        winograd = self.winograd
        if winograd is None and not APPROXIMATE.get(context.model):
            winograd = False
        if self.regions and self.images is not False:
            form_regions(
                context, scope, winograd=winograd is not False, takes_all=bool(self.images)
            )
        facts = context.facts
        nodes = [node for node in scope.graph if standard_op(node) in ("Conv", "ConvTranspose")]
        left_with_avx2 = self._left_to_runtime(scope, nodes, facts, lanes=8)
        left = left_with_avx2
        if Feature.AVX512 in context.target.backend.features:
            left = left & self._left_to_runtime(scope, nodes, facts, lanes=16)
        anchors: dict[ir.Node, Conv] = {}
        for node in nodes:
            try:
                reason = None if self.images else why_runtime_wins(node, facts)
                if reason is None and node in left:
                    reason = "onnxruntime keeps it in a blocked layout with its neighbours"
                if reason is not None:
                    context.remark(node, reason)
                    continue
                needs = (Feature.AVX512,) if node in left_with_avx2 else ()
                anchors[node] = replace(_anchor(node, facts, winograd), needs=needs)
            except UnsupportedError as error:
                context.remark(node, f"kernels do not support {error}")
        pack(context.model, scope, anchors)
        context.count("convolutions packed", len(anchors))

    def _left_to_runtime(
        self, scope: Scope, nodes: list[ir.Node], facts: Facts, lanes: int
    ) -> set[ir.Node]:
        """Return the nodes in which onnxruntime wins, with vectors of so many floats."""
        images = [node for node in nodes if facts[operand(node, 1)].rank == 4]
        takes_images = self.images
        if takes_images is None and images:
            changes = layout_changes(scope.graph, facts, block=lanes)
            takes_images = changes * _CONVS_PER_LAYOUT_CHANGE[lanes] >= len(images)
        left = {node for node in images if node.op_type == "Conv" and not takes_images}
        return {n for n in left if self.images is False or not _is_slow_in_runtime(n, facts, lanes)}


def _is_slow_in_runtime(node: ir.Node, facts: Facts, block: int) -> bool:
    """onnxruntime has no blocked form for ragged groups, and writes out all their windows."""
    _, channels, *window = facts[operand(node, 1)].shape or ()
    is_ragged = isinstance(channels, int) and channels > 1 and channels % block != 0
    is_grouped = attribute(node, "group", 1) > 1
    return (is_grouped and is_ragged and window != [1, 1]) or windows.has_subnormals(node)


def _anchor(node: ir.Node, facts: Facts, winograd: bool | None) -> Conv:
    shape = windows.float_weights(node).shape
    require_floats(facts, operand(node, 0))
    conv = _describe(node, shape, facts)
    product = take_format(operand(node, 1), weights_right=False) if conv.groups == 1 else None
    conv = _with_packed_weights(conv, product)
    if product:
        return conv
    if windows.has_subnormals(node):
        return replace(conv, flush_subnormals=True)
    if winograd is False:
        return conv
    gaining = (
        lanes
        for lanes, least in _MIN_SAVED_PRODUCTS.items()
        if _gains_by_winograd(conv, min_saved=0 if winograd else least)
    )
    return replace(conv, winograd_lanes=max(gaining, default=0))


def _describe(node: ir.Node, weights: tuple[int, ...], facts: Facts) -> Conv:
    window = windows.window_of(node, weights[2:])
    groups, in_channels, out_channels = windows.channels_of(node, weights, facts)
    if window.padding != windows.Padding.EXPLICIT:
        raise UnsupportedError("padding that depends on the size of the input")
    is_transposed = node.op_type == "ConvTranspose"
    is_ragged = any(size % stride for size, stride in zip(window.size, window.strides, strict=True))
    if is_transposed and (window.dilations != (1, 1) or is_ragged):
        raise UnsupportedError("a transposed convolution whose stride does not divide its window")
    return Conv(
        layout=Layout(weights),
        spatial_axes=len(weights) - 2,
        in_channels=in_channels,
        out_channels=out_channels,
        groups=groups,
        is_transposed=is_transposed,
        window=window,
    )


def _with_packed_weights(conv: Conv, product: ProductFormat | None) -> Conv:
    """Pack [group, filter, depth] as [group, panel, depth, filter in the panel]."""
    layout, groups, filters = conv.layout, conv.groups, conv.out_channels // conv.groups
    if conv.is_transposed:
        # It is a plain convolution with a filter for each channel and phase of its stride.
        (ky, kx), (sy, sx) = conv.window.size, conv.window.strides
        by_phase = (groups, conv.in_channels // groups, filters, ky // sy, sy, kx // sx, sx)
        layout = layout.permuted(by_phase, (0, 2, 4, 6, 1, 3, 5))
        filters *= sy * sx
    depth = math.prod(layout.shape) // groups // filters
    if product:
        channels, taps = conv.in_channels, depth // conv.in_channels
        layout = layout.permuted((filters, channels, taps), (2, 1, 0))
        return replace(conv, layout=layout.rounded((taps, channels, filters), product, width=1))
    if filters < _MIN_PANEL_FILTERS:
        return replace(conv, layout=layout)
    layout = layout.in_panels((groups, filters, depth), axis=1, order=(0, 1, 3, 2))
    return replace(conv, layout=layout, in_panels=True)


def _gains_by_winograd(conv: Conv, min_saved: float) -> bool:
    size = conv.window.size
    taps = size[0] if size[0] > 1 else size[1]
    is_plain = not conv.is_transposed and conv.groups == 1 and conv.window.strides == (1, 1)
    channels = conv.in_channels, conv.out_channels
    saved = (taps // 2 + 1) * math.prod(size) // taps * math.prod(channels)
    is_deep = min(channels) >= _MIN_WINOGRAD_CHANNELS and saved >= min_saved * sum(channels)
    return is_plain and is_deep and taps > 1 and taps % 2 == 1
