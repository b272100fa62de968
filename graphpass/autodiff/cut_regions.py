"""A region is a differentiable subgraph. It is held in a function, so that it fuses on its own."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.autodiff.sweep import RULES, needing_gradients
from graphpass.frontends.edits import wrt_inputs
from graphpass.graph.constants import constant_tensor
from graphpass.graph.order import producers, sort_nodes
from graphpass.graph.outline import outline
from graphpass.graph.partition import Partition
from graphpass.graph.scope import REGION_DOMAIN
from graphpass.graph.state import Key
from graphpass.graph.walk import escaping_values
from graphpass.ops.purity import is_pure
from graphpass.passes.base import Context, Pass

SOURCE_OPS: Key[int] = Key("source_ops")
"""The forward function of a region holds the number of ops that it was cut from."""


@dataclass(frozen=True)
class CutRegions(Pass):
    """Move the connected ops that gradients pass through into differentiable subgraphs.

    Before:  t = Tanh(x); y = Mul(t, w)
    After:   y = graphpass.region.region_0(x, w)
    """

    def run(self, context: Context) -> None:
        scope = next(context.scopes())
        needed = needing_gradients(scope.graph, wrt_inputs(context.model), context.facts)
        partition = Partition(scope.graph)
        # Masks and shape arithmetic come along, or they would cut the regions around them apart.
        members = {
            node: None
            for node in scope.graph
            if is_pure(node) and (node.op_type in RULES or needed.isdisjoint(node.outputs))
        }
        while sum(_join_producers(node, members, partition) for node in members):
            pass
        for region in partition.regions(smallest=1):
            if region[0] in members and not needed.isdisjoint(escaping_values(region)):
                weights = {
                    (n, i): constant_tensor(v) for n in region for i, v in enumerate(n.inputs)
                }
                call = outline(context.model, scope, region, weights, "region", REGION_DOMAIN)
                SOURCE_OPS.set(context.model.functions[call.op_identifier()], len(region))
                context.count("differentiable subgraphs")
        if context.counts:
            sort_nodes(scope.graph)
            context.drop_unread_constants()
            context.facts.refresh()


def _join_producers(node: ir.Node, members: dict[ir.Node, None], partition: Partition) -> int:
    sources = [source for source in producers(node) if source in members]
    return sum(partition.merge(partition[s], partition[node]) is not None for s in sources)
