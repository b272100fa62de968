"""The CPU back end as one object."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType

import onnx_ir as ir

from graphpass.backends.cpu.build import build_library
from graphpass.backends.cpu.emit import emit_library
from graphpass.backends.cpu.isa import ARCHES, NEON, X64_DEFAULT, Arch, best_arch
from graphpass.backends.cpu.ort.fusions import fused_by_runtime
from graphpass.backends.cpu.ort.stagger import stagger_unpacking
from graphpass.backends.cpu.toolchain import cross_compiler, host_arch, native_macros
from graphpass.errors import InputError, suggestion
from graphpass.kernels.backend import NATIVE, FusionLimits, Kernels
from graphpass.libraries.platforms import PLATFORMS, Platform
from graphpass.shapes.analysis import Facts

ARCH_NAMES = (*ARCHES, NATIVE)


@dataclass(frozen=True)
class CpuBackend:
    """Implements `Backend` with C that onnxruntime's CPU provider calls as custom ops."""

    arches: tuple[str, ...] = ()
    """These name the instruction sets for x86-64. With none, a library has the usual ones."""
    platforms: tuple[Platform, ...] = ()
    """An op gets a kernel if any of these gains. With none, the library is for this machine."""

    provider = "cpu"
    # Raise it when a kernel would give other results for the same description and weights.
    version = 4
    # `max_reads` bounds compile time, and the arrays that the C keeps on the stack.
    limits = FusionLimits(max_reads=256, min_row=2, small_map=4096)
    rough_primitives = MappingProxyType({p: f"rough_{p}" for p in ("erf_plus_one", "sigmoid")})

    @functools.cached_property
    def features(self) -> frozenset[str]:
        arches = [arch for system in self.platforms or [None] for arch in self.arches_on(system)]
        return frozenset(each for arch in arches for each in arch.features + arch.optional)

    def for_arches(self, names: Sequence[str]) -> CpuBackend:
        names = names or os.environ.get("GRAPHPASS_ARCH", "").replace(",", " ").split()
        return CpuBackend(_known(names, ARCH_NAMES, "instruction set"))

    def for_platforms(self, names: Sequence[str]) -> CpuBackend:
        platforms = tuple(PLATFORMS[name] for name in _known(names, PLATFORMS, "platform"))
        for system in platforms:
            cross_compiler(system)  # Without zig, it fails before the work.
        return replace(self, platforms=platforms)

    def arches_on(self, system: Platform | None) -> list[Arch]:
        """Return the instruction sets of a platform's library, or of this machine's.

        Only x86-64 has several to choose from.
        """
        usual = set(X64_DEFAULT)
        if system is None:
            if "__x86_64__" not in (macros := native_macros()):
                return [best_arch(macros)]
            usual.add(best_arch(macros))
        elif not system.is_x64:
            return [NEON]
        names = {host_arch().name if name == NATIVE else name for name in self.arches}
        chosen = {ARCHES[name] for name in names} or usual
        return [arch for arch in ARCHES.values() if arch in chosen]

    def left_to_runtime(self, graph: ir.Graph, facts: Facts) -> set[ir.Node]:
        return fused_by_runtime(graph, facts)

    def source(self, kernels: Kernels) -> str:
        return emit_library(kernels)

    def build(
        self, kernels: Kernels, path: Path, domains: Sequence[str], system: Platform | None
    ) -> list[str]:
        return build_library(kernels, path, self.arches_on(system), system=system, domains=domains)

    def finish(self, model: ir.Model) -> None:
        stagger_unpacking(model)


def _known(names: Sequence[str], known: Collection[str], kind: str) -> tuple[str, ...]:
    for name in names:
        if name not in known:
            raise InputError(f"there is no {kind} {name!r}. {suggestion(name, known)}")
    return tuple(dict.fromkeys(names))
