"""The fuse pass moves connected ops into a function, which becomes one kernel.

    sum = Add (x, b)
    y = Tanh (sum)        ->    y = graphpass.group_0 (x, b)

A packed matmul or convolution gets a group too, with the pointwise ops after it as its epilogue.
"""

from __future__ import annotations

from dataclasses import dataclass

from graphpass.graph.order import sort_nodes
from graphpass.graph.outline import outline
from graphpass.graph.walk import escaping_values
from graphpass.kernels.support import embedded_constant
from graphpass.passes.base import Context, Pass, option
from graphpass.passes.fusion.grouping import plan_groups


@dataclass(frozen=True)
class Fuse(Pass):
    """Put connected pointwise ops and row reductions into groups, each a local function."""

    single_ops: bool = option(False, "give an op that stays alone a kernel too, which seldom pays")

    def alternatives(self) -> list[None]:
        return [None]

    def run(self, context: Context) -> None:
        for scope in context.scopes():
            regions = plan_groups(context, scope, context.remark, self.single_ops)
            regions = [region for region in regions if escaping_values(region)]
            # Asking for facts between two outlinings would derive them again through the calls.
            embedded = {
                (node, index): embedded_constant(node, index, context.facts)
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
