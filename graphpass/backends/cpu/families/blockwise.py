"""The blockwise family is onnxruntime's MatMulNBits, whose weights have 4 or 8 bits.

The weights stay as the op has them. onnxruntime rounds the activations only if it finds the weights
to be constants, so ops that unpacked them would change the result wherever its optimizer is off.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.family import (
    OpPass,
    require,
    require_features,
    require_floats,
    require_handled,
)
from graphpass.backends.cpu.isa import BYTE_PAIRS, VECTORS, Feature
from graphpass.backends.cpu.slots import SlottedAnchor, inputs_by_slot, outline_anchor
from graphpass.graph.constants import constant_array, constant_tensor
from graphpass.graph.scope import Scope
from graphpass.kernels.loop import Kernel
from graphpass.kernels.types import FLOAT
from graphpass.ops.contrib import CONTRIB_DOMAIN
from graphpass.ops.standard import attribute
from graphpass.passes.base import Context

_ATTRIBUTES = ("K", "N", "accuracy_level", "bits", "block_size")
_BLOCK_SIZES = (16, 32, 64, 128, 256)
_INT8_ACCURACY = 4


@dataclass(frozen=True, kw_only=True)
class Blockwise(SlottedAnchor):
    """The slots are a tensor, the weights, their scales, and perhaps zero points and a bias."""

    family = "blockwise"

    depth: int
    columns: int
    bits: int
    block: int
    rounds_left: bool
    """Whether each block of the tensor is rounded to int8, as the accuracy level 4 allows."""
    is_plain: bool = False
    """Whether it has no epilogue, so that the microkernel can write the output."""

    @property
    def variant(self) -> str:
        return "int8" if self.rounds_left else "float"

    def with_epilogue(self, kernel: Kernel) -> Blockwise:
        registers = [store.register for _, store in kernel.stores]
        is_copy = len(registers) == 1 and registers == list(kernel.loads)
        return replace(self, is_plain=is_copy and kernel.outputs[0].storage == FLOAT)


@dataclass(frozen=True)
class FuseBlockwise(OpPass):
    """Give a kernel to onnxruntime's MatMulNBits, at the accuracy level that it asks for."""

    op_types = frozenset({(CONTRIB_DOMAIN, "MatMulNBits")})

    def take(self, context: Context, scope: Scope, node: ir.Node) -> None:
        require_handled(node, 6, _ATTRIBUTES, {"weight_prepacked": 0})
        x, weights, scales, zeros, order, bias = inputs_by_slot(node, 6)
        require_floats(context.facts, x, scales, bias)
        require(order is None, "blocks in an order of their own")
        stored = [constant_tensor(value) for value in (weights, zeros) if value is not None]
        are_bytes = all(tensor and tensor.dtype == ir.DataType.UINT8 for tensor in stored)
        require(are_bytes, "weights that are not constant bytes")
        factors = constant_array(scales)
        require(
            factors is not None and np.isfinite(factors).all(),
            "scales that are not finite constants",
        )
        anchor = Blockwise(
            depth=attribute(node, "K", 0),
            columns=attribute(node, "N", 0),
            bits=attribute(node, "bits", 4),
            block=attribute(node, "block_size", 0),
            rounds_left=attribute(node, "accuracy_level", 0) == _INT8_ACCURACY,
        )
        is_usual = anchor.bits in (4, 8) and anchor.block in _BLOCK_SIZES
        require(is_usual, f"blocks of {anchor.block} weights of {anchor.bits} bits")
        require(min(anchor.depth, anchor.columns) > 0, "an empty matrix")
        # On Arm, onnxruntime rounds as the kernel does only for 8 bits, and with a dot product.
        to_round = BYTE_PAIRS if anchor.bits == 8 else (Feature.AVX2,)
        needs = to_round if anchor.rounds_left else VECTORS
        require_features(context, needs, f"{anchor.variant} times weights of {anchor.bits} bits")
        anchor = replace(anchor, needs=needs)
        # An empty tensor of weights stands for a projection of zeros.
        blocks = math.ceil(anchor.depth / anchor.block)
        wanted = anchor.columns * blocks * anchor.block * anchor.bits // 8
        require(stored[0] and stored[0].size == wanted, "weights that are omitted, or do not fit")
        outline_anchor(context.model, scope, [node], anchor, [x, weights, scales, zeros, bias])
