"""This module moves a region of a graph into a model-local function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import Array
from graphpass.graph.edit import remove_nodes, supersede
from graphpass.graph.scope import GROUP_DOMAIN, Scope, function_scope
from graphpass.graph.walk import escaping_values

_FUNCTIONS_IR_VERSION = 8


def new_function(
    model: ir.Model, caller: Scope, stem: str, domain: str = GROUP_DOMAIN
) -> ir.Function:
    """Add an empty function of one of our own domains to the model."""
    imports = {"": caller.opset, domain: 1}
    name = caller.names.fresh(stem)
    while (domain, name, "") in model.functions:
        name = caller.names.fresh(stem)
    body = ir.Graph([], [], nodes=[], opset_imports=imports)
    function = ir.Function(domain, name, graph=body, attributes=[])
    model.functions[function.identifier()] = function
    model.ir_version = max(model.ir_version, _FUNCTIONS_IR_VERSION)
    model.opset_imports[domain] = caller.opset_imports[domain] = 1
    return function


def outline(
    model: ir.Model,
    scope: Scope,
    region: Sequence[ir.Node],
    embedded: Mapping[tuple[ir.Node, int], Array | ir.TensorProtocol | None],
    stem: str = "group",
    domain: str = GROUP_DOMAIN,
) -> ir.Node:
    """Replace `region`, given in order, with a call to a new function, and return the call.

    `embedded[node, index]` is the constant that replaces an input in the body, if any does.
    The call takes the place of the last node, so the caller must sort the graph afterwards.
    """
    function = new_function(model, scope, stem, domain)
    body, builder = function.graph, Builder(function_scope(function, scope.names))

    inner: dict[ir.Value, ir.Value] = {}
    constants: dict[int, ir.Value] = {}
    arguments: list[ir.Value] = []

    def read(node: ir.Node, index: int) -> ir.Value | None:
        value = node.inputs[index]
        if value is None:
            return None
        if (array := embedded.get((node, index))) is not None:
            if id(array) not in constants:
                constants[id(array)] = builder.constant(array)
            return constants[id(array)]
        if value not in inner:
            inner[value] = ir.Value(name=f"in{len(arguments)}")
            body.inputs.append(inner[value])
            arguments.append(value)
        return inner[value]

    for node in region:
        copy = builder.like(node, [read(node, index) for index in range(len(node.inputs))])
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.name = old.name and new.name  # An optional result that is not asked for stays so.
        function.opset_imports.setdefault(node.domain, scope.opset_imports.get(node.domain, 1))
        # Equal groups need equal bodies, but errors name the nodes of a region.
        if domain != GROUP_DOMAIN:
            copy.name = node.name or node.outputs[0].name
        inner.update(zip(node.outputs, copy.outputs, strict=True))

    results = escaping_values(region)
    body.outputs.extend(inner[value] for value in results)
    call = ir.Node(domain, function.name, arguments, num_outputs=len(results))
    Builder(scope, before=region[-1], origins=region).insert(call)
    for old, new in zip(results, call.outputs, strict=True):
        supersede(scope, old, new)
    remove_nodes(scope.graph, region)
    return call
