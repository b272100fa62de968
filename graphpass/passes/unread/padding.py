"""The drop-padding pass runs a transformer on the tokens that can reach its outputs.

    q, k, v = MatMul (x, w), ...          live = the rows that a mask shows or an output reads
    a = attention (q, k, v, mask)   ->    q, k, v = MatMul (x[live], w), ...
    y = Mul (MatMul (a, u), mask)         a = attention within each sequence
                                          y = Mul (unpack (MatMul (a, u)), mask)

Each new step is an If, whose other branch leaves the values as they are. A batch without padding,
or with odd shapes, so runs the original graph. No If holds a weight that it does not share.
"""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.edit import remove_dead_code
from graphpass.graph.order import sort_nodes
from graphpass.graph.scope import Scope
from graphpass.graph.walk import dependents, operand
from graphpass.ops import versions
from graphpass.ops.purity import is_pure
from graphpass.ops.standard import standard_op
from graphpass.passes.base import Context, Pass, option
from graphpass.passes.patterns import NoMatchError
from graphpass.passes.shared_heads import gather_shared_heads
from graphpass.passes.unread.attentions import (
    MaskedAttention,
    is_whole,
    mask_inputs,
    masked_attention,
)
from graphpass.passes.unread.demand import is_product
from graphpass.passes.unread.emitter import Emitter, Sizes
from graphpass.passes.unread.grid import Grid
from graphpass.passes.unread.liveness import Liveness, UnprovenError, prove
from graphpass.passes.unread.packer import Packer
from graphpass.passes.unread.padded import Plan
from graphpass.passes.unread.shrink import settle
from graphpass.shapes import dims
from graphpass.shapes.analysis import Facts
from graphpass.shapes.assumptions import Assumptions, assume

_MIN_SHARE = 0.3
"""Packing has to reach this share of a model's weights."""


