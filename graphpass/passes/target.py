"""What a model is optimized for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    pipeline: str
    """The passes that run unless others are asked for."""
    has_kernels: bool
    lanes: int = 16
    """The floats in a vector, which onnxruntime's blocked image layout follows too."""


CPU = Target(
    "cpu",
    "inline,simplify,shape-prop,custom,decompose,hoist,batchmm,attention,pack-matmul,pack-conv,"
    "recompose,simplify{compose=false},steer,fuse,insert-expands,lower",
    has_kernels=True,
)
PORTABLE = Target("portable", "inline,simplify,shape-prop,custom", has_kernels=False)

TARGETS = {target.name: target for target in (CPU, PORTABLE)}
