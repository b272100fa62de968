"""Writing facts into a model's value_info."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from graphpass.graph.walk import nested_graphs
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Dim


def annotate(model: ir.Model, facts: Facts) -> int:
    """Replace stored types and shapes with derived ones, and count the values that changed.

    Inputs and outputs keep what they declare, and so do the results of ops that have no rule.
    """
    labels = _Labels(model, facts)
    changed = 0
    for graph in nested_graphs(model.graph):
        for node in graph:
            for value in node.outputs:
                fact = facts[value]
                is_opaque = node.domain != "" and node.op_identifier() not in model.functions
                if value.is_graph_output() or is_opaque or not value.name:
                    continue
                before = (value.type, value.shape)
                if fact.dtype is not None:
                    value.type = ir.TensorType(fact.dtype)
                has_shape = fact.dtype is not None and fact.shape is not None
                value.shape = ir.Shape(map(labels.of, fact.shape or ())) if has_shape else None
                changed += before != (value.type, value.shape)
    return changed


class _Labels:
    """One name for each distinct dim: onnxruntime reuses buffers between equally named shapes."""

    def __init__(self, model: ir.Model, facts: Facts) -> None:
        self._labels: dict[Dim, str] = {}
        declared = {
            dim.value
            for graph in nested_graphs(model.graph)
            for value in (*graph.inputs, *graph.outputs)
            for dim in value.shape or ()
            if isinstance(dim, ir.SymbolicDim)
        }
        self._unused = (n for i in itertools.count() if (n := f"d{i}") not in declared)
        for value in model.graph.inputs:
            for dim in facts[value].shape or ():
                atom = None if isinstance(dim, int) else dim.atom
                if atom is not None and atom.name and atom.name not in self._labels.values():
                    self._labels[dim] = atom.name

    def of(self, dim: Dim) -> int | str:
        if isinstance(dim, int):
            return dim
        if dim not in self._labels:
            self._labels[dim] = next(self._unused)
        return self._labels[dim]
