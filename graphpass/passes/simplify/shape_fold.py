"""Exporters compute shapes at run time that shape analysis knows, in whole or in part."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.constants import constant_tensor
from graphpass.graph.edit import can_bypass, remove_nodes, replace_value
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, operands
from graphpass.ops.purity import is_pure
from graphpass.ops.standard import attribute, produced_by
from graphpass.passes.base import Context, Pass
from graphpass.passes.rewrite import Rewrite, Rewriter, apply_rules, single_use_producer
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import broadcast, padded
from graphpass.shapes.fact import Fact


@dataclass(frozen=True)
class ShapeFold(Pass):
    """Do shape arithmetic symbolically: compute each size once, and only where it is needed.

    Before:  s = Shape<end=1>(x); t = Concat(s, [2, 3]); y = Reshape(x, t)
    After:   y = Reshape(x, [0, 2, 3])
    """

    def run(self, context: Context) -> None:
        apply_rules(context, _RULES, "shape operands simplified")
        for scope in context.scopes():
            context.count("sizes reused", _reuse_sizes(scope, context.facts))


def _reuse_sizes(scope: Scope, facts: Facts) -> int:
    first: dict[Fact, ir.Value] = {}
    reused = 0
    for node in scope.graph:
        if len(node.outputs) != 1 or not is_pure(node):
            continue
        value, fact = node.outputs[0], facts[node.outputs[0]]
        if not fact.contents or None in fact.contents or fact.ints is not None:
            continue
        earlier = first.setdefault(fact, value)
        if earlier is not value and can_bypass(value, earlier):
            replace_value(scope, value, earlier)
            remove_nodes(scope.graph, [node])
            reused += 1
    return reused


def _reshape_to_constant(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    """A size that the source has on the same axis becomes 0, and a lone other one -1."""
    entries = rewriter.facts[operand(node, 1)].elements
    if entries is None or constant_tensor(node.inputs[1]) is not None:
        return None
    if attribute(node, "allowzero") and 0 in entries:
        return None
    source = rewriter.facts[operand(node, 0)].shape or ()
    target: list[int | None] = []
    for axis, entry in enumerate(entries):
        if isinstance(entry, int):
            target.append(entry)
        else:
            target.append(0 if source[axis : axis + 1] == (entry,) else None)
    # Under allowzero, onnxruntime works a -1 out even if a size beside it is 0.
    if attribute(node, "allowzero") and 0 in target and -1 in target:
        size = (rewriter.facts[node.outputs[0]].shape or ())[target.index(-1)]
        target[target.index(-1)] = size if isinstance(size, int) and size else None
    # Beside a size that may be 0, a -1 would be ambiguous.
    if None in target and sum(size is None or size <= 0 for size in target) > 1:
        return None
    return rewriter.op(
        "Reshape", node.inputs[0], rewriter.ints([-1 if n is None else n for n in target])
    )


def _expand_to_constant(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    entries = rewriter.facts[operand(node, 1)].contents
    source = rewriter.facts[operand(node, 0)].shape
    if not entries or source is None or constant_tensor(node.inputs[1]) is not None:
        return None
    pairs = zip(entries, padded(source, len(entries))[-len(entries) :], strict=True)
    target = [1 if entry == size else entry for entry, size in pairs]
    sizes = [size for size in target if isinstance(size, int)]
    return rewriter.op("Expand", node.inputs[0], rewriter.ints(sizes)) if sizes == target else None


def _where_broadcasts(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    """A condition needs no Expand to the shape that the Where gives it anyway."""
    expand = produced_by(node.inputs[0], "Expand")
    if expand is None:
        return None
    inputs = [operand(expand, 0), *operands(node)[1:]]
    shapes = [shape for value in inputs if (shape := rewriter.facts[value].shape) is not None]
    if len(shapes) < len(inputs) or broadcast(shapes) != rewriter.facts[node.outputs[0]].shape:
        return None
    return rewriter.op("Where", *inputs)


def _pick_as_vector(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    """Unsqueeze(Gather(sizes, i)) is Gather(sizes, [i])."""
    gather = single_use_producer(node.inputs[0], "Gather")
    if gather is None or rewriter.facts[node.outputs[0]].shape != (1,):
        return None
    picks = rewriter.facts[operand(gather, 1)].ints
    return None if picks is None else rewriter.op("Gather", gather.inputs[0], rewriter.ints(picks))


def _pick_at_once(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    """A Concat of picks from one vector is one Gather."""
    gathers = [n for value in operands(node) if (n := produced_by(value, "Gather"))]
    if len(gathers) < len(node.inputs) or len({n.inputs[0] for n in gathers}) > 1:
        return None
    table, picks = operand(gathers[0], 0), [rewriter.facts[operand(n, 1)] for n in gathers]
    if any(fact.rank != 1 for fact in (rewriter.facts[table], *picks)) or any(
        p.ints is None for p in picks
    ):
        return None
    return rewriter.op(
        "Gather", table, rewriter.ints([i for fact in picks for i in fact.ints or ()])
    )


_RULES: dict[str, list[Rewrite]] = {
    "Concat": [_pick_at_once],
    "Expand": [_expand_to_constant],
    "Reshape": [_reshape_to_constant],
    "Unsqueeze": [_pick_as_vector],
    "Where": [_where_broadcasts],
}
