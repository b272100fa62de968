"""The table of kernel families. docs/extending.md says how to add one."""

from __future__ import annotations

from graphpass.backends.cpu.families.attention import FuseAttention
from graphpass.backends.cpu.families.blockwise import FuseBlockwise
from graphpass.backends.cpu.families.conv import PackConv
from graphpass.backends.cpu.families.fused_attention import (
    FuseGroupQuery,
    FuseMultiHead,
    FuseSelfAttention,
)
from graphpass.backends.cpu.families.integer import PackInteger
from graphpass.backends.cpu.families.lookup import FuseLookup
from graphpass.backends.cpu.families.matmul import PackMatMul
from graphpass.backends.cpu.families.onnx_attention import FuseOnnxAttention
from graphpass.backends.cpu.families.pairs import FusePairs
from graphpass.backends.cpu.families.recurrence import FuseRecurrence
from graphpass.backends.cpu.families.rotary import FuseRotary
from graphpass.backends.cpu.families.skip_norm import FuseSkipNorm
from graphpass.backends.cpu.family import Family

_EPILOGUE = "loops/epilogue.c"
_PRODUCTS = ("product/driver.c", "product/float32.c")
"""A quantized product is compiled only for a library with a kernel that names it."""
_ATTEND = ("attention/attend.c", "product/int16.c", *_PRODUCTS)
_REGION_PARTS = ("dense", "depthwise", "map", "moves", "pool", "resize")

FAMILIES = {
    # `fuse` finds these two. They have no anchor, and differ only in their generated half.
    "pointwise": Family("pointwise"),
    "rows": Family("pointwise", {"skip-norm": FuseSkipNorm}),
    "attention": Family("attention", {"attention": FuseAttention}, _ATTEND),
    "onnxattention": Family("onnxattention", {"onnx-attention": FuseOnnxAttention}, _ATTEND),
    "rotary": Family("rotary", {"rotary": FuseRotary}),
    "lookup": Family("lookup", {"lookup": FuseLookup}),
    "pairs": Family("pairs", {"pairs": FusePairs}),
    "recurrence": Family("recurrence", {"recurrence": FuseRecurrence}, _PRODUCTS),
    "matmul": Family(
        "matmul", {"pack-matmul": PackMatMul}, (_EPILOGUE, "product/half.c", *_PRODUCTS)
    ),
    "conv": Family("conv", {"pack-conv": PackConv}, (_EPILOGUE, *_PRODUCTS)),
    "selfattention": Family(
        "selfattention", {"self-attention": FuseSelfAttention}, (_EPILOGUE, *_ATTEND)
    ),
    "multihead": Family("multihead", {"multi-head": FuseMultiHead}, _ATTEND),
    "groupquery": Family("groupquery", {"group-query": FuseGroupQuery}, _ATTEND),
    "blockwise": Family("blockwise", {"blockwise": FuseBlockwise}, (_EPILOGUE, *_PRODUCTS)),
    # pack-integer finds both.
    "intmatmul": Family("intmatmul", {"pack-integer": PackInteger}, (_EPILOGUE, *_PRODUCTS)),
    "intconv": Family("intconv", {}, (_EPILOGUE, *_PRODUCTS)),
    # pack-conv finds these too, so that its options hold for every convolution.
    "region": Family("region", {}, _PRODUCTS, _REGION_PARTS),
}

FAMILY_PASSES = {name: kind for family in FAMILIES.values() for name, kind in family.passes.items()}
