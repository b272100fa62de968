"""The ONNX attention family is the Attention op that ONNX has had since opset 23.

y = Attention (q, k, v, mask)    ->    y = graphpass.onnxattention_0 (q, k, v, mask)
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.family import OpPass, require, require_floats, require_handled
from graphpass.backends.cpu.formats import ProductFormat, take_format
from graphpass.backends.cpu.slots import ABSENT, SlottedAnchor, inputs_by_slot, outline_anchor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_used
from graphpass.kernels.anchor import NO_PARAMETER
from graphpass.kernels.expressions import Recorder, select
from graphpass.kernels.loop import Kernel, Load, Store
from graphpass.kernels.types import FLOAT, Scalar, element_type
from graphpass.ops.standard import attribute
from graphpass.passes.base import Context
from graphpass.shapes.fact import Fact

_SLOTS, _MASK = 6, 3
_ATTRIBUTES = "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap".split()
_HIDDEN = float(np.finfo(np.float32).min)
"""onnxruntime adds this to the score of a hidden key."""


@dataclass(frozen=True, kw_only=True)
class OnnxAttention(SlottedAnchor):
    """The slots are the query, the key, the value, and perhaps a mask and a past key and value."""

    family = "onnxattention"
    takes_epilogue = False

    heads: int
    shared_heads: int
    """Both are 0 where the operands have an axis for their heads."""
    scale: float
    """0 stands for one over the root of a head's depth."""
    is_causal: bool
    only_adds_mask: bool
    """Whether a score is just its product plus a mask of floats."""
    softcap: float = field(metadata=NO_PARAMETER)
    has_cache: bool = field(metadata=NO_PARAMETER)
    format: ProductFormat | None

    @property
    def variant(self) -> str:
        return "cached" if self.has_cache else "plain"

    def parameters(self) -> dict[str, object]:
        has_score_ops = self.is_causal or self.softcap > 0 or self.slots[_MASK] != ABSENT
        return super().parameters() | {"has_score_ops": has_score_ops}

    def lower(self, body: ir.Graph, facts: Mapping[ir.Value, Fact]) -> Kernel:
        """The generated half turns products into scores."""
        kernel, recorder = super().lower(body, facts), Recorder()
        scores = recorder.record(Load(FLOAT, len(kernel.inputs)))
        if self.softcap > 0:
            scores = (scores / self.softcap).apply("tanh") * self.softcap
        bias = zero = scores.like(0)
        if (slot := self.slots[_MASK]) != ABSENT:
            mask = recorder.record(Load(kernel.inputs[slot], slot))
            bias = select(mask, zero, _HIDDEN) if mask.dtype == Scalar.BOOL else mask
        if self.is_causal:  # The hand-written half points this load to a triangle of flags.
            is_seen = recorder.record(Load(element_type(ir.DataType.BOOL), len(kernel.inputs)))
            bias = select(is_seen, bias, _HIDDEN)
        if bias is not zero:
            scores += bias
        kernel = replace(kernel, instructions=recorder.instructions)
        result, *cache = kernel.outputs
        store = Store(scores.register, tuple(kernel.loads))
        return replace(kernel, outputs=(replace(result, stores=(store,)), *cache))


@dataclass(frozen=True)
class FuseOnnxAttention(OpPass):
    """Give a kernel to ONNX's own Attention op."""

    op_types = frozenset({("", "Attention")})

    def take(self, context: Context, scope: Scope, node: ir.Node) -> None:
        require_handled(node, _SLOTS, _ATTRIBUTES, {"softmax_precision": ir.DataType.FLOAT})
        by_slot, facts = inputs_by_slot(node, _SLOTS), context.facts
        *tokens, mask, past_key, past_value = by_slot
        require_floats(facts, *tokens, past_key, past_value)
        ranks = {facts[value].rank if value else None for value in tokens}
        require(ranks in ({3}, {4}), "operands that do not all have 3 axes, or all 4")
        require(
            mask is None or facts[mask].dtype in (ir.DataType.BOOL, ir.DataType.FLOAT),
            "a mask that is neither bool nor float32",
        )
        require((past_key is None) == (past_value is None), "half of a past")
        require(not any(map(is_used, node.outputs[3:])), "an attention that returns its scores")
        presents = sum(map(is_used, node.outputs[1:]))
        require(presents == 2 or not (presents or past_key), "a cache that is not read whole")
        heads = [attribute(node, name, 0) for name in ("q_num_heads", "kv_num_heads")]
        if ranks == {3}:
            require(min(heads) > 0, "an attention without heads")
        else:
            for count, value in zip(heads, tokens, strict=False):
                shape = facts[value].shape if value else None
                require(not count or (shape and shape[1] == count), "heads that may not match")
            heads = [0, 0]
        scale, softcap = attribute(node, "scale"), attribute(node, "softcap", 0.0)
        # The kernel scales the query, where a huge or a tiny factor could overflow or vanish.
        require(scale is None or 1e-4 < scale < 1e4, "such a scale")
        require(0 <= softcap < math.inf, "such a soft cap")
        is_causal = attribute(node, "is_causal", 0) == 1
        is_bias = mask is not None and facts[mask].dtype == ir.DataType.FLOAT
        anchor = OnnxAttention(
            heads=heads[0],
            shared_heads=heads[1],
            scale=scale or 0.0,
            is_causal=is_causal,
            only_adds_mask=is_bias and not is_causal and not softcap,
            softcap=softcap,
            has_cache=presents > 0,
            format=take_format(node, weights_right=False),
        )
        outline_anchor(context.model, scope, [node], anchor, by_slot)
