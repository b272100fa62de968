"""These functions traverse nested graphs."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import TypeVar

import onnx_ir as ir

_T = TypeVar("_T")
_GRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the bodies and branches that a node holds directly."""
    found: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.type in _GRAPH_TYPES and not attribute.is_ref():
            found += [body] if isinstance(body := attribute.value, ir.Graph) else body
    return found


def nested_graphs(root: ir.Graph) -> Iterator[ir.Graph]:
    """Yield `root` and every graph inside it, outermost first.

    A graph's children are looked up after it is yielded, so the caller may edit it.
    """
    pending = [root]
    while pending:
        graph = pending.pop()
        yield graph
        pending.extend(reversed([child for node in graph for child in subgraphs(node)]))


def nested_nodes(*roots: ir.Graph) -> Iterator[ir.Node]:
    """Yield the nodes of these graphs, and of every graph inside them."""
    return (node for root in roots for graph in nested_graphs(root) for node in graph)


def root_graphs(model: ir.Model) -> list[ir.Graph]:
    """Return the main graph and the body of each local function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    for root in root_graphs(model):
        yield from nested_graphs(root)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    return nested_nodes(*root_graphs(model))


def defined_values(graph: ir.Graph) -> list[ir.Value]:
    """Return the inputs, initializers and node outputs of one graph."""
    outputs = (output for node in graph for output in node.outputs)
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *outputs]))


def dependencies(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, and the outer values that its subgraphs read."""
    values = [value for value in node.inputs if value is not None]
    for body in subgraphs(node):
        graphs = list(nested_graphs(body))
        local = {value for graph in graphs for value in defined_values(graph)}
        reads = (value for graph in graphs for inner in graph for value in inner.inputs)
        values.extend(value for value in reads if value is not None and value not in local)
    return values


def dependents(nodes: Iterable[ir.Node], sources: Iterable[ir.Value]) -> set[ir.Value]:
    """Return the sources, and the results of these sorted nodes that depend on one."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(dependencies(node)):
            found.update(node.outputs)
    return found


def reachable(starts: Iterable[_T], neighbours: Callable[[_T], Iterable[_T]]) -> list[_T]:
    """Return the starts and all that they lead to, each once and the nearest first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for item in found:
        new = [other for other in dict.fromkeys(neighbours(item)) if other not in seen]
        seen.update(new)
        found += new
    return found


def use_count(value: ir.Value) -> int:
    # `uses()` copies them all, which is quadratic over the readers of a widely shared value.
    return len(getattr(value, "_uses", None) or value.uses())


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or use_count(value) > 0


def sole_user(value: ir.Value) -> ir.Node | None:
    """Return the node that reads `value`, if it is read once and only in its own graph."""
    if use_count(value) != 1 or value.is_graph_output():
        return None
    (user,) = users(value)
    return user if user.graph is value.graph else None


def operands(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, less the omitted optional ones."""
    return [value for value in node.inputs if value is not None]


def operand(node: ir.Node, index: int) -> ir.Value:
    """Return an input that the op requires."""
    value = node.inputs[index]
    assert value is not None, f"{node.op_type} lacks input {index}"
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def flattened(node: ir.Node, is_inner: Callable[[ir.Value], bool]) -> list[ir.Value]:
    """Return the operands in order, with each inner one replaced by its own node's operands."""
    leaves, pending = [], operands(node)[::-1]
    while pending:
        value = pending.pop()
        if (inner := value.producer()) is not None and is_inner(value):
            pending.extend(operands(inner)[::-1])
        else:
            leaves.append(value)
    return leaves


def first_sources(value: ir.Value | None) -> Iterator[ir.Node]:
    """Yield the node of a value, then that of its first operand, and so on."""
    while value is not None and (node := value.producer()) is not None:
        yield node
        value = optional_operand(node, 0)


def users(value: ir.Value) -> list[ir.Node]:
    return [use.node for use in value.uses()]


def is_read_only_by(node: ir.Node, readers: Container[ir.Node]) -> bool:
    """Tell whether no result of `node` goes anywhere but to `readers`."""
    return all(
        not value.is_graph_output() and all(user in readers for user in users(value))
        for value in node.outputs
    )


def escaping_values(region: Sequence[ir.Node]) -> list[ir.Value]:
    """Return the results of some nodes that others read."""
    members = {*region, *nested_nodes(*(body for node in region for body in subgraphs(node)))}
    return [
        value
        for node in region
        for value in node.outputs
        if value.is_graph_output() or not members.issuperset(users(value))
    ]