@dataclass(frozen=True)
class DropPadding(Pass):
    """Skip the tokens that a mask hides from every attention, and that no output reads.

    Before:  y = sum(encoder(x, mask) * mask)
    After:   y = sum(unpack(encoder(x[live], mask)) * mask)
    """

    min_dead: float = option(0.1, "share of a batch's tokens that must be padding, to pack it")
    min_rows: int = option(32, "tokens that a batch must have, with its padding, to be packed")
    min_work: int = option(100_000, "multiply-adds that a token must cost in each layer")

    def alternatives(self) -> list[None]:
        return [None]

    def run(self, context: Context) -> None:
        scope = next(context.scopes())
        nodes = [node for node in scope.graph if standard_op(node) == "Softmax" or is_whole(node)]
        # A model with two towers has two grids, which are packed one after the other.
        while nodes:
            assumptions = assume(context.model, context.facts)
            grids: dict[Grid, list[ir.Node]] = defaultdict(list)
            for node in nodes:
                try:
                    attention = masked_attention(node, assumptions.facts, scope.opset)
                except NoMatchError as error:
                    context.remark(node, f"padding is computed, because {error}")
                    continue
                if attention and (inputs := mask_inputs(attention)):
                    grids[_grid_of(attention, inputs)].append(node)
            pending = list(grids.items())
            while pending and not self._drop(context, scope, assumptions, *pending.pop(0)):
                pass
            nodes = [node for _, own in pending for node in own]

    def _drop(
        self,
        context: Context,
        scope: Scope,
        assumptions: Assumptions,
        grid: Grid,
        nodes: Sequence[ir.Node],
    ) -> bool:
        """Pack one grid, and return whether that was done."""
        facts = assumptions.facts

        def make_plan(ignores_padding: bool = False) -> Plan:
            attentions = filter(None, (masked_attention(n, facts, scope.opset) for n in nodes))
            sizes = Sizes(scope.graph, facts, context.facts)
            return Plan(scope, facts, sizes, grid, [*attentions], ignores_padding)

        plan = make_plan()
        try:
            self._require_gain(plan, nodes[-1])
            context.count("copies of heads gathered", gather_shared_heads(scope, context.facts))
            context.count("shapes read earlier", _read_shapes_early(scope, context.facts))
            plan = make_plan()
            proof = prove(plan)
            emitter = Emitter(scope, plan.sizes)
            spans = Liveness(plan, proof, self.min_rows, self.min_dead).build(emitter, assumptions)
        except UnprovenError as error:
            context.remark(error.node, f"padding is computed, because {error}")
            remove_dead_code(scope.graph, is_pure)
            if plan.token_outputs:
                self._advise(context, make_plan(ignores_padding=True), nodes[-1])
            return False
        share = plan.share
        Packer(emitter, plan, spans).pack()
        context.count("products that skip padding", sum(map(is_product, plan.members)))
        context.count("attentions that skip padding", len(plan.attentions))
        context.findings.append(f"padded tokens skip {share:.0%} of the weights")
        settle(context)
        return True

    def _advise(self, context: Context, plan: Plan, last: ir.Node) -> None:
        """Name --ignore-padding, if the plan that it allows would be carried out."""
        try:
            self._require_gain(plan, last)
            prove(plan)
        except UnprovenError:
            return
        grid = plan.grid.batch, plan.grid.length
        masks = [v for v in mask_inputs(plan.attentions[0]) if plan.facts[v].shape == grid]
        if masks and all((plan.facts[v].shape or ())[:2] == grid for v in plan.token_outputs):
            context.findings.append(
                f"if nobody reads the outputs for padded tokens, --ignore-padding "
                f"{shlex.quote(masks[0].name or '')} gains up to "
                f"{1 / (1 - plan.share / 2):.1f}x more on batches that are half padding"
            )

    def _require_gain(self, plan: Plan, last: ir.Node) -> None:
        if plan.scope.opset < versions.RANGE:
            raise UnprovenError(last, f"the opset is older than {versions.RANGE}")
        if not plan.attentions or plan.share < _MIN_SHARE:
            if obstacles := plan.obstacles():
                raise UnprovenError(obstacles[-1], "this node reads the rows of all tokens")
            if outputs := plan.token_outputs:
                node = outputs[0].producer() or last
                raise UnprovenError(node, f"the output {outputs[0].name} has all tokens' rows")
            raise UnprovenError(last, "its keys and values are needed whole, as for a cache")
        if isinstance(rows := plan.grid.batch * plan.grid.length, int) and rows < self.min_rows:
            raise UnprovenError(last, f"a batch has only {rows} tokens")
        if (work := plan.work // len(plan.attentions)) < self.min_work:
            raise UnprovenError(last, f"a token costs only {work} multiply-adds in each layer")


def _read_shapes_early(scope: Scope, facts: Facts) -> int:
    """Let a Shape read the first value of that shape, if that comes before all products.

    A mask then waits for no packed value, and need not be computed twice.
    """
    graph = scope.graph
    late = dependents(graph, (node.outputs[0] for node in graph if is_product(node)))
    early = [*graph.inputs, *(v for node in graph for v in node.outputs if v not in late)]
    first = {facts[value].shape: value for value in reversed(early)}
    moved = 0
    for node in graph:
        if standard_op(node) == "Shape" and (shape := facts[operand(node, 0)].shape):
            earlier = first.get(shape, operand(node, 0))
            moved += earlier is not operand(node, 0)
            node.replace_input_with(0, earlier)
    sort_nodes(graph)
    return moved


def _grid_of(attention: MaskedAttention, inputs: Sequence[ir.Value]) -> Grid:
    """The first dim of three may hold the heads too, so a mask's input tells the batch."""
    first, length = attention.scores[0], attention.scores[-1]
    batches = [dim for value in inputs for dim in (attention.facts[value].shape or ())[:1]]
    if len(attention.scores) == 3:
        first = next((dim for dim in batches if dims.exact_quotient(first, dim)), first)
    return Grid(first, length)
