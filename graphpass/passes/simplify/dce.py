"""This pass eliminates dead code.

onnx-ir's own pass also removes ops of unknown domains, which may have side effects.
"""

from __future__ import annotations

from dataclasses import dataclass

from graphpass.graph.edit import remove_dead_code
from graphpass.ops.purity import is_removable
from graphpass.passes.base import Context, Pass


@dataclass(frozen=True)
class DeadCode(Pass):
    """Remove the nodes and weights that no output depends on.

    Before:  unused = Exp(x); y = Relu(x)
    After:   y = Relu(x)
    """

    def run(self, context: Context) -> None:
        # Inner graphs go first, because what dies in them may be all that reads an outer value.
        for scope in reversed(list(context.scopes())):
            nodes, weights = remove_dead_code(scope.graph, is_removable)
            context.count("dead nodes", nodes)
            context.count("dead weights", weights)
