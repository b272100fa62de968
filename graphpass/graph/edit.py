"""These edits keep a graph valid and its interface unchanged."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.layers import layers_of, set_layers
from graphpass.graph.scope import Scope
from graphpass.graph.walk import all_nodes, is_used, nested_nodes, operands, subgraphs

_MANY_INPUTS = 1024
_PRIVATE_NAMES = ((ir.Node, "_inputs"), (ir.Value, "_add_usage"), (ir.Value, "_remove_usage"))


def can_bypass(old: ir.Value, new: ir.Value) -> bool:
    """Tell whether `new` can stand in for `old` without an Identity between them."""
    if not old.is_graph_output():
        return True
    producer = new.producer()
    return producer is not None and producer.graph is old.graph and not new.is_graph_output()


def replace_value(scope: Scope, old: ir.Value, new: ir.Value) -> None:
    """Make every reader of `old` read `new`. A graph output keeps its name and declared type."""
    for user, index in old.uses():
        _set_input(user, index, new)
    if not old.is_graph_output():
        return
    if not can_bypass(old, new):
        # Inner readers need not wait for the Identity, which goes last.
        new = Builder(scope).op("Identity", new)
    take_name(scope, old, new)
    new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def take_name(scope: Scope, old: ir.Value, new: ir.Value) -> None:
    name = old.name
    old.name = scope.names.fresh("replaced")
    new.name = name


def take_identity(old: ir.Node, new: ir.Node) -> None:
    """Give a node the name, the doc string and the metadata of one that it stands in for."""
    layers = layers_of(new)
    new.name, new.doc_string = old.name, old.doc_string
    new.metadata_props.update(old.metadata_props)
    set_layers(new, layers)


def supersede(scope: Scope, old: ir.Value, new: ir.Value) -> None:
    """Give a new value the name and the readers of an old one."""
    if old.name and not old.is_graph_output():
        take_name(scope, old, new)
    replace_value(scope, old, new)


def replace_node(scope: Scope, node: ir.Node, results: Iterable[ir.Value]) -> None:
    """Remove `node` in favour of new values, which take the names of its outputs."""
    for old, new in zip(node.outputs, results, strict=False):
        supersede(scope, old, new)
    remove_nodes(scope.graph, [node])


def remove_nodes(graph: ir.Graph, nodes: Iterable[ir.Node]) -> None:
    """Remove nodes whose results no other node reads, and release what they read."""
    nodes = list(nodes)
    for node in nodes:
        for reader in (*nested_nodes(*subgraphs(node)), node):
            for index in range(len(reader.inputs)):
                _set_input(reader, index, None)
    graph.remove(nodes)


def remove_dead_code(graph: ir.Graph, may_go: Callable[[ir.Node], bool]) -> tuple[int, int]:
    """Return how many nodes and how many weights nothing read."""
    nodes = 0
    for node in reversed(graph):
        if not any(map(is_used, node.outputs)) and may_go(node):
            remove_nodes(graph, [node])
            nodes += 1
    dead = [n for n, v in graph.initializers.items() if not is_used(v) and not v.is_graph_input()]
    for name in dead:
        del graph.initializers[name]
    return nodes, len(dead)


def remove_orphans(values: Iterable[ir.Value], may_go: Callable[[ir.Node], bool]) -> list[ir.Node]:
    """Remove the nodes and weights behind former operands that nothing reads any more.

    Return those nodes, each before the ones that it read from.
    """
    pending, removed = list(values), []
    while pending:
        value = pending.pop()
        node, graph = value.producer(), value.graph
        if graph is None or is_used(value):
            continue
        if node is None and value.is_initializer() and not value.is_graph_input():
            del graph.initializers[value.name or ""]
        elif node is not None and may_go(node) and not any(map(is_used, node.outputs)):
            pending.extend(operands(node))
            remove_nodes(graph, [node])
            removed.append(node)
    return removed


def remove_uncalled_functions(model: ir.Model, candidates: Iterable[ir.Function]) -> None:
    """Remove those of the candidates that no node of the model calls."""
    called = {node.op_identifier() for node in all_nodes(model)}
    for identifier in [function.identifier() for function in candidates]:
        if identifier not in called:
            del model.functions[identifier]


def _set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    """Replace one input. onnx-ir copies all in a Python loop, which is slow for thousands."""
    if len(node.inputs) < _MANY_INPUTS or node.device_configurations or not _has_private_names():
        node.replace_input_with(index, value)
        return
    inputs = list(node.inputs)
    old, inputs[index] = inputs[index], value
    node._inputs = tuple(inputs)
    if old is not None:
        old._remove_usage(node, index)
    if value is not None:
        value._add_usage(node, index)


def _has_private_names() -> bool:
    """Tell whether this release of onnx-ir still has what the short cut uses."""
    return all(hasattr(owner, name) for owner, name in _PRIVATE_NAMES)
