"""Finding out which branches of a model's Ifs some inputs take."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.graph.walk import operand
from graphpass.ops.standard import standard_op
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.verify.fragments import Cutter


class Branches:
    """These are the branches of the main graph."""

    def __init__(self, model: ir.Model, setup: SessionSetup) -> None:
        conditions = (operand(node, 0) for node in model.graph if standard_op(node) == "If")
        names = dict.fromkeys(value.name or "" for value in conditions if value.producer())
        self._fragment, self._setup = Cutter(model).fragment(names, ()), replace(setup, threads=1)
        self.untaken = {(name, side) for name in names for side in (False, True)}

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
