"""This module joins the members of a graph into regions, and moves each into a function."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from graphpass.backends.cpu.families import conv_costs
from graphpass.backends.cpu.families.region.members import Member, Members
from graphpass.backends.cpu.families.region.schedule import scheduled
from graphpass.backends.cpu.families.region.stages import Kind, Region
from graphpass.backends.cpu.families.region.translate import Translation
from graphpass.backends.cpu.packing import pack_argument
from graphpass.graph.constants import constant_derived
from graphpass.graph.order import producers, sort_nodes
from graphpass.graph.outline import outline
from graphpass.graph.partition import Partition
from graphpass.graph.scope import Scope
from graphpass.graph.walk import escaping_values, operand, users
from graphpass.kernels.anchor import ANCHOR
from graphpass.kernels.formulas import FORMULAS
from graphpass.kernels.types import UnsupportedError
from graphpass.passes.base import Context
from graphpass.shapes.analysis import Facts


def form_regions(context: Context, scope: Scope, winograd: bool, takes_all: bool) -> None:
    members = Members(context.facts, scope.opset, winograd)
    precomputed = constant_derived(scope.graph)
    for node in scope.graph:
        if node in precomputed:
            continue
        try:
            members.consider(node)
        except UnsupportedError as error:
            if any(producer in members.found for producer in producers(node)):
                context.remark(node, f"a region ends here, as regions do not support {error}")
    if not members.found:
        return
    for nodes in _regions(scope.graph, members.found, context.target.backend.limits.max_reads):
        own = {node: members.found[node] for node in nodes}
        if not takes_all and _is_better_alone(own, context.facts):
            layer = next(node for node in nodes if node.op_type not in FORMULAS)
            context.remark(layer, "by itself, it does not repay a region's change of layout")
            continue
        _outline(context, scope, own)
        context.count("regions")
        context.count("ops in regions", len(nodes))
    sort_nodes(scope.graph)
    context.drop_unread_constants()


def _regions(
    graph: ir.Graph, members: Mapping[ir.Node, Member], max_operands: int
) -> list[list[ir.Node]]:
    partition = Partition(graph)
    operands = {partition[node]: _operands_added(node, members) for node in members}
    for node in members:
        for producer in (producer for producer in producers(node) if producer in members):
            source, user = partition[producer], partition[node]
            total = operands[source] + operands[user]
            if source is user or total > max_operands:
                continue
            if (merged := partition.merge(source, user)) is not None:
                operands[merged] = total
    convolutions = {node for node in members if node.op_type in ("Conv", "ConvTranspose")}
    regions = partition.regions(smallest=1)
    return [nodes for nodes in regions if convolutions & set(nodes) and escaping_values(nodes)]


def _operands_added(node: ir.Node, members: Mapping[ir.Node, Member]) -> int:
    """Estimate how many inputs and outputs the node adds to a region."""
    embedded = members[node].embedded
    inputs = [v for i, v in enumerate(node.inputs) if v is not None and embedded.get(i) is None]
    outputs = [
        v for v in node.outputs if v.is_graph_output() or not set(users(v)) <= members.keys()
    ]
    return sum(value.producer() not in members for value in inputs) + len(outputs)


def _is_better_alone(members: Mapping[ir.Node, Member], facts: Facts) -> bool:
    """Whether the region is one convolution that does not repay the change of its layout."""
    layer, *others = (node for node in members if node.op_type not in FORMULAS)
    if others:
        return False
    (stage,) = members[layer].stages
    if stage.use_winograd or conv_costs.has_faster_products(layer):
        return False
    if conv_costs.why_runtime_wins(layer, facts):
        return True
    return stage.kind != Kind.DEPTHWISE and conv_costs.is_faster_in_planes(layer, facts)


def _outline(context: Context, scope: Scope, members: Mapping[ir.Node, Member]) -> None:
    embedded = {
        (n, i): array for n, member in members.items() for i, array in member.embedded.items()
    }
    call = outline(context.model, scope, list(members), embedded, stem="region")
    function = context.model.functions[call.op_identifier()]
    copies = (node for node in function if node.op_type != "Constant")
    inner = dict(zip(copies, members.values(), strict=True))
    facts = context.facts.inside(function, call.inputs)
    stages = scheduled(Translation(function.graph, inner, facts).stages)
    layouts = {operand(node, 1): m.layout for node, m in inner.items() if m.layout is not None}
    for weights, layout in layouts.items():
        pack_argument(scope, call, function, weights, layout)
    # The format with the fewest bits needs the most.
    least = min((stage.format for stage in stages if stage.format), default=None)
    needs = least.needs if least else ()
    ANCHOR.set(function, Region(stages=stages, layouts=tuple(layouts.values()), needs=needs))
