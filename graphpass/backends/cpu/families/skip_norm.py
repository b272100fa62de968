"""onnxruntime's norms of a sum get a kernel of the rows family, and stay whole in its body.

y = SkipLayerNormalization (x, skip, gain)    ->    y = graphpass.rows_0 (x, skip, gain)
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.backends.cpu.family import OpPass, require, require_floats, require_handled
from graphpass.backends.cpu.slots import SlottedAnchor, inputs_by_slot, outline_anchor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_used, operand, operands
from graphpass.kernels.expressions import Recorder
from graphpass.kernels.loop import Kernel, Load, Output, Store
from graphpass.kernels.rows import ROW_FORMULAS
from graphpass.kernels.types import FLOAT
from graphpass.ops.contrib import CONTRIB_DOMAIN
from graphpass.passes.base import Context
from graphpass.shapes.fact import Fact

_NORMS = {
    "SkipLayerNormalization": "LayerNormalization",
    "SkipSimplifiedLayerNormalization": "RMSNormalization",
}
_DEFAULT_EPSILON = 1e-12


@dataclass(frozen=True, kw_only=True)
class SkipNorm(SlottedAnchor):
    """The norm has no C of its own, and lowers to a kernel without an anchor."""

    family = "rows"
    variant = "skip-norm"
    takes_epilogue = False

    def lower(self, body: ir.Graph, facts: Mapping[ir.Value, Fact]) -> Kernel:
        (node,), recorder = body, Recorder()
        loads = [recorder.record(Load(FLOAT, index)) for index in range(len(body.inputs))]
        x, skip, *affine, bias = (None if slot < 0 else loads[slot] for slot in self.slots)
        assert x is not None and skip is not None
        total = x + skip if bias is None else x + skip + bias
        results = {0: ROW_FORMULAS[_NORMS[node.op_type]](node, total, *affine), 3: total}
        extent = tuple(load.register for load in loads)
        stores = (Store(results[value.index() or 0].register, extent) for value in body.outputs)
        outputs = tuple(Output(FLOAT, (store,)) for store in stores)
        return Kernel((FLOAT,) * len(loads), recorder.instructions, outputs, row_axes=1)


@dataclass(frozen=True)
class FuseSkipNorm(OpPass):
    """Give a kernel to onnxruntime's SkipLayerNormalization, and to its simplified form."""

    op_types = frozenset((CONTRIB_DOMAIN, name) for name in _NORMS)

    def take(self, context: Context, scope: Scope, node: ir.Node) -> None:
        facts, count = context.facts, 5 if node.op_type == "SkipLayerNormalization" else 4
        require_handled(node, count, ["epsilon"], {})
        require(not any(map(is_used, node.outputs[1:3])), "a norm that returns its statistics")
        require_floats(facts, *node.inputs)
        x, skip = (facts[operand(node, index)].shape or () for index in (0, 1))
        vectors = [facts[value].shape or () for value in operands(node)[2:]]
        is_plain = len(skip) <= len(x) and all(len(shape) == 1 for shape in vectors)
        require(is_plain, "a norm whose operands add axes")
        # onnxruntime cycles through the items of a skip, however many it has.
        is_broadcast = len(skip) < 3 or skip[0] in (1, x[0])
        require(is_broadcast, "a skip that is not known to have one item, or as many as the input")
        node.attributes.setdefault("epsilon", ir.AttrFloat32("epsilon", _DEFAULT_EPSILON))
        outline_anchor(context.model, scope, [node], SkipNorm(), inputs_by_slot(node, count))
