"""This module copies a function body or a branch into the place of a node.

onnx-ir's inliner takes functions only, and refuses one that imports another opset.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.edit import remove_nodes, replace_value
from graphpass.graph.layers import Layers, layers_in_call, layers_of, set_layers
from graphpass.graph.names import Names, bound_by_name
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_used, nested_graphs, nested_nodes


def inline_call(scope: Scope, call: ir.Node, function: ir.Function) -> list[ir.Node]:
    """Return the nodes that take its place."""
    defaults = {name: a for name, a in function.attributes.items() if a.value is not None}
    for domain, version in function.opset_imports.items():
        scope.opset_imports.setdefault(domain, version)
    attributes = {**defaults, **call.attributes}
    layers = layers_in_call(call, nested_nodes(function.graph))
    return _inline(call, function.graph, call.inputs, _Copier(scope, attributes, layers))


def inline_branch(scope: Scope, node: ir.Node, branch: ir.Graph) -> None:
    _inline(node, branch, (), _Copier(scope, None, layers_of))


def _inline(
    node: ir.Node, body: ir.Graph, arguments: Sequence[ir.Value | None], copier: _Copier
) -> list[ir.Node]:
    scope = copier.scope
    for index, parameter in enumerate(body.inputs):
        copier.values[parameter] = arguments[index] if index < len(arguments) else None
    builder = Builder(scope, before=node)
    for weight in body.initializers.values():
        assert weight.const_value is not None
        copier.values[weight] = builder.constant(weight.const_value)
    for inner in body:
        copy = copier.node(inner)
        builder.insert(copy, layers_of(copy))
    for old, result in zip(node.outputs, body.outputs, strict=False):
        new = copier.values.get(result, result)
        if new is not None and is_used(old):
            replace_value(scope, old, new)
    remove_nodes(scope.graph, [node])
    return builder.created


class _Copier:
    """A copier gives nodes fresh names. `attributes` binds references, and None leaves them."""

    def __init__(
        self,
        scope: Scope,
        attributes: Mapping[str, ir.Attr] | None,
        layers: Callable[[ir.Node], Layers],
    ) -> None:
        self.values: dict[ir.Value, ir.Value | None] = {}
        self.scope, self._names = scope, scope.names
        self._attributes, self._layers = attributes, layers

    def node(self, node: ir.Node) -> ir.Node:
        attributes = (self._attribute(attribute) for attribute in node.attributes.values())
        copy = ir.Node(
            node.domain,
            node.op_type,
            [None if value is None else self.values.get(value, value) for value in node.inputs],
            [attribute for attribute in attributes if attribute is not None],
            overload=node.overload,
            outputs=[self._define(output) for output in node.outputs],
            name=self._names.fresh(node.op_type),
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )
        copy.meta.update(node.meta)
        set_layers(copy, self._layers(node))
        for old, new in zip(bound_by_name(node), bound_by_name(copy), strict=False):
            new.name = old.name
        return copy

    def _define(self, value: ir.Value) -> ir.Value:
        copy = ir.Value(
            name=self._names.fresh(value.name) if value.name else "",
            type=value.type,
            shape=value.shape,
            const_value=value.const_value if value.is_initializer() else None,
        )
        self.values[value] = copy
        return copy

    def _attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        if attribute.ref_attr_name is not None:
            if self._attributes is None:
                return attribute
            bound = self._attributes.get(attribute.ref_attr_name)
            if bound is None:
                return None
            if bound.type == ir.AttributeType.GRAPH and not bound.is_ref():
                # The graph belongs to the caller, whose references this call does not bind.
                caller, self._attributes = self._attributes, None
                graph = self._graph(bound.as_graph())
                self._attributes = caller
                return ir.AttrGraph(attribute.name, graph)
            return ir.Attr(attribute.name, bound.type, bound.value, bound.ref_attr_name)
        if attribute.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(attribute.name, self._graph(attribute.as_graph()))
        if attribute.type == ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(attribute.name, [self._graph(g) for g in attribute.as_graphs()])
        return attribute

    def _graph(self, graph: ir.Graph) -> ir.Graph:
        sources = dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        copies = {value: self._define(value) for value in sources}
        nodes = [self.node(node) for node in graph]
        return ir.Graph(
            [copies[value] for value in graph.inputs],
            [self.values.get(value) or value for value in graph.outputs],
            nodes=nodes,
            initializers=[copies[value] for value in graph.initializers.values()],
            name=graph.name,
            doc_string=graph.doc_string,
        )


def inline_functions(
    model: ir.Model, names: Names, wanted: Mapping[ir.OperatorIdentifier, ir.Function]
) -> dict[ir.Node, list[ir.Node]]:
    """Replace each call of these in the main graph with its body, unless that has another opset.

    Return the nodes that took the place of each call.
    """
    replaced = {}
    opset = model.opset_imports.get("")
    functions = {
        name: function
        for name, function in wanted.items()
        if function.opset_imports.get("", opset) == opset
    }
    for graph in nested_graphs(model.graph):
        scope = Scope(graph, model.opset_imports, False, names)
        while calls := [node for node in graph if node.op_identifier() in functions]:
            for call in calls:
                replaced[call] = inline_call(scope, call, functions[call.op_identifier()])
    return replaced
