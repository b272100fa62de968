"""Telling which values of a model the inner values from another framework may stand for."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import onnx_ir as ir

from graphpass.formats.captures import Named
from graphpass.graph.constants import Array
from graphpass.graph.layers import layer_of
from graphpass.graph.selection import nodes_in_layers
from graphpass.graph.walk import escaping_values


class Counterpart(NamedTuple):
    layer: str
    array: Array


def as_the_model_names(captured: Named, layers: Collection[str]) -> Named:
    """The module that was exported may be around the captured one, or inside it."""
    theirs, ours = _prefixes(dict.fromkeys(name for name, _ in captured), layers)
    inside = ((name, array) for name, array in captured if name.startswith(theirs))
    return [(ours + name.removeprefix(theirs), array) for name, array in inside]


def _prefixes(names: Iterable[str], layers: Collection[str]) -> tuple[str, str]:
    """Return what stands before the common end of the most pairs of a name and a layer."""
    by_end = defaultdict(list)
    for layer in layers:
        by_end[layer.rpartition(".")[2]].append(layer.split("."))
    votes = Counter[tuple[str, str]]()
    for name in names:
        for parts in by_end[name.rpartition(".")[2]]:
            theirs, ours = name.split("."), list(parts)
            while theirs and ours and theirs[-1] == ours[-1]:
                del theirs[-1], ours[-1]
            votes[".".join([*theirs, ""]), ".".join([*ours, ""])] += 1
    return max(votes, key=lambda pair: (votes[pair], -len("".join(pair))), default=("", ""))


def counterparts(graph: ir.Graph, stored: Named) -> dict[ir.Value, list[Counterpart]]:
    """Return the arrays that each value may be equal to, with those of inner layers first.

    A name is that of a layer, whose results the array is one of, or else of a value.
    """
    layers = nodes_in_layers(graph)
    values = {value.name: (value, node) for node in graph for value in node.outputs}
    found: dict[ir.Value, list[Counterpart]] = defaultdict(list)
    by_layer: dict[str, list[Array]] = defaultdict(list)
    last = None
    for name, array in stored:
        if name in layers:
            by_layer[last := name].append(array)
        elif name in values:
            value, node = values[name]
            found[value].append(Counterpart(layer_of(node), array))
        elif last is not None:  # An exporter folds a norm into the layer before it.
            by_layer[last].append(array)
    for layer in sorted(layers, key=lambda layer: -layer.count(".")):
        # An exporter may number the later calls of one module.
        arrays = by_layer.get(layer) or by_layer.get(re.sub(r"_\d+$", "", layer), [])
        for value in escaping_values(layers[layer]) if arrays else ():
            found[value] += [Counterpart(layer, array) for array in arrays]
    return dict(found)
