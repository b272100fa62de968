"""A region that gains nothing from being a function goes back into the main graph."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.autodiff.cut_regions import SOURCE_OPS
from graphpass.autodiff.differentiate import BACKWARD
from graphpass.graph.inline import inline_call
from graphpass.graph.scope import GROUP_DOMAIN, REGION_DOMAIN
from graphpass.passes.base import Context, Pass, option


@dataclass(frozen=True)
class InlineRegions(Pass):
    """Put back the differentiable subgraphs that are tiny, or in which no group was formed.

    Before:  y = graphpass.region.region_0(x)
    After:   y = Tanh(x)
    """

    min_ops: int = option(4, "the fewest ops that stay a subgraph")

    def run(self, context: Context) -> None:
        trivial: list[ir.Function] = []
        for region in regions(context.model):
            halves = [region]
            if (backward := BACKWARD.get(region)) is not None:
                halves.append(backward)
            has_groups = any(node.domain == GROUP_DOMAIN for half in halves for node in half)
            if SOURCE_OPS.require(region) < self.min_ops or not has_groups:
                trivial += halves
                context.count("subgraphs inlined")
        inline_regions(context, trivial)


def regions(model: ir.Model) -> list[ir.Function]:
    """Return the forward half of each differentiable subgraph."""
    return [function for function in model.functions.values() if SOURCE_OPS.is_set(function)]


def inline_regions(context: Context, halves: Container[ir.Function]) -> None:
    model, scope = context.model, next(context.scopes())
    for call in [node for node in scope.graph if node.domain == REGION_DOMAIN]:
        if (function := model.functions[call.op_identifier()]) in halves:
            function.opset_imports.pop(REGION_DOMAIN, None)
            inline_call(scope, call, function)
    for identifier in [i for i, function in model.functions.items() if function in halves]:
        del model.functions[identifier]
    if not any(domain == REGION_DOMAIN for domain, _, _ in model.functions):
        model.opset_imports.pop(REGION_DOMAIN, None)
    context.facts.refresh()
