"""The layers of a region are its ops with weights. Each has a stage, and a layout for them."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.families import windows
from graphpass.backends.cpu.families.matmul import matmul_layout
from graphpass.backends.cpu.families.region.stages import Kind, Stage
from graphpass.backends.cpu.formats import take_format
from graphpass.backends.cpu.layouts import Layout
from graphpass.graph.constants import Array
from graphpass.graph.walk import operand, users
from graphpass.kernels.types import UnsupportedError
from graphpass.ops.standard import attribute
from graphpass.shapes.analysis import Facts

UNBOUNDED = (-math.inf, math.inf)

MIN_FILTERS = 8
"""Fewer in a group leave most of a vector empty, unless the image has no pixels to fill it with."""
_MIN_WINOGRAD_CHANNELS = 8


def convolution(node: ir.Node, facts: Facts, winograd: bool) -> tuple[Stage, Layout, int]:
    """Return the stage, the layout and the channels of the input, or raise `UnsupportedError`."""
    weights = _weights(node, rank=4)
    window = windows.window_of(node, weights.shape[2:])
    groups, channels, filters = windows.channels_of(node, weights.shape, facts)
    layout, taps = Layout(weights.shape), math.prod(window.size)
    if node.op_type == "ConvTranspose":
        if groups > 1:
            raise UnsupportedError("a transposed convolution in groups")
        kind = Kind.TRANSPOSED
        layout = layout.in_panels((channels, filters, taps), axis=1, order=(3, 1, 0, 2))
    elif weights.shape[:2] == (groups, 1) and groups > 1:
        kind = Kind.DEPTHWISE
        layout = layout.in_panels((filters, taps), axis=0, order=(0, 2, 1))
    else:
        kind, by_group = Kind.DENSE, (groups, filters // groups, channels // groups, taps)
        if groups == 1 and (rounded := take_format(operand(node, 1))):
            layout = layout.permuted(by_group[1:], (2, 1, 0))
            layout = layout.rounded((taps, channels, filters), rounded)
        else:
            layout = layout.in_panels(by_group, axis=1, order=(0, 1, 4, 3, 2))

    in_vector = filters if kind == Kind.DEPTHWISE else filters // groups
    if in_vector < MIN_FILTERS and (facts[node.outputs[0]].shape or ())[2:] != (1, 1):
        raise UnsupportedError(f"{in_vector} filters in a group, but only {MIN_FILTERS} or more")
    stage = Stage(kind=kind, channels=filters, window=window, groups=groups, bounds=UNBOUNDED)
    if layout.format is None and windows.has_subnormals(node):
        stage = replace(stage, largest_weight=max(float(np.abs(weights).max()), 1.0))
    elif winograd and kind == Kind.DENSE and groups == 1 and channels >= _MIN_WINOGRAD_CHANNELS:
        fits = (window.size, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
        stage = replace(stage, use_winograd=fits)
    return stage, layout, channels


def product(node: ir.Node) -> tuple[Stage, Layout, int]:
    """Do the same for a MatMul of a channels-last image, which is a 1x1 convolution."""
    depth, columns = _weights(node, rank=2).shape
    window = windows.Window(size=(1, 1))
    stage = Stage(kind=Kind.DENSE, channels=columns, window=window, groups=1, bounds=UNBOUNDED)
    return stage, matmul_layout(depth, columns, take_format(operand(node, 1))), depth


def _weights(node: ir.Node, rank: int) -> Array:
    value, weights = operand(node, 1), windows.float_weights(node)
    if weights.ndim != rank:
        raise UnsupportedError(f"weights with {weights.ndim} axes in a region, but only {rank}")
    # A region takes each value once, so all of its readers there need one layout.
    for user in users(value):
        is_alike = user.op_type == node.op_type and user.inputs[0] is not value
        if not is_alike or attribute(user, "group", 1) != attribute(node, "group", 1):
            raise UnsupportedError("weights that another kind of op reads too")
    return weights
