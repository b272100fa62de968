"""The pack-conv pass."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.ort.fusions import layout_changes
from graphpass.backends.cpu.packing import OPSET_SINCE, Plan, Step, into_panels, pack
from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_tensor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, operands
from graphpass.kernels.products import PANEL, Conv, Pair
from graphpass.kernels.terms import UnsupportedError
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.base import Context, Pass, option
from graphpass.shapes.analysis import Facts

_CONVS_PER_LAYOUT_CHANGE = {16: 8, 8: 1}
"""By vector width: onnxruntime's 2-D kernels win where it keeps its layout for this long."""
_MIN_PAIRED_CHANNELS = 24
_MIN_SAVED_PRODUCTS = {16: 144, 8: 24}
"""By vector width: what a pair has to save, for each channel that it transforms."""
_MIN_SUBNORMAL_SHARE = 0.01
_MAX_WINDOW = 2**16


@dataclass(frozen=True)
class PackConv(Pass):
    """Give convolutions with constant weights a kernel, and store the weights as it reads them."""

    images: bool | None = option(None, "take 2-D ones, or not, whether or not it seems to pay")
    winograd: bool | None = option(None, "pair outputs, or not, whether or not it seems to pay")

    def alternatives(self) -> list[Self | None]:
        images = [replace(self, images=flag) for flag in (True, False)]
        winograd = [replace(self, winograd=flag) for flag in (False, True)]
        return [*images, *winograd, None]

    def run(self, context: Context) -> None:
        for scope in context.scopes():
            if scope.opset >= OPSET_SINCE and context.target.has_kernels:
                plans = list(self._plans(context, scope))
                context.count("convolutions packed", pack(context.model, scope, plans, _fallback))

    def _plans(self, context: Context, scope: Scope) -> Iterator[tuple[ir.Node, Plan]]:
        facts, lanes = context.facts, max(context.target.backend.lanes, 8)
        min_saved = {None: _MIN_SAVED_PRODUCTS[lanes], True: 0, False: math.inf}[self.winograd]
        nodes = [node for node in scope.graph if standard_op(node) in ("Conv", "ConvTranspose")]
        images = {node for node in nodes if facts[operand(node, 1)].rank == 4}
        takes_images = self.images
        if takes_images is None and images:
            changes = layout_changes(scope.graph, facts, block=lanes)
            takes_images = changes * _CONVS_PER_LAYOUT_CHANGE[lanes] >= len(images)
        for node in nodes:
            is_left = node in images and not takes_images and node.op_type == "Conv"
            if is_left and (self.images is False or not _has_subnormals(node)):
                context.remark(node, "onnxruntime keeps it in a blocked layout with its neighbours")
                continue
            try:
                yield node, _plan(node, facts, min_saved)
            except UnsupportedError as error:
                context.remark(node, f"kernels do not support {error}")


