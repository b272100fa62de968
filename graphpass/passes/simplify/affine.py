"""A scale or a shift beside a linear layer is free once it is part of the weights."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphpass.graph.constants import Array, constant_array, constant_scalar, constant_tensor
from graphpass.graph.tensors import derived_tensor
from graphpass.graph.walk import operand, operands, optional_operand, sole_user
from graphpass.ops.standard import attribute, attribute_or_default, constant_ints, produced_by
from graphpass.ops.windows import auto_pad
from graphpass.passes.base import Context, Pass
from graphpass.passes.rewrite import Rewrite, Rewriter, apply_rules, single_use_producer
from graphpass.shapes.dims import padded

_LAYERS = ("Conv", "ConvTranspose", "Gemm")
# Types with fewer bits would round the new weights by more than they round a result.
_DTYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_COPYABLE_BYTES = 1024


@dataclass(frozen=True)
class Affine(Pass):
    """Fold BatchNormalization, Mul, Div, Add, Sub and Pad into a Conv, ConvTranspose or Gemm.

    Before:  c = Conv(x, w); y = Mul(c, scale)
    After:   y = Conv(x, scaled_w)
    """

    def run(self, context: Context) -> None:
        apply_rules(context, _RULES, "ops folded into layers")


@dataclass(frozen=True)
class _Layer:
    node: ir.Node
    weights: ir.TensorProtocol

    @property
    def rank(self) -> int:
        return len(self.weights.shape)

    @property
    def channels(self) -> int:
        shape = self.weights.shape.numpy()
        if self.node.op_type == "ConvTranspose":
            return shape[1] * int(attribute(self.node, "group", 1))
        if self.node.op_type == "Gemm" and not attribute(self.node, "transB"):
            return shape[1]
        return shape[0]

    def per_channel(self, value: ir.Value | None) -> Array | None:
        """Return a constant that varies along the channels at most, and adds no axis."""
        tensor = constant_tensor(value)
        if tensor is None or len(tensor.shape) > self.rank:
            return None
        batch, channels, *rest = padded(tuple(tensor.shape.numpy()), self.rank)
        fits = {batch, *rest} == {1} and channels in (1, self.channels)
        return tensor.numpy().astype(np.float64).ravel() if fits else None

    def scaled(self, scale: Array) -> Array:
        weights, scale = self.weights.numpy(), np.broadcast_to(scale, self.channels)
        if self.node.op_type == "Gemm" and not attribute(self.node, "transB"):
            product = weights * scale
        elif self.node.op_type == "ConvTranspose":
            groups = attribute(self.node, "group", 1)
            by_group = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
            product = by_group * scale.reshape(groups, 1, -1, 1)
        else:
            product = weights.reshape(self.channels, -1) * scale[:, None]
        result: Array = product.reshape(weights.shape).astype(weights.dtype)
        return result


def _layer(node: ir.Node | None) -> _Layer | None:
    weights = None if node is None else constant_tensor(node.inputs[1])
    if node is None or weights is None or weights.dtype not in _DTYPES or not weights.size:
        return None
    shape = weights.shape.numpy()
    is_valid = len(shape) == 2 if node.op_type == "Gemm" else len(shape) > 2
    groups = attribute(node, "group", 1)
    return _Layer(node, weights) if is_valid and groups > 0 and shape[0] % groups == 0 else None


def _bias(layer: _Layer) -> Array | None:
    given, beta = optional_operand(layer.node, 2), attribute(layer.node, "beta", 1.0)
    if given is None or beta == 0:
        return np.zeros(1)
    if layer.node.op_type == "Gemm":
        bias = layer.per_channel(given)
        return None if bias is None else bias * beta
    bias = constant_array(given)
    return bias.astype(np.float64) if bias is not None and bias.shape == (layer.channels,) else None


def _rebuilt(
    rewriter: Rewriter, layer: _Layer, source: ir.Value, scale: Array | None, bias: Array | None
) -> ir.Value | None:
    """Return the layer with its weights scaled and another bias. None keeps either as it is."""
    inputs, dtype = [source, *layer.node.inputs[1:]], layer.weights.dtype
    with np.errstate(all="ignore"):
        if bias is not None:
            bias = np.broadcast_to(bias, layer.channels).astype(dtype.numpy())
            if not np.isfinite(bias).all():
                return None
        if scale is not None:
            is_shared = not sole_user(operand(layer.node, 1))
            if is_shared and layer.weights.nbytes > _COPYABLE_BYTES:
                return None
            if not _survives(layer.weights.numpy(), layer.scaled(scale)):
                return None
            shape = layer.weights.shape.numpy()
            inputs[1] = rewriter.constant(derived_tensor(lambda: layer.scaled(scale), dtype, shape))
    if bias is not None:
        inputs[2:] = [rewriter.constant(bias)]
    node = rewriter.like(layer.node, inputs)
    if bias is not None:
        node.attributes.pop("beta", None)
    return node.outputs[0]


def _survives(before: Array, after: Array) -> bool:
    """Tell whether nothing has overflowed, and whatever has underflowed was negligible."""
    largest, tiny = np.abs(after).max(), np.finfo(after.dtype).tiny
    return bool(np.isfinite(largest) and (largest > tiny * 2**30 or not before.any()))


def _folded(
    rewriter: Rewriter, layer: _Layer, scale: Array | None, shift: Array | None
) -> ir.Value | None:
    """Return the layer times `scale`, plus `shift`."""
    # A scale of 0 turns an infinite result into NaN, but only if the sum comes first.
    if (bias := _bias(layer)) is None or (scale is not None and not scale.all()):
        return None
    has_bias = shift is not None or optional_operand(layer.node, 2) is not None
    with np.errstate(all="ignore"):
        bias = bias * (1 if scale is None else scale) + (0 if shift is None else shift)
    return _rebuilt(rewriter, layer, operand(layer.node, 0), scale, bias if has_bias else None)


def _arithmetic(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    positions = (0, 1) if node.op_type in ("Add", "Mul") else (0,)
    for own in positions:
        layer = _layer(single_use_producer(node.inputs[own], *_LAYERS))
        if layer is None or (constant := layer.per_channel(node.inputs[1 - own])) is None:
            continue
        if node.op_type in ("Add", "Sub"):
            return _folded(rewriter, layer, None, constant if node.op_type == "Add" else -constant)
        if constant.all():
            scale = constant if node.op_type == "Mul" else 1 / constant
            return _folded(rewriter, layer, scale, None)
    return None


def _batch_norm(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    layer = _layer(single_use_producer(node.inputs[0], *_LAYERS))
    is_training = attribute(node, "training_mode", 0) or len(node.outputs) > 1
    if layer is None or is_training or not attribute(node, "spatial", 1):
        return None
    arrays = (constant_array(value) for value in operands(node)[1:])
    vectors = [
        a.astype(np.float64) for a in arrays if a is not None and a.shape == (layer.channels,)
    ]
    if len(vectors) < 4:
        return None
    gain, shift, mean, variance = vectors
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attribute_or_default(node, "epsilon"))
        return _folded(rewriter, layer, scale, shift - mean * scale)


def _scaled_input(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    layer, mul = _layer(node), single_use_producer(node.inputs[0], "Mul")
    if layer is None or mul is None:
        return None
    for source, other in itertools.permutations(operands(mul)):
        factor = constant_scalar(other)
        # A product of three may be the end of a Gelu, which runtimes look for.
        if factor is None or not factor.all() or produced_by(source, "Mul"):
            continue
        if factor.ndim <= (rewriter.facts[source].rank or 0):
            return _rebuilt(rewriter, layer, source, factor.astype(np.float64).ravel(), None)
    return None


def _fills_with_zeros(pad: ir.Node) -> bool:
    fill = optional_operand(pad, 2)
    value = attribute(pad, "value", 0) if fill is None else constant_scalar(fill)
    return attribute(pad, "mode", "constant") == "constant" and value is not None and not value


def _padded_input(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    pad, rank = produced_by(node.inputs[0], "Pad"), rewriter.facts[operand(node, 1)].rank
    if pad is None or rank is None or optional_operand(pad, 3) or not _fills_with_zeros(pad):
        return None
    pads, own = constant_ints(pad, "pads", 1), attribute(node, "pads") or [0] * 2 * (rank - 2)
    if pads is None or len(pads) != 2 * rank or len(own) != 2 * rank - 4:
        return None
    if auto_pad(node) not in ("NOTSET", "VALID") or min(pads) < 0:
        return None
    if any(pads[:2] + pads[rank : rank + 2]):
        return None
    merged = rewriter.like(node, [pad.inputs[0], *node.inputs[1:]])
    merged.attributes.pop("auto_pad", None)
    spatial = pads[2:rank] + pads[rank + 2 :]
    merged.attributes["pads"] = ir.AttrInt64s(
        "pads", [a + b for a, b in zip(own, spatial, strict=True)]
    )
    return merged.outputs[0]


_RULES: dict[str, list[Rewrite]] = {
    **{name: [_arithmetic] for name in ("Add", "Sub", "Mul", "Div")},
    "BatchNormalization": [_batch_norm],
    "Conv": [_padded_input, _scaled_input],
    "ConvTranspose": [_scaled_input],
    "Gemm": [_scaled_input],
}
