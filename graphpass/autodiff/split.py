"""This module splits a differentiated model into a forward model and a backward model."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.autodiff.inline_regions import inline_regions, regions
from graphpass.errors import InputError
from graphpass.frontends.edits import cut, wrt_inputs
from graphpass.frontends.pins import declare
from graphpass.graph.builder import Builder
from graphpass.graph.edit import remove_uncalled_functions
from graphpass.graph.names import Names
from graphpass.graph.order import producers
from graphpass.graph.scope import GROUP_DOMAIN, REGION_DOMAIN, Scope
from graphpass.graph.state import copy_state
from graphpass.graph.walk import defined_values, dependencies, dependents, reachable
from graphpass.kernels.loop import Kernel
from graphpass.passes.base import Context
from graphpass.passes.simplify.fold import lift_constants
from graphpass.shapes.analysis import GRADIENT_OF
from graphpass.shapes.annotate import annotate

_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.BOOL)


@dataclass(frozen=True)
class Half:
    model: ir.Model
    kernels: dict[str, Kernel]


@dataclass(frozen=True)
class Halves:
    forward: Half
    backward: Half
    saved: tuple[str, ...]
    """The forward model returns these after the model's own outputs."""
    subgraphs: tuple[str, ...]


def split_forward_backward(context: Context) -> Halves:
    model, graph = context.model, context.model.graph
    subgraphs = tuple(region.name for region in regions(model))
    inline_regions(context, [f for f in model.functions.values() if f.domain == REGION_DOMAIN])
    scope = next(context.scopes())
    lift_constants(context, scope)

    wrt = wrt_inputs(model)
    seeds = [value for value in graph.inputs if GRADIENT_OF.is_set(value)]
    outputs, gradients = list(graph.outputs)[: -len(wrt)], list(graph.outputs)[-len(wrt) :]
    public = {seed: f"{outputs[GRADIENT_OF.require(seed)].name}.grad" for seed in seeds}
    public |= {result: f"{value.name}.grad" for result, value in zip(gradients, wrt, strict=True)}
    inputs = [value for value in graph.inputs if value not in public]
    taken = [*public.values(), *(value.name for value in inputs)]
    for seed in seeds:
        if taken.count(public[seed]) > 1:
            raise InputError(f"two values would be named {public[seed]!r}. Rename one in the model")

    crossing = _crossing_values(scope, _forward_nodes(context, outputs, seeds), public)
    annotate(model, context.facts)
    for output in outputs:  # The backward model may take one as an input, which needs a rank.
        declare(output, context.facts[output])
    saved = [value for value in crossing if value not in outputs]
    forward = _cut(context, [], [*outputs, *saved], inputs)
    backward = _cut(context, crossing, gradients, seeds)
    _rename(backward.model, {value.name or "": name for value, name in public.items()})
    return Halves(forward, backward, tuple(value.name or "" for value in saved), subgraphs)


def _crossing_values(
    scope: Scope, early: Container[ir.Node], public: Mapping[ir.Value, str]
) -> list[ir.Value]:
    """Return the values that the forward nodes compute and the others read."""
    late = {node: None for node in scope.graph if node not in early}
    crossing = []
    for value in dict.fromkeys(value for node in late for value in dependencies(node)):
        if value.producer() in late or value in public:
            continue
        if value.name in public.values():  # as when a backward graph is differentiated
            crossing.append(Builder(scope, before=next(iter(late))).op("Identity", value))
            for user, position in value.uses():
                if user in late:
                    user.replace_input_with(position, crossing[-1])
        elif value.producer() is not None:
            crossing.append(value)
    return crossing


def _forward_nodes(
    context: Context, outputs: Sequence[ir.Value], seeds: Sequence[ir.Value]
) -> set[ir.Node]:
    """Return the nodes that the outputs need, and those that give the backward its sizes."""
    graph, facts = context.model.graph, context.facts
    seeded = dependents(graph, seeds)
    found = set(reachable(filter(None, (value.producer() for value in outputs)), producers))
    # A size is worth saving where it spares a tensor, which it does if the forward has that anyway.
    for node in graph:
        is_small = all(
            facts[v].dtype in _INDEX_TYPES and facts[v].rank in (0, 1) for v in node.outputs
        )
        if is_small and seeded.isdisjoint(node.outputs) and found.issuperset(producers(node)):
            found.add(node)
    return found


def _cut(
    context: Context,
    starts: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    kept: Sequence[ir.Value],
) -> Half:
    model = context.model.clone()
    copy_state(context.model, model)
    values = {value.name: value for value in defined_values(model.graph)}
    cut(model, *([values[value.name] for value in group] for group in (starts, outputs, kept)))
    groups = [function for function in model.functions.values() if function.domain == GROUP_DOMAIN]
    remove_uncalled_functions(model, groups)
    kernels = {n: k for n, k in context.kernels.items() if (GROUP_DOMAIN, n, "") in model.functions}
    return Half(model, kernels)


def _rename(model: ir.Model, wanted: dict[str, str]) -> None:
    values, names = {value.name: value for value in defined_values(model.graph)}, Names(model)
    for name in wanted.values():
        if name in values and name not in wanted:
            values[name].name = names.fresh(name)
    for old, new in wanted.items():
        values[old].name = new
