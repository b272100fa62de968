"""Matmuls that share one operand become one, whose result is split."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.order import producers, sort_nodes
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand
from graphpass.ops import versions
from graphpass.passes.linear.batchmm.operands import (
    COLUMNS,
    ROWS,
    Joiner,
    is_matrix_product,
    shape_of,
)
from graphpass.passes.linear.batchmm.policy import Policy
from graphpass.passes.rewrite import replace_and_prune
from graphpass.passes.weights import stored_weight
from graphpass.shapes.dims import Shape


def batch_sides(scope: Scope, joiner: Joiner, policy: Policy) -> int:
    """Return the number of matmuls that were batched."""
    facts, batched = joiner.facts, 0
    # Left operands are joined by rows, and right ones by columns.
    for joined, axis in ((1, COLUMNS), (0, ROWS)):
        sharing: dict[tuple[ir.Value, Shape], list[ir.Node]] = defaultdict(list)
        for node in scope.graph:
            if is_matrix_product(node, facts):
                own, shared = operand(node, joined), operand(node, 1 - joined)
                is_static = isinstance(shape_of(own, facts)[axis], int)
                if is_static or scope.opset >= versions.SPLIT_BY_INPUT:
                    # The inner sizes need no proof: each is that of the shared operand.
                    sharing[shared, shape_of(own, facts)[:-2]].append(node)
        for candidates in sharing.values():
            if len(candidates) < 2:
                continue
            for members in _independent_sets(scope.graph, candidates, joined):
                order = joiner.order([operand(node, joined) for node in members], axis)
                ordered = [members[index] for index in order]
                is_free = joiner.is_free([operand(node, joined) for node in ordered], axis)
                if policy.batches_side(ordered, joined, is_free):
                    builder = Builder(scope, before=members[0], origins=ordered)
                    _batch(builder, joiner, ordered, joined, axis)
                    batched += len(members)
    return batched


def _independent_sets(
    graph: ir.Graph, candidates: list[ir.Node], joined: int
) -> list[list[ir.Node]]:
    """Divide the candidates so that none needs the result of another in its set."""
    if all(_is_at_hand(operand(node, joined)) for node in candidates):
        return [candidates]
    members = set(candidates)
    depth: dict[ir.Node, int] = {}
    sets: dict[int, list[ir.Node]] = defaultdict(list)
    for node in graph:
        depths = (depth[p] + 1 if p in members else depth[p] for p in producers(node))
        depth[node] = max(depths, default=0)
        if node in members:
            sets[depth[node]].append(node)
    return [nodes for nodes in sets.values() if len(nodes) > 1]


def _is_at_hand(value: ir.Value) -> bool:
    return value.producer() is None or stored_weight(value) is not None


def _batch(
    builder: Builder, joiner: Joiner, members: Sequence[ir.Node], joined: int, axis: int
) -> None:
    facts = joiner.facts
    parts = [operand(node, joined) for node in members]
    inputs = list(members[0].inputs)
    inputs[joined] = joiner.join(builder, parts, axis)
    product = builder.op("MatMul", *inputs)

    result_axis = axis + len(shape_of(members[0].outputs[0], facts))
    sizes = [size for part in parts if isinstance(size := shape_of(part, facts)[axis], int)]
    if len(sizes) == len(parts):
        results = builder.split(product, result_axis, sizes)
    else:
        lengths = builder.concat([builder.dim(part, axis) for part in parts], 0)
        results = builder.split_by(product, result_axis, lengths, len(parts))
    needs_sorting = not all(map(stored_weight, parts))
    for node, result in zip(members, results, strict=True):
        replace_and_prune(builder.scope, node, [result])
    if needs_sorting:
        sort_nodes(builder.scope.graph)