def _plan(node: ir.Node, facts: Facts, min_saved: float) -> Plan:
    weights = constant_tensor(node.inputs[1])
    if weights is None or weights.dtype != ir.DataType.FLOAT or not weights.size:
        raise UnsupportedError("weights that are not float32 constants")
    shape = tuple(weights.shape.numpy())
    conv = _describe(node, shape)
    if _has_subnormals(node):
        conv = replace(conv, has_subnormals=True)
    elif _gains_by_pairs(conv, min_saved):
        conv = replace(conv, may_pair=True)
    if any(facts[bias].shape != (conv.out_channels,) for bias in operands(node)[2:]):
        raise UnsupportedError("a bias that is not known to fit")
    steps: list[Step] = []
    rows = conv.out_channels // conv.groups
    if conv.is_transposed:
        (ky, kx), (sy, sx) = conv.kernel, conv.strides
        by_phase = (conv.groups, shape[0] // conv.groups, rows, ky // sy, sy, kx // sx, sx)
        steps.append(Step(by_phase, (0, 2, 4, 6, 1, 3, 5)))
        rows *= sy * sx
    if conv.is_packed:
        steps += into_panels((conv.groups,), rows, (weights.size // conv.groups // rows,))
    return Plan(conv, shape, tuple(steps))


def _describe(node: ir.Node, weights: Sequence[int]) -> Conv:
    axes, groups = len(weights) - 2, attribute(node, "group", 1)
    if axes not in (1, 2) or groups < 1 or weights[0] % groups:
        raise UnsupportedError("convolutions that are not 1-D or 2-D")

    def pair(values: Sequence[int] | None, default: int) -> Pair:
        given = [default] * axes if not values else list(values)
        if len(given) != axes or not all(default <= value <= _MAX_WINDOW for value in given):
            raise UnsupportedError("such sizes, strides or pads")
        return (default, given[0]) if axes == 1 else (given[0], given[1])

    kernel = pair(weights[2:], 1)
    strides, dilations = (pair(attribute(node, name), 1) for name in ("strides", "dilations"))
    is_transposed = node.op_type == "ConvTranspose"
    padding = attribute(node, "auto_pad") or "NOTSET"  # onnxruntime reads an empty one so
    if padding not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise UnsupportedError("such an auto_pad")
    pads = attribute(node, "pads") if padding == "NOTSET" else None
    before, after = pair(pads and pads[:axes], 0), pair(pads and pads[axes:], 0)
    if padding.startswith("SAME"):
        if is_transposed or strides != (1, 1) or dilations != (1, 1):
            raise UnsupportedError("padding that depends on the size of the input")
        less, more = ((kernel[0] - 1) // 2, (kernel[1] - 1) // 2), (kernel[0] // 2, kernel[1] // 2)
        before, after = (less, more) if padding == "SAME_UPPER" else (more, less)
    if kernel != pair(attribute(node, "kernel_shape") or weights[2:], 1):
        raise UnsupportedError("a kernel_shape that contradicts the weights")
    extra = pair(attribute(node, "output_padding"), 0)
    if is_transposed and (
        attribute(node, "output_shape")
        or dilations != (1, 1)
        or any(k % s or e >= s for k, s, e in zip(kernel, strides, extra, strict=True))
    ):
        raise UnsupportedError("a transposed convolution whose stride does not divide its window")
    channels = (weights[0], weights[1] * groups)
    inputs, outputs = channels if is_transposed else channels[::-1]
    rows = outputs // groups * (math.prod(strides) if is_transposed else 1)
    is_packed = rows >= PANEL // 2
    return Conv(
        axes, inputs, outputs, groups, is_transposed, is_packed, False, False,
        kernel, strides, dilations, before, after, extra,
    )  # fmt: skip


def _has_subnormals(node: ir.Node) -> bool:
    """Whether enough of the weights are subnormal to slow the convolution down."""
    weights = constant_tensor(node.inputs[1])
    if weights is None or weights.dtype != ir.DataType.FLOAT:
        return False
    sizes = np.abs(weights.numpy())
    count = np.count_nonzero((sizes > 0) & (sizes < np.finfo(np.float32).smallest_normal))
    return bool(count > _MIN_SUBNORMAL_SHARE * weights.size)


def _gains_by_pairs(conv: Conv, min_saved: float) -> bool:
    taps = conv.kernel[0] if conv.kernel[0] > 1 else conv.kernel[1]
    is_plain = not conv.is_transposed and conv.groups == 1 and conv.strides == (1, 1)
    channels = conv.in_channels, conv.out_channels
    saved = (taps // 2 + 1) * math.prod(conv.kernel) // taps * math.prod(channels)
    is_deep = min(channels) >= _MIN_PAIRED_CHANNELS and saved >= min_saved * sum(channels)
    return is_plain and is_deep and taps > 1 and taps % 2 == 1


def _fallback(builder: Builder, node: ir.Node, inputs: list[ir.Value]) -> ir.Value:
    """A 1-D Conv as a 2-D one of height 1, for which onnxruntime has faster kernels."""
    tensor = constant_tensor(node.inputs[1])
    assert tensor is not None
    conv = _describe(node, tensor.shape.numpy())
    if not _is_faster_as_image(conv):
        return builder.like(node, inputs).outputs[0]
    image, weights = (builder.unsqueeze(value, [2]) for value in inputs[:2])
    pads = (*conv.pads_before, *conv.pads_after)
    settings = {"strides": conv.strides, "dilations": conv.dilations, "pads": pads}
    return builder.squeeze(builder.op("Conv", image, weights, *inputs[2:], **settings), [2])


def _is_faster_as_image(conv: Conv) -> bool:
    is_plain = conv.spatial_axes == 1 and not conv.is_transposed and conv.groups == 1
    fills_blocks = conv.in_channels % PANEL == 0 and conv.out_channels % PANEL == 0
    return is_plain and fills_blocks and conv.kernel[1] > 1
