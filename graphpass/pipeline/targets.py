"""The targets, each with its default pipelines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphpass.backends.cpu.backend import CpuBackend
from graphpass.backends.cuda.backend import CudaBackend
from graphpass.passes.target import Target

_SIMPLIFY = "inline,simplify,shape-prop,custom"
# What comes after these has no gradient rules, and works on both halves.
_DIFFERENTIATE = (
    f"convert-opset{{version=18,at_least}},{_SIMPLIFY},cut-regions,differentiate,simplify"
)
# `simplify` has had to leave the nodes of float16 alone.
_WIDEN = "widen-float16,identities"
_UNREAD = "move-slices,fold,drop-padding"
_LAYERS = "join-lookups,move-transposes,narrow,pack-conv"
_OF_RUNTIME = "skip-norm,self-attention,multi-head,group-query,blockwise"
_FAMILIES = f"recurrence,attention,onnx-attention,rotary,pairs,lookup,{_OF_RUNTIME},pack-integer"
_FUSE = "recompose,simplify{compose=false},steer,fuse"
_LOWER = "insert-expands,lower,separate-dims"

CPU = Target(
    "cpu",
    f"{_SIMPLIFY},{_WIDEN},{_UNREAD},{_LAYERS},"
    f"decompose,hoist,batchmm,{_FAMILIES},pack-matmul,round-tables,{_FUSE},{_LOWER}",
    f"{_DIFFERENTIATE},pack-conv,decompose,batchmm,pack-matmul,{_FUSE},"
    "inline-regions,insert-expands,lower",
    CpuBackend(),
    has_kernels=True,
)
PORTABLE = Target(
    "portable",
    f"{_SIMPLIFY},{_UNREAD},float16,separate-dims",
    f"{_DIFFERENTIATE},decompose,batchmm,recompose,simplify,inline-regions",
    CpuBackend(),
    has_kernels=False,
    on_request=("drop-padding",),  # Many runtimes cannot take a shape that depends on data.
)
_CUDA_FUSE = "batchmm{min_side=3},recompose,simplify{compose=false},fuse"
CUDA = Target(
    "cuda",
    f"{_SIMPLIFY},{_UNREAD},decompose,hoist,{_CUDA_FUSE},{_LOWER}",
    f"{_DIFFERENTIATE},decompose,{_CUDA_FUSE},inline-regions,insert-expands,lower",
    CudaBackend(),
    has_kernels=True,
    on_request=("drop-padding",),  # A GPU would wait for the host to learn each shape.
)
TARGETS = {target.name: target for target in (CPU, CUDA, PORTABLE)}


def target_name(name: str | None, provider: str) -> str:
    """Without a name, the provider decides."""
    return name or ("cpu" if provider == "cpu" else "portable")


def target_for(name: str | None, provider: str = "cpu", arches: Sequence[str] = ()) -> Target:
    target = TARGETS[target_name(name, provider)]
    return replace(target, backend=target.backend.for_arches(arches))
