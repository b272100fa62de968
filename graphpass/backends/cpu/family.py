"""A kernel family is an anchor with its pass, a C unit, and a row in `families/table.py`."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from graphpass.graph.scope import Scope
from graphpass.ops import versions
from graphpass.passes.base import Context, Pass


@dataclass(frozen=True)
class Family:
    """A family's C is the unit `csrc/UNIT/UNIT.c`.

    Its header declares the function `gp_run_UNIT` and, if the family has an anchor, the struct
    `gp_UNIT_parameters` with a member for each of the anchor's parameters.
    """

    unit: str
    passes: Mapping[str, type[Pass]] = field(default_factory=dict)
    """These find its ops in a graph. They go by these names in a pipeline."""
    shared_units: tuple[str, ...] = ()
    """It calls into these files of `csrc`, which other families use too."""
    parts: tuple[str, ...] = ()
    """These units lie beside its own, and are compiled with it."""

    @property
    def header(self) -> str:
        return f"{self.unit}/{self.unit}.h"

    @property
    def sources(self) -> tuple[str, ...]:
        own = (f"{self.unit}/{name}.c" for name in (self.unit, *self.parts))
        return (*own, *self.shared_units)


@dataclass(frozen=True)
class Structs:
    """As a parameter of an anchor, it becomes a list of C structs with these members."""

    type_name: str
    items: Sequence[dict[str, object]]


class AnchorPass(Pass):
    """A pass that turns ops into the anchors of one family, wherever a kernel can follow."""

    def alternatives(self) -> Sequence[Self | None]:
        return [None]  # onnxruntime's own kernel may win

    def run(self, context: Context) -> None:
        if not context.target.has_kernels:
            return
        for scope in context.scopes():
            if scope.opset >= versions.INTEGER_CONSTANTS:  # a body needs them to unpack weights
                self.run_on(context, scope)

    @abc.abstractmethod
    def run_on(self, context: Context, scope: Scope) -> None: ...
