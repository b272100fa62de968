"""The dce pass."""

from __future__ import annotations

from dataclasses import dataclass

from graphpass.graph.edit import remove_nodes
from graphpass.graph.walk import is_used
from graphpass.ops.purity import is_removable
from graphpass.passes.base import Context, Pass


@dataclass(frozen=True)
class DeadCode(Pass):
    """Remove the nodes and weights that no output depends on."""

    def run(self, context: Context) -> None:
        # Inner graphs go first, because what dies in them may be all that reads an outer value.
        for scope in reversed(list(context.scopes())):
            graph = scope.graph
            for node in reversed(graph):
                if not any(map(is_used, node.outputs)) and is_removable(node):
                    remove_nodes(graph, [node])
                    context.count("dead nodes")
            for name, value in list(graph.initializers.items()):
                if not is_used(value) and not value.is_graph_input():
                    del graph.initializers[name]
                    context.count("dead weights")
