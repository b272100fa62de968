"""The multi-head family is onnxruntime's MultiHeadAttention, in an encoder or as cross-attention.

y = MultiHeadAttention (q, k, v)    ->    y = graphpass.multihead_0 (q, k, v)
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.backends.cpu.family import OpPass, require, require_floats, require_handled
from graphpass.backends.cpu.formats import ProductFormat, take_format
from graphpass.backends.cpu.slots import ABSENT, SlottedAnchor, inputs_by_slot, outline_anchor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_used
from graphpass.ops.contrib import CONTRIB_DOMAIN
from graphpass.ops.standard import attribute
from graphpass.passes.base import Context

_SLOTS, _BIAS = 5, 3
_ATTRIBUTES = ("mask_filter_value", "num_heads", "scale")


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
        return "plain" if self.slots[_BIAS] == ABSENT else "biased"


@dataclass(frozen=True)
class FuseMultiHead(OpPass):
    """Give a kernel to onnxruntime's MultiHeadAttention, where it has no past and is not causal."""

    op_types = frozenset({(CONTRIB_DOMAIN, "MultiHeadAttention")})

    def take(self, context: Context, scope: Scope, node: ir.Node) -> None:
        require_handled(node, _SLOTS, _ATTRIBUTES, {"unidirectional": 0})
        require(not any(map(is_used, node.outputs[1:])), "an attention that returns its keys")
        by_slot, facts = inputs_by_slot(node, _SLOTS), context.facts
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
