"""The table of kernel families. docs/extending.md says how to add one."""

from __future__ import annotations

from graphpass.backends.cpu.families.attention import FuseAttention
from graphpass.backends.cpu.families.conv import PackConv
from graphpass.backends.cpu.families.matmul import PackMatMul
from graphpass.backends.cpu.families.recurrence import FuseRecurrence
from graphpass.backends.cpu.family import Family

_EPILOGUE, _GEMM = "loops/epilogue.c", "gemm/gemm.c"
_REGION_PARTS = ("dense", "depthwise", "map", "moves", "pool", "resize")

FAMILIES = {
    # `fuse` finds these two. They have no anchor, and differ only in their generated half.
    "pointwise": Family("pointwise"),
    "rows": Family("pointwise"),
    "attention": Family("attention", {"attention": FuseAttention}, (_GEMM,)),
    "recurrence": Family("recurrence", {"recurrence": FuseRecurrence}, (_GEMM,)),
    "matmul": Family("matmul", {"pack-matmul": PackMatMul}, (_EPILOGUE, _GEMM)),
    "conv": Family("conv", {"pack-conv": PackConv}, (_EPILOGUE, _GEMM)),
    # pack-conv finds these too, so that its options hold for every convolution.
    "region": Family("region", {}, (_GEMM,), _REGION_PARTS),
}

FAMILY_PASSES = {name: kind for family in FAMILIES.values() for name, kind in family.passes.items()}
