"""A scope is a graph together with what governs the nodes in it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphpass.graph.names import Names
from graphpass.graph.walk import nested_graphs

GROUP_DOMAIN = "graphpass"
"""The functions that hold fusion groups are in this domain, and so are their kernels."""
REGION_DOMAIN = "graphpass.region"
"""The forward and backward functions of regions are in this domain. Each is called once."""


@dataclass(frozen=True)
class Scope:
    """The main graph, a function body, or a branch or loop body inside either."""

    graph: ir.Graph
    opset_imports: dict[str, int]
    in_function: bool
    names: Names

    @property
    def opset(self) -> int:
        return self.opset_imports.get("", 0)

    def around(self, node: ir.Node) -> Scope:
        """Return the scope of a node that lies in this one, or in a graph nested in it."""
        assert isinstance(node.graph, ir.Graph)
        return replace(self, graph=node.graph)


def function_scope(function: ir.Function, names: Names) -> Scope:
    return Scope(function.graph, function.opset_imports, True, names)


def scopes(model: ir.Model, names: Names) -> Iterator[Scope]:
    """Yield every graph that passes may edit: all but the bodies of fusion groups."""
    roots = [Scope(model.graph, model.opset_imports, False, names)]
    roots += [
        function_scope(function, names)
        for function in model.functions.values()
        if function.domain != GROUP_DOMAIN
    ]
    for root in roots:
        for graph in nested_graphs(root.graph):
            yield Scope(graph, root.opset_imports, root.in_function, names)
