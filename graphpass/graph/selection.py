"""A user selects a part of a model by its layers, with globs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from graphpass.errors import suggestion
from graphpass.graph.layers import ancestors, layers_of, layers_of_all, matching_layer
from graphpass.graph.walk import nested_nodes, subgraphs, users


def nodes_in_layers(nodes: Iterable[ir.Node]) -> dict[str, list[ir.Node]]:
    """Return every layer, with the nodes in it and in its inner layers."""
    found = defaultdict(list)
    for node in nodes:
        for layer in dict.fromkeys(each for own in layers_of(node) for each in ancestors(own)):
            found[layer].append(node)
    return dict(found)


def nodes_by_layer(nodes: Iterable[ir.Node], pattern: str) -> dict[str, list[ir.Node]]:
    """Return each outermost layer that matches, with the nodes in it."""
    layers = nodes_in_layers(nodes)
    return {name: own for name, own in layers.items() if matching_layer(name, pattern) == name}


def selector(patterns: Sequence[str]) -> Callable[[ir.Node], bool]:
    """Return a test for the nodes of these layers, and for those whose bodies hold one.

    The constants that they read count too, wherever an exporter has put those.
    """

    def is_inside(node: ir.Node) -> bool:
        layers = layers_of_all([node, *nested_nodes(*subgraphs(node))])
        return any(matching_layer(layer, pattern) for layer in layers for pattern in patterns)

    def is_selected(node: ir.Node) -> bool:
        readers = users(node.outputs[0]) if node.op_type == "Constant" else []
        return any(map(is_inside, [node, *readers]))

    return is_selected


def layer_hint(pattern: str, nodes: Iterable[ir.Node]) -> str:
    """Say what to write for a layer that there is not. An exporter may have put one around all."""
    known = nodes_in_layers(nodes)
    if longer := next((layer for layer in known if layer.endswith(f".{pattern}")), None):
        return f"Did you mean {longer!r}?"
    return suggestion(pattern, known, or_list=False)
