"""Parting a differentiated model into the one that runs forward and the one that runs backward."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.autodiff.inline_regions import inline_regions, regions
from graphpass.errors import InputError
from graphpass.frontends.edits import cut, wrt_inputs
from graphpass.graph.builder import Builder
from graphpass.graph.names import Names
from graphpass.graph.order import producers
from graphpass.graph.scope import GROUP_DOMAIN, REGION_DOMAIN
from graphpass.graph.state import copy_state
from graphpass.graph.walk import all_nodes, defined_values, dependencies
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
    outputs: tuple[str, ...]
    saved: tuple[str, ...]
    """What the forward returns after the model's own outputs."""
    subgraphs: tuple[str, ...]


def split_forward_backward(context: Context) -> Halves:
    model, graph = context.model, context.model.graph
    subgraphs = tuple(region.name for region in regions(model))
    inline_regions(context, [f for f in model.functions.values() if f.domain == REGION_DOMAIN])
    lift_constants(context, scope := next(context.scopes()))
    wrt, seeds = wrt_inputs(model), [value for value in graph.inputs if GRADIENT_OF.is_set(value)]
    outputs, gradients = list(graph.outputs)[: -len(wrt)], list(graph.outputs)[-len(wrt) :]
    public = {seed: f"{outputs[GRADIENT_OF.require(seed)].name}.grad" for seed in seeds}
    public |= {result: f"{value.name}.grad" for result, value in zip(gradients, wrt, strict=True)}
    inputs = [value for value in graph.inputs if value not in public]
    taken = [*public.values(), *(value.name for value in inputs)]
    for name in (public[seed] for seed in seeds if taken.count(public[seed]) > 1):
        raise InputError(f"two values would be named {name!r}. Rename one in the model")

    early = _forward_nodes(context, outputs, seeds)
    late = {node: None for node in graph if node not in early}
    read = dict.fromkeys(value for node in late for value in dependencies(node))
    crossing = []
    for value in (value for value in read if value.producer() not in late and value not in public):
        if value.name in public.values():  # as when a backward graph is differentiated
            crossing.append(Builder(scope, before=next(iter(late))).op("Identity", value))
            for user, position in value.uses():
                if user in late:
                    user.replace_input_with(position, crossing[-1])
        elif value.producer() is not None:
            crossing.append(value)
    annotate(model, context.facts)
    for output in outputs:  # the backward may take one as an input, which needs its type and rank
        fact = context.facts[output]
        if output.type is None and fact.dtype is not None:
            output.type = ir.TensorType(fact.dtype)
        if output.shape is None and fact.shape is not None:
            output.shape = ir.Shape(size if isinstance(size, int) else None for size in fact.shape)
    saved = [value for value in crossing if value not in outputs]
    forward = _cut(context, [], [*outputs, *saved], inputs)
    backward = _cut(context, crossing, gradients, seeds)
    _rename(backward.model, {value.name or "": name for value, name in public.items()})
    return Halves(forward, backward, _names(outputs), _names(saved), subgraphs)


def _forward_nodes(
    context: Context, outputs: Sequence[ir.Value], seeds: Sequence[ir.Value]
) -> set[ir.Node]:
    """What the outputs need, and the sizes and axes that the backward does."""
    graph, facts = context.model.graph, context.facts
    seeded = set(seeds)
    for node in graph:
        if not seeded.isdisjoint(dependencies(node)):
            seeded.update(node.outputs)
    found = {value.producer() for value in outputs}
    for node in reversed(graph):
        if node in found:
            found.update(producers(node))
    # A size is worth saving where it spares a tensor, which it does if the forward has that anyway.
    for node in graph:
        is_small = all(
            facts[v].dtype in _INDEX_TYPES and facts[v].rank in (0, 1) for v in node.outputs
        )
        if is_small and seeded.isdisjoint(node.outputs) and found.issuperset(producers(node)):
            found.add(node)
    return {node for node in graph if node in found}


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
    called = {node.op_identifier() for node in all_nodes(model)}
    for identifier in [i for i in model.functions if i[0] == GROUP_DOMAIN and i not in called]:
        del model.functions[identifier]
    kernels = {n: k for n, k in context.kernels.items() if (GROUP_DOMAIN, n, "") in model.functions}
    return Half(model, kernels)


def _rename(model: ir.Model, wanted: dict[str, str]) -> None:
    values, names = {value.name: value for value in defined_values(model.graph)}, Names(model)
    for name in wanted.values():
        if name in values and name not in wanted:
            values[name].name = names.fresh(name)
    for old, new in wanted.items():
        values[old].name = new


def _names(values: Iterable[ir.Value]) -> tuple[str, ...]:
    return tuple(value.name or "" for value in values)
