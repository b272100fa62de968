"""This pass writes the results of shape analysis into the model."""

from __future__ import annotations

from dataclasses import dataclass

from graphpass.passes.base import Context, Pass
from graphpass.shapes.annotate import annotate


@dataclass(frozen=True)
class ShapeProp(Pass):
    """Derive each value's type and shape from the inputs, and record what is certain.

    Before:  t = Transpose(x), where x is float[n,3]
    After:   the same, and value_info says that t is float[3,n]
    """

    def run(self, context: Context) -> None:
        context.facts.refresh()
        context.count("values annotated", annotate(context.model, context.facts))
