"""The passes and the driver know a back end only through this interface."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

import onnx_ir as ir

from graphpass.errors import GraphpassError
from graphpass.kernels.loop import Kernel
from graphpass.libraries.platforms import Platform
from graphpass.shapes.analysis import Facts

Kernels: TypeAlias = Mapping[str, Kernel]
"""Each is by the name of the function that it stands in for, which may have its domain first."""

NATIVE = "native"
"""This name stands for the best instruction set of the machine that builds."""


class CompilerError(GraphpassError):
    """The library cannot be built."""


class NoCompilerError(CompilerError):
    """There is no compiler that can compile anything."""


@dataclass(frozen=True, kw_only=True)
class FusionLimits:
    """The sizes and the types at which a group stops paying."""

    max_reads: int
    """A group's nodes have at most this many operands in all."""
    min_row: int
    """A reduction over a shorter row is left to the runtime."""
    small_map: int
    """Up to this size, running a node costs more than repeating its work for every element."""
    takes_float16: bool = False


class Backend(Protocol):
    """Decides what gets a kernel on one kind of hardware, and turns the kernels into a library."""

    @property
    def provider(self) -> str:
        """The execution provider that the kernels are made for."""

    @property
    def version(self) -> int | str:
        """The version of the hand-written half, which goes into the name of every kernel."""

    @property
    def limits(self) -> FusionLimits: ...

    @property
    def rough_primitives(self) -> Mapping[str, str]:
        """For some primitives, a faster one of about five digits, for a model with a budget."""

    @property
    def features(self) -> frozenset[str]:
        """The features that any of the processors that it builds for may have."""

    @property
    def platforms(self) -> Sequence[Platform]:
        """The systems that it builds a library for. With none, it builds for this machine."""

    def for_platforms(self, names: Sequence[str]) -> Backend: ...

    def for_arches(self, names: Sequence[str]) -> Backend:
        """Return a back end for these instruction sets, or with none, for the usual ones."""

    def left_to_runtime(self, graph: ir.Graph, facts: Facts) -> set[ir.Node]:
        """Return the nodes that the provider fuses better itself."""

    def source(self, kernels: Kernels) -> str:
        """Print the generated half of the library."""

    def build(
        self, kernels: Kernels, path: Path, domains: Sequence[str], system: Platform | None
    ) -> list[str]:
        """Write the library and name its instruction sets, or raise `CompilerError`.

        `domains` are those of the models that it serves. With no system, it is for this machine.
        """

    def finish(self, model: ir.Model) -> None:
        """Ready a model with kernels for being written. No pass may run after this."""
