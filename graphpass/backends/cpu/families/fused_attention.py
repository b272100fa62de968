"""These three families are onnxruntime's own attention ops, which share the C of `attention`.

Attention projects its input to queries, keys and values, and attends with a mask over the keys:

    y = Attention (x, w, bias, mask)    ->    y = graphpass.selfattention_0 (x, packed, bias, mask)

MultiHeadAttention takes the projections, in an encoder or as cross-attention.

Decoders are built on GroupQueryAttention. It turns queries and keys by their positions, appends
the keys and values to a cache, and attends causally. Where the caller binds one buffer as past and
present, only new rows are written.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.backends.cpu.families.matmul import matmul_layout
from graphpass.backends.cpu.family import OpPass, require, require_floats, require_handled
from graphpass.backends.cpu.formats import ProductFormat, take_format
from graphpass.backends.cpu.layouts import PANEL
from graphpass.backends.cpu.slots import ABSENT, SlottedAnchor, inputs_by_slot, outline_anchor
from graphpass.graph.constants import constant_tensor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_used
from graphpass.ops.contrib import CONTRIB_DOMAIN
from graphpass.ops.standard import attribute
from graphpass.passes.base import Context

_ATTRIBUTES = ("mask_filter_value", "num_heads", "scale")
_DEFAULTS = dict.fromkeys(["do_rotary", "past_present_share_buffer", "unidirectional"], 0)
_GROUP_ATTRIBUTES = ("do_rotary", "kv_num_heads", "num_heads", "scale")
_GROUP_DEFAULTS = {
    **dict.fromkeys(["qk_output", "rotary_interleaved", "smooth_softmax", "softcap"], 0),
    "causal": 1,
    "local_window_size": -1,
}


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
        require_handled(node, 4, (*_ATTRIBUTES, "qkv_hidden_sizes"), _DEFAULTS)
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
        layout = matmul_layout(depth, columns, anchor.format)
        outline_anchor(context.model, scope, [node], anchor, by_slot, layout)


@dataclass(frozen=True, kw_only=True)
class MultiHead(SlottedAnchor):
    """The slots are the query, the key, the value, and perhaps a bias and a mask."""

    family = "multihead"
    takes_epilogue = False

    heads: int
    scale: float
    """0 stands for one over the root of a head's depth."""
    masked_score: float
    format: ProductFormat | None

    @property
    def variant(self) -> str:
        *_, bias, _ = self.slots
        return "plain" if bias == ABSENT else "biased"


@dataclass(frozen=True)
class FuseMultiHead(OpPass):
    """Give a kernel to onnxruntime's MultiHeadAttention, where it has no past and is not causal."""

    op_types = frozenset({(CONTRIB_DOMAIN, "MultiHeadAttention")})

    def take(self, context: Context, scope: Scope, node: ir.Node) -> None:
        require_handled(node, 5, _ATTRIBUTES, {"unidirectional": 0})
        require(not any(map(is_used, node.outputs[1:])), "an attention that returns its keys")
        by_slot, facts = inputs_by_slot(node, 5), context.facts
        *tokens, bias, mask = by_slot
        require_floats(facts, *tokens, bias)
        require(all(v and facts[v].rank == 3 for v in tokens), "heads on an axis of their own")
        require(
            mask is None or (facts[mask].dtype == ir.DataType.INT32 and facts[mask].rank == 2),
            "a mask that is not known to have a flag for each key",
        )
        require((heads := attribute(node, "num_heads", 0)) > 0, "an attention without heads")
        anchor = MultiHead(
            heads=heads,
            scale=attribute(node, "scale", 0.0),
            masked_score=attribute(node, "mask_filter_value", -10000.0),
            format=take_format(node, weights_right=False),
        )
        outline_anchor(context.model, scope, [node], anchor, by_slot)


@dataclass(frozen=True, kw_only=True)
class GroupQuery(SlottedAnchor):
    """The slots are the op's inputs, up to the sines."""

    family = "groupquery"
    takes_epilogue = False

    heads: int
    shared_heads: int
    scale: float
    """0 stands for one over the root of a head's width."""
    rotates: bool

    @property
    def variant(self) -> str:
        return "rotary" if self.rotates else "plain"


@dataclass(frozen=True)
class FuseGroupQuery(OpPass):
    """Give a kernel to onnxruntime's GroupQueryAttention, where it has a cache and no window."""

    op_types = frozenset({(CONTRIB_DOMAIN, "GroupQueryAttention")})

    def take(self, context: Context, scope: Scope, node: ir.Node) -> None:
        require_handled(node, 9, _GROUP_ATTRIBUTES, _GROUP_DEFAULTS)
        require(not any(value.name for value in node.outputs[3:]), "an attention's scores")
        is_cached = [is_used(value) for value in node.outputs[:3]] == [True] * 3
        by_slot, facts = inputs_by_slot(node, 9), context.facts
        query, key, value, past_key, past_value, ends, total, cos, sin = by_slot
        require(is_cached and past_key and past_value, "an attention without a cache")
        require_floats(facts, query, key, value, past_key, past_value, cos, sin)
        are_lengths = all(v and facts[v].dtype == ir.DataType.INT32 for v in (ends, total))
        rotates = attribute(node, "do_rotary", 0)
        has_tables = all(table and facts[table].rank == 2 for table in (cos, sin))
        is_whole = (key is None) == (value is None) and (
            rotates == 0 or (rotates == 1 and has_tables)
        )
        heads, shared = attribute(node, "num_heads", 0), attribute(node, "kv_num_heads", 0)
        is_even = heads >= shared > 0 and heads % shared == 0
        require(are_lengths and is_whole and is_even, "an attention whose operands do not fit")
        scale = attribute(node, "scale", 0.0)
        anchor = GroupQuery(heads=heads, shared_heads=shared, scale=scale, rotates=bool(rotates))
        outline_anchor(context.model, scope, [node], anchor, by_slot)
