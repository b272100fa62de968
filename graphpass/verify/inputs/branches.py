"""Finding out which branches of a model's Ifs some inputs take."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.graph.walk import operand
from graphpass.ops.standard import standard_op
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.verify.dataflow import varying_values
from graphpass.verify.fragments import Cutter


class Branches:
    """These are the branches of the main graph."""

    def __init__(self, model: ir.Model, setup: SessionSetup) -> None:
        conditions = (operand(node, 0) for node in model.graph if standard_op(node) == "If")
        names = dict.fromkeys(value.name or "" for value in conditions if value.producer())
        self._fragment, self._setup = Cutter(model).fragment(names, ()), replace(setup, threads=1)
        self.untaken = {(name, side) for name in names for side in (False, True)}
        self._graph = model.graph

    def take(self, feed: Feed) -> bool:
        """Return whether these inputs take a branch that no earlier ones did."""
        try:
            conditions = self._fragment.run(self._setup, feed) if self.untaken else {}
        except RunError:
            self.untaken.clear()
            return False
        new = self.untaken & {(name, bool(data.all())) for name, data in conditions.items()}
        self.untaken -= new
        return bool(new)

    def missed(self) -> list[str]:
        """Describe the untaken branches, but not those on shapes, of which exporters add many."""
        if not self.untaken:
            return []
        by_values = {value.name for value in varying_values(self._graph)}
        return [
            f"the {'then' if side else 'else'} branch of the If on {name!r}"
            for name, side in sorted(self.untaken)
            if name in by_values
        ]
