"""The integer families multiply bytes exactly, and give the sums as floats to their epilogue.

Dynamic quantization leaves this pattern, for a matmul or a convolution:

    sums = MatMulInteger (x, w, x_zero, w_zero)
    y = Cast <to = FLOAT> (sums)    ->    y = graphpass.intmatmul_0 (x, packed, x_zero, w_zero)

The weights are stored as signed bytes, with four steps of the depth in each word.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.families.windows import Padding, Window, window_of
from graphpass.backends.cpu.family import OpPass, require, require_features
from graphpass.backends.cpu.isa import BYTE_DOT, BYTE_PAIRS
from graphpass.backends.cpu.layouts import PANEL, Convert, Layout
from graphpass.backends.cpu.packing import PackedAnchor
from graphpass.backends.cpu.slots import SlottedAnchor, inputs_by_slot, outline_anchor
from graphpass.graph.constants import Array, constant_array
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, operands, sole_user
from graphpass.kernels.attributes import require_known_attributes
from graphpass.kernels.loop import MAX_RANK
from graphpass.kernels.types import element_type
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.base import Context

_WORD = 4
_BYTES = (ir.DataType.UINT8, ir.DataType.INT8)
_MAX_DEPTH = 2**16
"""Up to here, a dot product of bytes fits in 32 bits."""
_SMALL_WEIGHT = 64
"""Two products of such a weight and any byte add up within 16 bits."""
_MIN_WEIGHTS, _MIN_FILTERS = 4096, 4


@dataclass(frozen=True, kw_only=True)
class IntegerProduct(PackedAnchor, SlottedAnchor):
    """The slots are a tensor, the packed weights, and perhaps the zero point of each."""

    has_small_weights: bool

    @property
    def variant(self) -> str:
        return "small" if self.has_small_weights else "full"

    def parameters(self) -> dict[str, object]:
        was_unsigned = any(isinstance(move, Convert) for move in self.layout.moves)
        return super().parameters() | {"weights_were_unsigned": was_unsigned}


@dataclass(frozen=True, kw_only=True)
class IntegerMatMul(IntegerProduct):
    family = "intmatmul"

    depth: int
    columns: int


@dataclass(frozen=True, kw_only=True)
class IntegerConv(IntegerProduct):
    family = "intconv"

    spatial_axes: int
    in_channels: int
    out_channels: int
    window: Window

    def parameters(self) -> dict[str, object]:
        parameters = super().parameters()
        shared = ("spatial_axes", "in_channels", "out_channels", "window")
        conv = {name: parameters.pop(name) for name in shared}
        return parameters | {"conv": conv | {"groups": 1}}


@dataclass(frozen=True)
class PackInteger(OpPass):
    """Give a kernel to each MatMulInteger and ConvInteger whose sums are cast to float32."""

    op_types = frozenset({("", "MatMulInteger"), ("", "ConvInteger")})

    def take(self, context: Context, scope: Scope, node: ir.Node) -> None:
        require_known_attributes(node)
        facts, cast = context.facts, sole_user(node.outputs[0])
        is_cast = (
            standard_op(cast) == "Cast" and cast and attribute(cast, "to") == ir.DataType.FLOAT
        )
        require(is_cast and cast and cast.graph is node.graph, "sums that stay integers")
        x, weights = facts[operand(node, 0)], constant_array(node.inputs[1])
        require(
            x.dtype in _BYTES and 0 < (x.rank or 0) <= MAX_RANK,
            "a tensor that is not known to be of bytes",
        )
        require(
            weights is not None and weights.size and len(set(operands(node)[:2])) == 2,
            "weights that are not constant",
        )
        assert cast is not None and weights is not None
        by_slot = inputs_by_slot(node, 4)
        zeros = [facts[value].shape for value in by_slot[2:] if value is not None]
        require(
            all(shape is not None and len(shape) <= 1 for shape in zeros),
            "zero points with several axes",
        )
        require(
            by_slot[2] is None or facts[by_slot[2]].shape in ((), (1,)), "a zero point for each row"
        )

        is_unsigned, is_conv = weights.dtype == np.uint8, node.op_type == "ConvInteger"
        layout = Layout(weights.shape, element=element_type(facts[operand(node, 1)].dtype))
        if is_unsigned:
            layout = layout.converted(element_type(ir.DataType.INT8), offset=-128)
        offset, low, high = 128 if is_unsigned else 0, int(weights.min()), int(weights.max())
        is_small = max(high - offset, offset - low) <= _SMALL_WEIGHT
        anchor = (_conv if is_conv else _matmul)(node, weights, layout, is_small)
        # Without a dot product, onnxruntime lets the sums of unsigned and large signed bytes
        # saturate, so its results are not ours. For unsigned weights its matmul is exact, and the
        # faster one.
        wins_in_pairs = x.dtype == ir.DataType.UINT8 if is_conv and is_unsigned else is_small
        needs = BYTE_PAIRS if wins_in_pairs else BYTE_DOT
        factors = f"{str(x.dtype).lower()} times {weights.dtype} weights from {low} to {high}"
        require_features(context, needs, factors)
        anchor = replace(anchor, needs=needs)
        outline_anchor(context.model, scope, [node, cast], anchor, by_slot, anchor.layout)


def _matmul(node: ir.Node, weights: Array, layout: Layout, is_small: bool) -> IntegerProduct:
    """Pack [depth, columns] as [panel, word, column in the panel, step in the word].

    A last word holds each column's sum, which the tensor's zero point multiplies.
    """
    require(
        weights.ndim == 2 and weights.shape[0] <= _MAX_DEPTH,
        f"weights of the shape {list(weights.shape)}, but only matrices of up to {_MAX_DEPTH} rows",
    )
    (depth, columns), words = weights.shape, math.ceil(weights.shape[0] / _WORD)
    require(
        weights.size >= _MIN_WEIGHTS and columns >= PANEL,
        f"a {depth}x{columns} matrix, which has under {_MIN_WEIGHTS} weights or {PANEL} columns",
    )
    layout = layout.padded((depth, columns), axis=0, unit=_WORD).with_sums()
    layout = layout.in_panels((words + 1, _WORD, columns), axis=2, order=(2, 0, 3, 1))
    return IntegerMatMul(layout=layout, has_small_weights=is_small, depth=depth, columns=columns)


def _conv(node: ir.Node, weights: Array, layout: Layout, is_small: bool) -> IntegerProduct:
    """Pack [filter, channel, tap] as [filter, tap, channel], in whole words of channels."""
    require(weights.ndim in (3, 4), f"a ConvInteger over {weights.ndim - 2} axes")
    require((groups := attribute(node, "group", 1)) == 1, f"a ConvInteger in {groups} groups")
    window, (filters, channels) = window_of(node, weights.shape[2:]), weights.shape[:2]
    require(window.padding == Padding.EXPLICIT, "padding that depends on the size of the input")
    taps = math.prod(window.size)
    require(filters >= _MIN_FILTERS, f"{filters} filters, but only {_MIN_FILTERS} or more")
    require(channels * taps <= _MAX_DEPTH, f"filters of over {_MAX_DEPTH} weights")
    layout = layout.permuted((filters, channels, taps), (0, 2, 1))
    return IntegerConv(
        layout=layout.padded((filters, taps, channels), axis=2, unit=_WORD),
        has_small_weights=is_small,
        spatial_axes=weights.ndim - 2,
        in_channels=channels,
        out_channels=filters,
        window=window,
    )
