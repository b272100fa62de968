"""The fuse pass."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.constants import Array, constant_array
from graphpass.graph.order import sort_nodes
from graphpass.graph.outline import escaping_values, outline
from graphpass.kernels.support import immediate
from graphpass.passes.base import Context, Pass
from graphpass.passes.grouping import plan_groups


@dataclass(frozen=True)
class Fuse(Pass):
    """Put connected pointwise ops into groups, each a call to a local function."""

    def run(self, context: Context) -> None:
        def embed(node: ir.Node, index: int) -> Array | None:
            if node.op_type == "Split" and index == 1:
                return constant_array(node.inputs[index])
            return immediate(node, index, context.facts)

        for scope in context.scopes():
            regions = plan_groups(scope, context.facts, context.remark)
            regions = [region for region in regions if escaping_values(region)]
            # Asking for facts between two outlinings would derive them again through the calls.
            embedded = {
                (node, index): embed(node, index)
                for region in regions
                for node in region
                for index in range(len(node.inputs))
            }
            for region in regions:
                outline(context.model, scope, region, embedded)
                context.count("groups")
                context.count("ops fused", len(region))
            if regions:
                sort_nodes(scope.graph)
        if context.counts:
            context.drop_unread_constants()
