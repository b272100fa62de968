"""An instruction set is a set of features, and a kernel names the features that it can work with.

A library has its kernels once for each instruction set, and registers those whose needs the CPU
meets. In place of the others, onnxruntime runs the function bodies.
"""

from __future__ import annotations

import enum
from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeAlias


class Feature(enum.StrEnum):
    """The value is the compiler's macro. `csrc/isa/features.h` asks the CPU for each, by name."""

    AVX2 = "__AVX2__"
    AVX512 = "__AVX512F__"
    VNNI = "__AVX512VNNI__"
    NEON = "__ARM_NEON"
    DOTPROD = "__ARM_FEATURE_DOTPROD"


Needs: TypeAlias = tuple[Feature, ...]
"""Any one of the features is enough. Every CPU meets the empty tuple."""

VECTORS: Needs = (Feature.AVX2, Feature.NEON)
"""These have fused multiply-adds, and products of int16 that add up in 32 bits."""
BYTE_PAIRS: Needs = (Feature.AVX2, Feature.DOTPROD)
"""These multiply bytes faster than floats, if two products add up within 16 bits."""
BYTE_DOT: Needs = (Feature.VNNI, Feature.DOTPROD)
"""These add up four products of any bytes in one instruction."""


def meets(features: Collection[str], needs: Collection[str]) -> bool:
    return not needs or any(feature in features for feature in needs)


def in_words(needs: Needs) -> str:
    return " or ".join(feature.name for feature in needs)


@dataclass(frozen=True, eq=False)
class Arch:
    """An instruction set that a library can be compiled for."""

    name: str
    features: tuple[Feature, ...] = ()
    """The kernels load only on a CPU that has all of these."""
    optional: tuple[Feature, ...] = ()
    """The kernels use these where the CPU has them."""
    switches: tuple[str, ...] = ()

    @property
    def flags(self) -> list[str]:
        return [f"-DGP_ARCH={self.name}", *(f"-m{switch}" for switch in self.switches)]

    def may_meet(self, needs: Collection[str]) -> bool:
        return meets(self.features + self.optional, needs)


AVX2 = Arch("avx2", (Feature.AVX2,), switches=("avx2", "fma", "f16c"))
AVX512 = Arch(
    "avx512",
    (Feature.AVX2, Feature.AVX512),
    optional=(Feature.VNNI,),
    switches=(*AVX2.switches, "avx512f", "avx512vl", "avx512bw", "avx512dq"),
)
BASELINE = Arch("baseline")
"""What every CPU of the compiler's target has, such as SSE2 on x86-64."""
NEON = Arch("baseline", (Feature.NEON,), optional=(Feature.DOTPROD,))
"""The baseline of 64-bit Arm."""

ARCHES = {arch.name: arch for arch in (AVX512, AVX2, BASELINE)}
"""`--arch` chooses among these on x86-64. The fastest comes first."""
X64_DEFAULT = (AVX512, AVX2)
"""Without AVX2, onnxruntime's own kernels are likely to be the faster."""


def best_arch(macros: Collection[str]) -> Arch:
    """Return the fastest instruction set for a compiler that defines these macros."""
    if "__aarch64__" in macros:
        return NEON
    return next(a for a in ARCHES.values() if all(f"__{s.upper()}__" in macros for s in a.switches))
