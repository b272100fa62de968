"""This module writes facts into a model's value_info."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import onnx_ir as ir

from graphpass.graph.scope import GROUP_DOMAIN
from graphpass.graph.walk import (
    all_nodes,
    defined_values,
    nested_graphs,
    operands,
    optional_operand,
    subgraphs,
)
from graphpass.ops.loops import unsettled_results
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Dim, is_positive
from graphpass.shapes.fact import Fact


def annotate(model: ir.Model, facts: Facts) -> int:
    """Replace stored types and shapes with derived ones, and count the values that changed.

    Inputs and outputs keep what they declare, and so do the results of ops that have no rule.
    Only the inputs' own dims are named: onnxruntime keeps a buffer alive for any later value with
    the same names, which costs a transformer 4% in cache misses.
    """
    names = _input_dim_names(model, facts)
    has_groups = GROUP_DOMAIN in model.opset_imports
    shapeless = _shaping_empty_loops(model, facts)
    changed = 0
    for graph in nested_graphs(model.graph):
        for node in graph:
            if node.domain != "" and node.op_identifier() not in model.functions:
                continue
            for value in node.outputs:
                # A Scan needs the shapes of its body's results, which a kernel hides.
                is_declared = graph is model.graph or value.shape is not None or not has_groups
                if (value.is_graph_output() and is_declared) or not value.name:
                    continue
                before, fact = (value.type, value.shape), facts[value]
                if fact.dtype is not None:
                    value.type = ir.TensorType(fact.dtype)
                if value not in shapeless:
                    value.shape = _stored_shape(fact, names)
                if before != (value.type, value.shape):
                    changed += 1
    return changed


def _stored_shape(fact: Fact, names: Mapping[Dim, str]) -> ir.Shape | None:
    if fact.dtype is None or fact.shape is None:
        return None
    return ir.Shape(dim if isinstance(dim, int) else names.get(dim) for dim in fact.shape)


def _shaping_empty_loops(model: ir.Model, facts: Facts) -> set[ir.Value]:
    """Return the values whose shapes would change the results of a Loop that never iterates.

    onnxruntime makes those up from what it can infer, so it must not learn more than it knew.
    """
    pending = [
        value
        for node in all_nodes(model)
        for value in unsettled_results(node)
        if _says_more(facts[value], value.shape) and not _always_iterates(node, facts)
    ]
    found: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value not in found and (producer := value.producer()) is not None:
            found.add(value)
            pending.extend(operands(producer))
            if producer.op_type == "If":
                pending.extend(result for body in subgraphs(producer) for result in body.outputs)
    return found


def _says_more(fact: Fact, declared: ir.Shape | None) -> bool:
    if fact.shape is None or declared is None:
        return fact.shape is not None
    pairs = zip(fact.shape, declared, strict=False)
    return any(isinstance(ours, int) and not isinstance(theirs, int) for ours, theirs in pairs)


def _always_iterates(loop: ir.Node, facts: Facts) -> bool:
    count, condition = optional_operand(loop, 0), optional_operand(loop, 1)
    if condition is not None and facts[condition].ints != [1]:
        return False
    if count is None:
        return True
    trips = (facts[count].contents or (None,))[0]
    return trips is not None and is_positive(trips)


def type_labels(
    model: ir.Model, facts: Facts, given: dict[tuple[str | None, int], str]
) -> dict[ir.Value, str]:
    """Return what is proven of each value, as in `float[batch,256]`. It is shown, and never stored.

    `given` has the names that dims were given, by the first value and axis that had each. It is
    brought up to date, so that a dim keeps its name from one pass to the next.
    """
    graphs = list(nested_graphs(model.graph))
    interface = (value for graph in graphs for value in (*graph.inputs, *graph.outputs))
    taken = {*given.values(), *(name for value in interface for name in declared_names(value))}
    unused = (name for i in itertools.count() if (name := f"d{i}") not in taken)
    names = dict(_input_dim_names(model, facts))

    def name_of(dim: Dim, place: tuple[str | None, int]) -> str:
        if dim not in names:
            if place not in given or given[place] in names.values():
                given[place] = next(unused)
            names[dim] = given[place]
        return names[dim]

    def label(value: ir.Value, fact: Fact) -> str:
        dtype = "?" if fact.dtype is None else fact.dtype.name.lower()
        if fact.shape is None:
            return dtype if fact.dtype is None else f"{dtype}[...]"
        sizes = (
            str(dim) if isinstance(dim, int) else name_of(dim, (value.name, axis))
            for axis, dim in enumerate(fact.shape)
        )
        return f"{dtype}[{','.join(sizes)}]" if fact.shape else dtype

    known = {value: facts[value] for graph in graphs for value in defined_values(graph)}
    calls = {node.op_identifier(): node for node in reversed(list(all_nodes(model)))}
    for identifier, function in model.functions.items():
        if identifier in calls:
            known |= facts.inside(function, calls[identifier].inputs)
    return {value: label(value, fact) for value, fact in known.items()}


def declared_names(value: ir.Value) -> list[str | None]:
    """Return the name that a value declares for each of its dims."""
    return [None if isinstance(dim, int) else dim.value for dim in value.shape or ()]


def _input_dim_names(model: ir.Model, facts: Facts) -> dict[Dim, str]:
    """Name the inputs' dims. Of those that share a name and may differ, only the first gets it."""
    dims: dict[str, Dim] = {}
    for value in model.graph.inputs:
        for dim in facts[value].shape or ():
            if not isinstance(dim, int) and dim.atom is not None and dim.atom.name:
                dims.setdefault(dim.atom.name, dim)
    return {dim: name for name, dim in dims.items()}
