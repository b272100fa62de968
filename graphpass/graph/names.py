"""This module names new values and nodes.

ONNX links values by name across nested graphs, and onnx-ir keeps names unique only within one.
"""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from graphpass.graph.layers import layer_of
from graphpass.graph.walk import all_graphs, defined_values, nested_graphs, root_graphs, subgraphs


class Names:
    """A supply of names that occur nowhere else in a model."""

    def __init__(self, model: ir.Model) -> None:
        self._taken: set[str | None] = set()
        self._issued: Counter[str] = Counter()
        for graph in all_graphs(model):
            self._taken.update(value.name for value in defined_values(graph))
            self._taken.update(node.name for node in graph)

    def unique(self, name: str) -> str:
        """Return the name itself if it is free, and otherwise a fresh one like it."""
        if name in self._taken:
            return self.fresh(name)
        self._taken.add(name)
        return name

    def fresh(self, stem: str) -> str:
        while True:
            name = f"{stem}_{self._issued[stem]}"
            self._issued[stem] += 1
            if name not in self._taken:
                self._taken.add(name)
                return name


def node_label(node: ir.Node) -> str:
    """Return what a message calls a node: its name, or else that of a result."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def describe_node(node: ir.Node) -> str:
    return describe_place(node.op_type, node_label(node), layer_of(node))


def describe_place(op_type: str, name: str, layer: str) -> str:
    """Return the words with which every message names a node."""
    text = f"the {op_type} node {name!r}" if name else f"the {op_type} node"
    return f"{text} in the layer {layer!r}" if layer else text


def name_everything(model: ir.Model) -> None:
    """Name the values that were created without a name, and make node and value names unique."""
    names = Names(model)
    for graph in all_graphs(model):
        seen: set[str | None] = set()
        for node in graph:
            if node.name and node.name in seen:
                node.name = names.fresh(node.name)
            seen.add(node.name)
            for value in node.outputs:
                if value.name is None:
                    value.name = names.fresh(node.op_type.lower())
    rename_duplicates(model)


def rename_duplicates(model: ir.Model) -> None:
    """Rename inner values that share a name, so that moving a node never captures one."""
    names = Names(model)
    for root in root_graphs(model):
        graphs = list(nested_graphs(root))
        fixed = {value for graph in graphs for node in graph for value in bound_by_name(node)}
        seen = {value.name for value in fixed}
        fixed.update([*root.inputs, *root.outputs])
        for graph in graphs:
            # Outputs go first, because their names are the model's interface.
            values = defined_values(graph)
            for value in sorted(values, key=lambda value: not value.is_graph_output()):
                if value.name and value.name in seen and value not in fixed:
                    value.name = names.fresh(value.name)
                seen.add(value.name)


def bound_by_name(node: ir.Node) -> list[ir.Value]:
    """Return the inputs and outputs of the bodies of an op that is not ONNX's own.

    Such an op may look them up by name, as onnxruntime's BeamSearch does.
    """
    if node.domain == "":
        return []
    return [value for body in subgraphs(node) for value in (*body.inputs, *body.outputs)]
