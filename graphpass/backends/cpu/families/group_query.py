"""The group-query family is onnxruntime's GroupQueryAttention, which its decoders are built on.

The op turns queries and keys by their positions, appends the keys and values to a cache, and
attends causally. Where the caller binds one buffer as past and present, only new rows are written.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.backends.cpu.family import OpPass, require, require_floats, require_handled
from graphpass.backends.cpu.slots import SlottedAnchor, inputs_by_slot, outline_anchor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_used
from graphpass.ops.contrib import CONTRIB_DOMAIN
from graphpass.ops.standard import attribute
from graphpass.passes.base import Context

_SLOTS = 9
_ATTRIBUTES = ("do_rotary", "kv_num_heads", "num_heads", "scale")
_DEFAULTS = {
    **dict.fromkeys(["qk_output", "rotary_interleaved", "smooth_softmax", "softcap"], 0),
    "causal": 1,
    "local_window_size": -1,
}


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
        require_handled(node, _SLOTS, _ATTRIBUTES, _DEFAULTS)
        require(not any(value.name for value in node.outputs[3:]), "an attention's scores")
        is_cached = [is_used(value) for value in node.outputs[:3]] == [True] * 3
        by_slot, facts = inputs_by_slot(node, _SLOTS), context.facts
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
