"""These estimates say who runs a convolution that has no other layer to share a layout with.

A region turns the image channels-last and back, and the conv family copies it. onnxruntime does
neither for some convolutions. Costs are in multiply-adds.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from graphpass.backends.cpu.families import windows
from graphpass.backends.cpu.layouts import PANEL
from graphpass.graph.walk import operand
from graphpass.passes.precision import mark_of
from graphpass.shapes.analysis import Facts

_MIN_PRODUCTS_PER_COPY = 64
"""With fewer for each element of the image, a copy of it costs more than a kernel gains."""
_LEAST_BLOCK, _BLOCK_ALIGNMENT = 8, 4
"""onnxruntime blocks an image that fills a block, if its channels are a multiple of the second."""

_TURN_COST, _ROW_COST = 8, 128
"""A region pays the first for each element that it turns, the conv family the second for a row."""
_LEAST_REGION_FILTERS = 24
"""A tile of one panel has more loads than products, so it takes as long as this many filters."""
_STRIP, _TILE_FILTERS = 48, 8
"""The conv family computes so many positions, and so many filters, at a time."""
_UNKNOWN_SIDE, _UNKNOWN_ROW = 16, 512
"""A dynamic image is taken to be small, where the conv family loses. Networks get wider as their
images shrink, so a row of one has at most the second number of elements."""


def has_faster_products(conv: ir.Node) -> bool:
    """Whether a kernel rounds the weights, or flushes subnormal ones. No estimate covers that."""
    return mark_of(operand(conv, 1)) is not None or windows.has_subnormals(conv)


def why_runtime_wins(conv: ir.Node, facts: Facts) -> str | None:
    """Return why no kernel can repay its copy of the image, or None if one can."""
    if has_faster_products(conv):
        return None
    shape = windows.float_weights(conv).shape
    window = windows.window_of(conv, shape[2:])
    groups, channels, filters = windows.channels_of(conv, shape, facts)
    is_image = len(shape) == 4
    is_unpadded = window.pads_before == window.pads_after == (0, 0)

    is_product = window.size == window.strides == (1, 1) and is_unpadded
    alignment = _BLOCK_ALIGNMENT if groups == 1 else PANEL
    is_blocked = is_image and (channels // groups % alignment == 0 or groups == channels)
    if conv.op_type == "ConvTranspose" or (is_product and not is_blocked):
        products = filters // groups * math.prod(window.size)
        if products < _MIN_PRODUCTS_PER_COPY:
            return f"{products} products for each element do not repay a copy of the image"
    elif is_image and groups == 1 and channels < _LEAST_BLOCK:
        _, width = _image_size(conv.outputs[0], facts, _UNKNOWN_SIDE)
        spans_rows = channels == 1 and is_unpadded and width == 1
        if spans_rows or filters % PANEL == 0:
            return "onnxruntime reads so few channels where they lie, and fills its vectors too"
    return None


def is_faster_in_planes(conv: ir.Node, facts: Facts) -> bool:
    """Whether the conv family, which keeps ONNX's layout, beats a region. It is not depthwise."""
    shape = windows.float_weights(conv).shape
    window = windows.window_of(conv, shape[2:])
    groups, channels, filters = windows.channels_of(conv, shape, facts)
    taps, stride = math.prod(window.size), math.prod(window.strides)
    depth = channels // groups * taps
    guess = min(_UNKNOWN_SIDE, math.ceil(_UNKNOWN_ROW / channels))
    if conv.op_type == "Conv":
        height, width = _image_size(conv.outputs[0], facts, guess)
        turned = channels * stride + filters
        # A stride cuts the image into planes.
        rows = channels * math.prod(map(min, window.strides, window.size)) + filters
    else:
        if any(size % step for size, step in zip(window.size, window.strides, strict=True)):
            return False
        height, width = _image_size(operand(conv, 0), facts, guess)
        # A region adds each tap to the result by itself.
        turned, rows = channels + filters * (taps + stride), channels + filters * stride

    columns = max(_round_up(filters // groups, PANEL), _LEAST_REGION_FILTERS)
    in_region = height * width * (groups * columns * depth + turned * _TURN_COST)

    # The conv family's vectors run on from row to row, through the halo.
    halo = (window.size[1] - 1) * window.dilations[1] // window.strides[1]
    positions = _round_up(height * (width + halo), _STRIP)
    products = groups * _round_up(filters // groups, _TILE_FILTERS) * depth * positions
    return products + height * rows * _ROW_COST < in_region


def _image_size(image: ir.Value, facts: Facts, guess: int) -> windows.HeightWidth:
    dims = (facts[image].shape or (None,) * 4)[2:]
    height, width = (dim if isinstance(dim, int) else guess for dim in dims)
    return height, width


def _round_up(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit
