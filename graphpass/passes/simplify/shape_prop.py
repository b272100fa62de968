"""The shape-prop pass."""

from __future__ import annotations

from dataclasses import dataclass

from graphpass.passes.base import Context, Pass
from graphpass.shapes.annotate import annotate


@dataclass(frozen=True)
class ShapeProp(Pass):
    """Derive each value's type and shape from the inputs, and record what is certain."""

    def run(self, context: Context) -> None:
        context.facts.refresh()
        context.count("values annotated", annotate(context.model, context.facts))
