"""The CUDA back end as one object."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

import onnx_ir as ir

from graphpass.backends.cpu.backend import ARCH_NAMES, CpuBackend
from graphpass.backends.cpu.build import build_library
from graphpass.backends.cpu.descriptions import distinct
from graphpass.backends.cpu.isa import BASELINE
from graphpass.backends.cpu.ort.fusions import conv_constants, matmul_scales, quantization_borders
from graphpass.backends.cuda import nvrtc
from graphpass.backends.cuda.build import cuda_ops
from graphpass.backends.cuda.emit import emit_kernel
from graphpass.errors import InputError, suggestion
from graphpass.graph.constants import constant_derived
from graphpass.kernels.backend import FusionLimits, Kernels
from graphpass.libraries.platforms import Platform
from graphpass.ops.contrib import contrib_op
from graphpass.ops.standard import standard_op
from graphpass.shapes.analysis import Facts

DEFAULT_GPUS = ("sm_75", "sm_80", "sm_90", "sm_100", "sm_120")
"""Each also serves the later ones of its generation. PTX serves all others."""


@dataclass(frozen=True)
class CudaBackend:
    """Implements `Backend` with kernels that onnxruntime's CUDA provider calls as custom ops.

    A registered op hides its function on every provider, so the library has CPU kernels too.
    """

    gpus: tuple[str, ...] = DEFAULT_GPUS
    cpu: CpuBackend = CpuBackend()  # noqa: RUF009 (it is frozen)

    provider = "cuda"
    platforms = ()
    version = f"cuda 1, cpu {CpuBackend.version}"
    # These are estimates: a launch costs what many elements do, and a thread has few registers.
    limits = FusionLimits(max_reads=64, min_row=2, small_map=2**20, takes_float16=True)
    rough_primitives = MappingProxyType[str, str]({})

    @property
    def features(self) -> frozenset[str]:
        return self.cpu.features

    def for_arches(self, names: Sequence[str]) -> CudaBackend:
        gpus = {name for name in names if name not in ARCH_NAMES}
        known = nvrtc.known_architectures() if gpus else []
        if unknown := gpus.difference(known):
            hint = suggestion(min(unknown), [*known, *ARCH_NAMES])
            raise InputError(f"there is no instruction set {min(unknown)!r}. {hint}")
        cpu = self.cpu.for_arches([name for name in names if name in ARCH_NAMES])
        return CudaBackend(tuple(sorted(gpus, key=_capability)) or DEFAULT_GPUS, cpu)

    def for_platforms(self, names: Sequence[str]) -> CudaBackend:
        raise InputError("--platform is for the target cpu")

    def left_to_runtime(self, graph: ir.Graph, facts: Facts) -> set[ir.Node]:
        """Return the nodes that the provider folds into a product, or has to see by a QDQ op."""
        precomputed = constant_derived(graph)
        claimed: set[ir.Node] = set()
        for node in graph:
            claimed.update(quantization_borders(node))
            if contrib_op(node):  # The provider has a fused kernel for each.
                claimed.add(node)
            elif standard_op(node) == "Conv":
                claimed.update(conv_constants(node, precomputed))
            elif standard_op(node) == "MatMul":
                claimed.update(matmul_scales(node))
        return claimed

    def source(self, kernels: Kernels) -> str:
        return "\n".join(map(emit_kernel, distinct(kernels)))

    def build(
        self, kernels: Kernels, path: Path, domains: Sequence[str], system: Platform | None
    ) -> list[str]:
        if anchored := next((k for k in kernels.values() if k.anchor is not None), None):
            raise InputError(
                f"the target cuda has no {anchored.family} kernels. Leave out the pass for them"
            )
        ptx = f"compute_{_capability(self.gpus[0])}"
        on_gpu = cuda_ops(kernels, [*reversed(self.gpus), ptx])
        # On a CPU that it has no kernels for, the library could not register those of the GPU.
        arches = self.cpu.arches_on(None)
        if arches[-1].name != BASELINE.name:
            arches.append(BASELINE)
        return [*self.gpus, *build_library(kernels, path, arches, [on_gpu], domains=domains)]

    def finish(self, model: ir.Model) -> None:
        self.cpu.finish(model)


def _capability(gpu: str) -> int:
    return int(gpu.removeprefix("sm_"))
