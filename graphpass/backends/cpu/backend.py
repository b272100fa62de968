"""The CPU back end as one object."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import onnx_ir as ir

from graphpass.backends.cpu.build import build_library
from graphpass.backends.cpu.emit import emit_library
from graphpass.backends.cpu.ort.fusions import fused_by_runtime
from graphpass.backends.cpu.ort.stagger import stagger_unpacking
from graphpass.backends.cpu.toolchain import (
    ARCHES,
    AVX2,
    AVX512,
    BASELINE,
    Arch,
    cross_compiler,
    host_arch,
)
from graphpass.errors import InputError, suggestion
from graphpass.kernels.backend import FusionLimits
from graphpass.kernels.loop import Kernel
from graphpass.kernels.support import why_unsupported
from graphpass.libraries.platforms import PLATFORMS, Platform
from graphpass.shapes.analysis import Facts

_T = TypeVar("_T")


@dataclass(frozen=True)
class CpuBackend:
    """Implements `Backend` with C that onnxruntime's CPU provider calls as custom ops."""

    arches: tuple[Arch, ...] = ()
    """With none, it builds for this machine, or for each platform's usual ones."""
    platforms: tuple[Platform, ...] = ()
    """The model has to suit all of them. With none, it is for this machine."""

    provider = "cpu"
    # Raise it when a kernel would give other results for the same description and weights.
    version = 3
    # `max_reads` bounds compile time, and the arrays that the C keeps on the stack.
    limits = FusionLimits(max_reads=256, min_row=2, small_map=4096)

    @functools.cached_property
    def lanes(self) -> int:
        return min(arch.lanes for arches in self._arches_by_platform() for arch in arches)

    @property
    def gains_by_narrow_products(self) -> bool:
        return all(AVX2 in arches or AVX512 in arches for arches in self._arches_by_platform())

    def for_arches(self, names: Sequence[str]) -> CpuBackend:
        return CpuBackend(_named(names, ARCHES, "instruction set"))

    def for_platforms(self, names: Sequence[str]) -> CpuBackend:
        platforms = _named(names, PLATFORMS, "platform")
        for system in platforms:
            cross_compiler(system)  # Without zig, it fails before the work.
        return replace(self, platforms=platforms)

    def _arches_by_platform(self) -> list[Sequence[Arch]]:
        return [self._arches_on(each) for each in self.platforms] or [self.arches or [host_arch()]]

    def _arches_on(self, system: Platform) -> Sequence[Arch]:
        """On an x86-64 without AVX2, onnxruntime's own kernels are likely to be the faster."""
        return (self.arches or (AVX512, AVX2)) if system.is_x64 else (BASELINE,)

    def why_unsupported(self, node: ir.Node, facts: Facts, opset: int) -> str | None:
        return why_unsupported(node, facts, opset)  # the C has every primitive of the kernel IR

    def left_to_runtime(self, graph: ir.Graph, facts: Facts) -> set[ir.Node]:
        return fused_by_runtime(graph, facts)

    def source(self, kernels: Mapping[str, Kernel]) -> str:
        return emit_library(kernels)

    def build(
        self,
        kernels: Mapping[str, Kernel],
        path: Path,
        domains: Sequence[str] = (),
        system: Platform | None = None,
    ) -> list[str]:
        arches = self.arches if system is None else self._arches_on(system)
        return [
            a.name for a in build_library(kernels, path, arches, system=system, domains=domains)
        ]

    def finish(self, model: ir.Model) -> None:
        stagger_unpacking(model)


def _named(names: Sequence[str], known: Mapping[str, _T], kind: str) -> tuple[_T, ...]:
    for name in names:
        if name not in known:
            raise InputError(f"there is no {kind} {name!r}. {suggestion(name, known)}")
    return tuple(known[name] for name in dict.fromkeys(names))
