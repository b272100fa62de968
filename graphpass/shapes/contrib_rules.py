"""These are the shape rules for the ops of onnxruntime's own domain."""

from __future__ import annotations

import onnx_ir as ir

from graphpass.graph.walk import optional_operand
from graphpass.shapes import dims
from graphpass.shapes.compute_rules import product_shape
from graphpass.shapes.dims import Dim, Shape, symbol
from graphpass.shapes.fact import UNKNOWN, Fact, ShapeRule, Site, known, normalize_axis, require


def _same_as_input(site: Site) -> Fact:
    return site.result(site.input(0).shape)


def _skip_norm(site: Site) -> list[Fact]:
    return [_same_as_input(site), UNKNOWN, UNKNOWN, _same_as_input(site)]


def _embed_norm(site: Site) -> list[Fact]:
    ids, table = site.shape(0), site.shape(2)
    require(len(ids) == len(table) == 2)
    tokens = Fact(site.input(2).dtype, (*ids, table[1]))
    # One kind of mask index has an entry for each item, and a later one may have others.
    return [tokens, Fact(ir.DataType.INT32, (symbol(),)), tokens]


def _quotient(dividend: Dim, divisor: int) -> Dim:
    return dividend // divisor if isinstance(dividend, int) and divisor > 0 else symbol()


def _attention(site: Site) -> list[Fact]:
    x, weights = site.shape(0), site.shape(1)
    require(len(x) == 3 and len(weights) == 2)
    sizes = site.attribute("qkv_hidden_sizes")
    width = sizes[-1] if sizes else _quotient(weights[1], 3)
    return [site.result((*x[:2], width)), site.result(dims.symbols(5))]


def _multi_head_attention(site: Site) -> list[Fact]:
    query, value = site.shape(0), site.input(2).shape or ()
    require(len(query) in (3, 5))
    width = value[2] if len(value) == 3 else symbol()
    return [site.result((*query[:2], width)), *(site.result(dims.symbols(4)) for _ in range(2))]


def _group_query_attention(site: Site) -> list[Fact]:
    query, heads, shared = (
        site.shape(0),
        site.attribute("num_heads"),
        site.attribute("kv_num_heads"),
    )
    require(len(query) == 3 and bool(heads) and bool(shared))
    is_packed = optional_operand(site.node, 1) is None
    width = _quotient(query[2], heads + 2 * shared) * heads if is_packed else query[2]
    # A cache may be quantized, and then has the type of the past.
    caches = (
        Fact(site.input(index).dtype, (query[0], shared, symbol(), symbol())) for index in (3, 4)
    )
    return [site.result((*query[:2], width)), *caches]


def _fused_matmul(site: Site) -> Fact:
    require(not site.attribute("transBatchA", 0) and not site.attribute("transBatchB", 0))

    def side(index: int, flag: str) -> Shape:
        shape = site.shape(index)
        return (*shape[:-2], *shape[-2:][::-1]) if site.attribute(flag, 0) else shape

    return site.result(product_shape(side(0, "transA"), side(1, "transB")))


def _blockwise_matmul(site: Site) -> Fact:
    require(bool(site.shape(0)))
    return site.result((*site.shape(0)[:-1], known(site.attribute("N"))))


def _float_product(site: Site) -> Fact:
    return Fact(site.input(2).dtype, product_shape(site.shape(0), site.shape(1)))


def _blockwise_gather(site: Site) -> Fact:
    data, indices = site.input(0), site.shape(1)
    shape = site.shape(0)
    axis = normalize_axis(site.attribute("gather_axis", 0), len(shape))
    if data.dtype == ir.DataType.UINT8:  # Each byte holds several items.
        require(axis < len(shape) - 1 and site.attribute("bits", 4) in (2, 4, 8))
        shape = (*shape[:-1], shape[-1] * (8 // site.attribute("bits", 4)))
    return Fact(site.input(2).dtype, (*shape[:axis], *indices, *shape[axis + 1 :]))


def _quantized_binary(site: Site) -> Fact:
    return site.result(dims.broadcast([site.shape(0), site.shape(3)]))


def _quantized_where(site: Site) -> Fact:
    return Fact(site.input(1).dtype, dims.broadcast(site.shape(index) for index in (0, 1, 4)))


def _quantized_global_pool(site: Site) -> Fact:
    shape = site.shape()
    require(len(shape) >= 3)
    ones = (1,) * (len(shape) - 2)
    is_last = site.attribute("channels_last", 0)
    return site.result((shape[0], *ones, shape[-1]) if is_last else (*shape[:2], *ones))


def _quantized_concat(site: Site) -> Fact:
    parts = [site.shape(index) for index in range(2, len(site.inputs), 3)]
    require(len({len(part) for part in parts}) == 1)
    axis = normalize_axis(known(site.attribute("axis")), len(parts[0]))
    # An empty part may have any sizes, so only those that all parts share are proven.
    shape = [sizes[0] if len(set(sizes)) == 1 else symbol() for sizes in zip(*parts, strict=True)]
    shape[axis] = sum((part[axis] for part in parts[1:]), parts[0][axis])
    return Fact(site.input(2).dtype, tuple(shape))


def _quantized_gemm(site: Site) -> Fact:
    left, right = site.shape(0), site.shape(3)
    require(len(left) == len(right) == 2)
    shape = left[bool(site.attribute("transA", 0))], right[not site.attribute("transB", 0)]
    is_float = optional_operand(site.node, 7) is None
    return Fact(ir.DataType.FLOAT if is_float else site.input(8).dtype, shape)


_SHAPE_PRESERVING = """
    BiasGelu FastGelu Gelu QLinearLeakyRelu QLinearSigmoid QLinearSoftmax QuickGelu RotaryEmbedding
""".split()

RULES: dict[str, ShapeRule] = {
    **dict.fromkeys(_SHAPE_PRESERVING, _same_as_input),
    **dict.fromkeys(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"], _skip_norm),
    **dict.fromkeys(["DynamicQuantizeMatMul", "MatMulIntegerToFloat"], _float_product),
    **dict.fromkeys(["QLinearAdd", "QLinearMul"], _quantized_binary),
    "Attention": _attention,
    "EmbedLayerNormalization": _embed_norm,
    "FusedMatMul": _fused_matmul,
    "GatherBlockQuantized": _blockwise_gather,
    "GroupQueryAttention": _group_query_attention,
    "MatMulNBits": _blockwise_matmul,
    "MultiHeadAttention": _multi_head_attention,
    "QGemm": _quantized_gemm,
    "QLinearAveragePool": lambda site: site.result(dims.symbols(len(site.shape()))),
    "QLinearConcat": _quantized_concat,
    "QLinearGlobalAveragePool": _quantized_global_pool,
    "QLinearWhere": _quantized_where,
}
