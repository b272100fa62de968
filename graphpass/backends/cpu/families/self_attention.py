"""The self-attention family is onnxruntime's Attention, as its optimizer leaves it in an encoder.

The op projects its input to queries, keys and values, and attends with a mask over the keys:

    y = Attention (x, w, bias, mask)    ->    y = graphpass.selfattention_0 (x, packed, bias, mask)
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.backends.cpu.families.matmul import matmul_layout
from graphpass.backends.cpu.family import OpPass, require, require_floats, require_handled
from graphpass.backends.cpu.formats import ProductFormat, take_format
from graphpass.backends.cpu.layouts import PANEL
from graphpass.backends.cpu.packing import pack_operand
from graphpass.backends.cpu.slots import SlottedAnchor, inputs_by_slot, outline_anchor
from graphpass.graph.constants import constant_tensor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_used
from graphpass.ops.contrib import CONTRIB_DOMAIN
from graphpass.ops.standard import attribute
from graphpass.passes.base import Context

_ATTRIBUTES = ("mask_filter_value", "num_heads", "qkv_hidden_sizes", "scale")
_DEFAULTS = dict.fromkeys(["do_rotary", "past_present_share_buffer", "unidirectional"], 0)


@dataclass(frozen=True, kw_only=True)
class SelfAttention(SlottedAnchor):
    """The slots are the input, the packed weights, the bias and perhaps a mask."""

    family = "selfattention"
    takes_epilogue = False

    depth: int
    heads: int
    width: int
    """The width of one head."""
    scale: float
    masked_score: float
    """This score is added to the scores of the keys that the mask hides."""
    format: ProductFormat | None

    @property
    def variant(self) -> str:
        return "plain" if self.slots[-1] < 0 else "masked"

    def constants(self) -> dict[str, int]:
        return {"GP_PANEL": PANEL}


@dataclass(frozen=True)
class FuseSelfAttention(OpPass):
    """Give a kernel to onnxruntime's Attention, where it has no past and is not causal."""

    op_types = frozenset({(CONTRIB_DOMAIN, "Attention")})

    def take(self, context: Context, scope: Scope, node: ir.Node) -> None:
        require_handled(node, 4, _ATTRIBUTES, _DEFAULTS)
        require(not any(map(is_used, node.outputs[1:])), "an Attention that returns its keys")
        x, weights, bias, mask = by_slot = inputs_by_slot(node, 4)
        facts, tensor = context.facts, constant_tensor(weights)
        require_floats(facts, x, weights, bias)
        require(bias is not None, "an Attention without a bias")
        require(
            tensor and len(tensor.shape) == 2 and tensor.size,
            "weights that are not a constant matrix",
        )
        assert tensor is not None and weights is not None
        (depth, columns), heads = tensor.shape.numpy(), attribute(node, "num_heads", 0)
        thirds = [columns // 3] * 3
        is_even = heads > 0 and columns % (3 * heads) == 0 and columns % PANEL == 0
        require(is_even, f"{heads} heads in {columns} columns, which have to be whole panels")
        sizes = list(attribute(node, "qkv_hidden_sizes", thirds))
        require(sizes == thirds, f"a query, a key and a value of the unequal sizes {sizes}")
        is_over_keys = mask is None or (
            facts[mask].dtype == ir.DataType.INT32 and facts[mask].rank in (1, 2)
        )
        require(is_over_keys, "a mask that is not known to be one over the keys")
        width = columns // 3 // heads
        anchor = SelfAttention(
            depth=depth,
            heads=heads,
            width=width,
            scale=attribute(node, "scale", 0.0) or width**-0.5,
            masked_score=attribute(node, "mask_filter_value", -10000.0),
            format=take_format(weights),
        )
        call = outline_anchor(context.model, scope, [node], anchor, by_slot)
        layout = matmul_layout(depth, columns, anchor.format)
        pack_operand(context.model, scope, call, weights, layout)
