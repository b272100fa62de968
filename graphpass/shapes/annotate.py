"""Writing facts into a model's value_info."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from graphpass.graph.scope import GROUP_DOMAIN
from graphpass.graph.walk import all_nodes, defined_values, nested_graphs
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Dim
from graphpass.shapes.fact import Fact


def annotate(model: ir.Model, facts: Facts) -> int:
    """Replace stored types and shapes with derived ones, and count the values that changed.

    Inputs and outputs keep what they declare, and so do the results of ops that have no rule.
    Only the inputs' own dims are named: onnxruntime keeps a buffer alive for any later value with
    the same names, which costs a transformer 4% in cache misses.
    """
    names = _input_dim_names(model, facts)
    has_groups = GROUP_DOMAIN in model.opset_imports
    changed = 0
    for graph in nested_graphs(model.graph):
        for node in graph:
            for value in node.outputs:
                fact = facts[value]
                is_opaque = node.domain != "" and node.op_identifier() not in model.functions
                # A Scan needs the shapes of its body's results, which a kernel hides.
                is_declared = graph is model.graph or value.shape is not None or not has_groups
                if (value.is_graph_output() and is_declared) or is_opaque or not value.name:
                    continue
                before = (value.type, value.shape)
                if fact.dtype is not None:
                    value.type = ir.TensorType(fact.dtype)
                has_shape = fact.dtype is not None and fact.shape is not None
                dims = (d if isinstance(d, int) else names.get(d) for d in fact.shape or ())
                value.shape = ir.Shape(dims) if has_shape else None
                changed += before != (value.type, value.shape)
    return changed


def type_labels(model: ir.Model, facts: Facts) -> dict[ir.Value, str]:
    """What is proven of each value, as in `float[batch,256]`. It is shown, and never stored."""
    labels = _Labels(model, facts)

    def label(fact: Fact) -> str:
        dtype = "?" if fact.dtype is None else fact.dtype.name.lower()
        if fact.shape is None:
            return dtype if fact.dtype is None else f"{dtype}[...]"
        return (
            f"{dtype}[{','.join(str(labels.of(d)) for d in fact.shape)}]" if fact.shape else dtype
        )

    known = {value: facts[value] for g in nested_graphs(model.graph) for value in defined_values(g)}
    calls = {node.op_identifier(): node for node in reversed(list(all_nodes(model)))}
    for identifier, function in model.functions.items():
        if identifier in calls:
            known |= facts.inside(function, calls[identifier].inputs)
    return {value: label(fact) for value, fact in known.items()}


def _input_dim_names(model: ir.Model, facts: Facts) -> dict[Dim, str]:
    """Of input dims that share a name and may still differ, only the first has it."""
    dims: dict[str, Dim] = {}
    for value in model.graph.inputs:
        for dim in facts[value].shape or ():
            if not isinstance(dim, int) and dim.atom is not None and dim.atom.name:
                dims.setdefault(dim.atom.name, dim)
    return {dim: name for name, dim in dims.items()}


class _Labels:
    """One name for each distinct dim."""

    def __init__(self, model: ir.Model, facts: Facts) -> None:
        self._labels = _input_dim_names(model, facts)
        declared = {
            dim.value
            for graph in nested_graphs(model.graph)
            for value in (*graph.inputs, *graph.outputs)
            for dim in value.shape or ()
            if isinstance(dim, ir.SymbolicDim)
        }
        self._unused = (n for i in itertools.count() if (n := f"d{i}") not in declared)

    def of(self, dim: Dim) -> int | str:
        if isinstance(dim, int):
            return dim
        if dim not in self._labels:
            self._labels[dim] = next(self._unused)
        return self._labels[dim]
