"""The CPU back end as one object."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from graphpass.backends.cpu import cache
from graphpass.backends.cpu.build import build_library
from graphpass.backends.cpu.emit import emit_library
from graphpass.backends.cpu.ort.fusions import fused_by_runtime
from graphpass.backends.cpu.toolchain import ARCHES, AVX2, Arch, host_arch
from graphpass.errors import InputError, suggestion
from graphpass.kernels.backend import FusionLimits
from graphpass.kernels.loop import Kernel
from graphpass.kernels.support import why_unsupported
from graphpass.shapes.analysis import Facts


@dataclass(frozen=True)
class CpuBackend:
    """Implements `Backend` with C that onnxruntime's CPU provider calls as custom ops."""

    arches: tuple[Arch, ...] = ()
    """With none, it builds for this machine."""

    provider = "cpu"
    # Raise it when a kernel would give other results for the same description and weights.
    version = 2
    # `max_reads` bounds compile time, and the arrays that the C keeps on the stack.
    limits = FusionLimits(max_reads=256, min_row=2, small_map=4096)

    @functools.cached_property
    def lanes(self) -> int:
        return min(arch.lanes for arch in self.arches or [host_arch()])

    @property
    def gains_by_narrow_products(self) -> bool:
        return any(arch.lanes >= AVX2.lanes for arch in self.arches or [host_arch()])

    def for_arches(self, names: Sequence[str]) -> CpuBackend:
        for name in names:
            if name not in ARCHES:
                hint = suggestion(name, ARCHES)
                raise InputError(f"there is no instruction set {name!r}. {hint}")
        return CpuBackend(tuple(ARCHES[name] for name in names))

    def why_unsupported(self, node: ir.Node, facts: Facts, opset: int) -> str | None:
        return why_unsupported(node, facts, opset)  # the C has every primitive of the kernel IR

    def left_to_runtime(self, graph: ir.Graph, facts: Facts) -> set[ir.Node]:
        return fused_by_runtime(graph, facts)

    def source(self, kernels: Mapping[str, Kernel]) -> str:
        return emit_library(kernels)

    def build(self, kernels: Mapping[str, Kernel], path: Path) -> list[str]:
        return [arch.name for arch in build_library(kernels, path, self.arches)]

    def loadable(self, library: Path) -> Path:
        return cache.loadable(library)
