"""The shape rules for the ops of onnxruntime's own domains."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from graphpass.graph.walk import optional_operand
from graphpass.ops.contrib import BLOCKED_DOMAIN, CONTRIB_DOMAIN
from graphpass.shapes import compute_rules, dims, layout_rules, pointwise_rules
from graphpass.shapes.compute_rules import product_shape, quantized, same_as_input
from graphpass.shapes.dims import Dim, Shape, symbol
from graphpass.shapes.fact import UNKNOWN, Fact, ShapeRule, Site, known, normalize_axis, require

_STANDARD = {**compute_rules.RULES, **layout_rules.RULES, **pointwise_rules.RULES}
_MAX_BLOCK = 16
"""The blocked layout pads its channels to a divisor of this, which depends on the CPU."""


def _in_either_layout(rule: ShapeRule, is_last: bool = False) -> ShapeRule:
    """Apply a rule for images with their channels first to an op that may have them last."""

    def adapted(site: Site) -> Fact:
        image, *others = site.inputs
        moves = is_last or site.attribute("channels_last", 0)
        if moves and (shape := image.shape) is not None:
            require(len(shape) >= 3)
            image = Fact(image.dtype, (shape[0], shape[-1], *shape[1:-1]))
        results = rule(replace(site, inputs=[image, *others]))
        result = results if isinstance(results, Fact) else results[0]
        if moves and (shape := result.shape) is not None:
            return Fact(result.dtype, (shape[0], *shape[2:], shape[1]))
        return result

    return adapted


def _to_blocks(site: Site) -> Fact:
    shape = site.shape()
    require(len(shape) == 4)
    batch, channels, *sizes = shape
    if site.attribute("channels_last", 0):
        batch, *sizes, channels = shape
    is_whole = dims.exact_quotient(channels, _MAX_BLOCK) is not None
    return site.result((batch, channels if is_whole else dims.derived("blocked", channels), *sizes))


def _from_blocks(site: Site) -> Fact:
    shape, channels = site.input(0).shape or dims.symbols(4), known(site.attribute("channels"))
    require(len(shape) == 4)
    if site.attribute("channels_last", 0):
        return Fact(ir.DataType.FLOAT, (shape[0], *shape[2:], channels))
    return Fact(ir.DataType.FLOAT, (shape[0], channels, *shape[2:]))


def _upsample(site: Site) -> Fact:
    shape, scales = site.shape(), known(site.attribute("scales"))
    require(len(shape) == len(scales) == 4)
    return site.result((*shape[:2], shape[2] * scales[2], shape[3] * scales[3]))


def _skip_norm(site: Site) -> list[Fact]:
    return [same_as_input(site), UNKNOWN, UNKNOWN, same_as_input(site)]


def _embed_norm(site: Site) -> list[Fact]:
    ids, table = site.shape(0), site.shape(2)
    require(len(ids) == len(table) == 2)
    is_quantized = site.node.op_type == "QEmbedLayerNormalization"
    tokens = Fact(ir.DataType.FLOAT if is_quantized else site.input(2).dtype, (*ids, table[1]))
    # One kind of mask index has an entry for each item, and a later one may have others.
    count = ids[0] if site.attribute("mask_index_type", 1) <= 1 else symbol()
    return [tokens, Fact(ir.DataType.INT32, (count,)), tokens]


def _quotient(dividend: Dim, divisor: int) -> Dim:
    return dividend // divisor if isinstance(dividend, int) and divisor > 0 else symbol()


def _attention(site: Site) -> list[Fact]:
    x, weights = site.shape(0), site.shape(1)
    require(len(x) == 3 and len(weights) == 2)
    sizes = site.attribute("qkv_hidden_sizes")
    width = sizes[-1] if sizes else _quotient(weights[1], 3)
    dtype = site.input(_TYPED_LIKE[site.node.op_type]).dtype
    return [Fact(dtype, (*x[:2], width)), Fact(dtype, dims.symbols(5))]


def _quantized_lstm(site: Site) -> list[Fact]:
    x, hidden = site.shape(0), known(site.attribute("hidden_size"))
    require(len(x) == 3)
    state = (2 if site.attribute("direction") == "bidirectional" else 1, x[1], hidden)
    return [site.result((x[0], *state)), site.result(state), site.result(state)]


def _multi_head_attention(site: Site) -> list[Fact]:
    query, value = site.shape(0), site.input(2).shape or ()
    require(len(query) in (3, 5))
    width = value[2] if len(value) == 3 else symbol()
    return [site.result((*query[:2], width)), *(site.result(dims.symbols(4)) for _ in range(2))]


def _group_query_attention(site: Site) -> list[Fact]:
    query = site.shape(0)
    heads, shared = site.attribute("num_heads"), site.attribute("kv_num_heads")
    require(len(query) == 3 and bool(heads) and bool(shared))
    is_packed = optional_operand(site.node, 1) is None
    width = _quotient(query[2], heads + 2 * shared) * heads if is_packed else query[2]
    # A cache may be quantized, and then has the type of the past.
    caches = (
        Fact(site.input(index).dtype, (query[0], shared, symbol(), symbol())) for index in (3, 4)
    )
    return [site.result((*query[:2], width)), *caches]


def _fused_matmul(site: Site) -> Fact:
    def side(index: int, name: str) -> Shape:
        shape = site.shape(index)
        if site.attribute(f"transBatch{name}", 0):
            require(len(site.shape(0)) == len(site.shape(1)) >= 3)
            shape = (*shape[1:-1], shape[0], shape[-1])
        return (*shape[:-2], *shape[-2:][::-1]) if site.attribute(f"trans{name}", 0) else shape

    return site.result(product_shape(side(0, "A"), side(1, "B")))


def _blockwise_matmul(site: Site) -> Fact:
    require(bool(site.shape(0)))
    return site.result((*site.shape(0)[:-1], known(site.attribute("N"))))


def _blockwise_gather(site: Site) -> Fact:
    data, indices = site.input(0), site.shape(1)
    shape = site.shape(0)
    axis = normalize_axis(site.attribute("gather_axis", 0), len(shape))
    if data.dtype == ir.DataType.UINT8:  # Each byte holds several items.
        require(axis < len(shape) - 1 and site.attribute("bits", 4) in (2, 4, 8))
        shape = (*shape[:-1], shape[-1] * (8 // site.attribute("bits", 4)))
    return Fact(site.input(2).dtype, (*shape[:axis], *indices, *shape[axis + 1 :]))


def _quantize(site: Site) -> Fact:
    has_zero = optional_operand(site.node, 2) is not None
    return Fact(site.input(2).dtype if has_zero else ir.DataType.UINT8, site.input(0).shape)


def _quantized_concat(site: Site) -> Fact | Sequence[Fact]:
    return _STANDARD["Concat"](replace(site, inputs=site.inputs[2::3]))


def _quantized_gemm(site: Site) -> Fact:
    fact = quantized(_STANDARD["Gemm"], (0, 3), typed_like=8)(site)
    is_float = optional_operand(site.node, 7) is None
    return Fact(ir.DataType.FLOAT, fact.shape) if is_float else fact


_SHAPE_PRESERVING = """
    BiasGelu BiasSoftmax FastGelu Gelu Inverse QLinearLeakyRelu QLinearSigmoid
    QLinearSoftmax QuickGelu RotaryEmbedding Trilu
""".split()

_FLOAT_PRODUCT = quantized(_STANDARD["MatMul"], (0, 1), typed_like=2)
_CONTRIB: dict[str, ShapeRule] = {
    **dict.fromkeys(_SHAPE_PRESERVING, same_as_input),
    **dict.fromkeys(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"], _skip_norm),
    **dict.fromkeys(["DynamicQuantizeMatMul", "MatMulIntegerToFloat"], _FLOAT_PRODUCT),
    **dict.fromkeys(
        ["QLinearAdd", "QLinearMul"], quantized(_STANDARD["Add"], (0, 3), typed_like=0)
    ),
    **dict.fromkeys(["EmbedLayerNormalization", "QEmbedLayerNormalization"], _embed_norm),
    **dict.fromkeys(["FusedMatMul", "TransposeMatMul"], _fused_matmul),
    **dict.fromkeys(["MatMulBnb4", "MatMulNBits"], _blockwise_matmul),
    "Attention": _attention,
    "DequantizeLinear": lambda site: Fact(site.input(1).dtype, site.input(0).shape),
    "DynamicQuantizeLSTM": _quantized_lstm,
    "FusedConv": _STANDARD["Conv"],
    "FusedGemm": _STANDARD["Gemm"],
    "GatherND": _STANDARD["GatherND"],
    "GatherBlockQuantized": _blockwise_gather,
    "GroupQueryAttention": _group_query_attention,
    "MultiHeadAttention": _multi_head_attention,
    "NhwcFusedConv": _in_either_layout(_STANDARD["Conv"], is_last=True),
    "NhwcMaxPool": _in_either_layout(_STANDARD["MaxPool"], is_last=True),
    "QAttention": _attention,
    "QGemm": _quantized_gemm,
    "QLinearAveragePool": _in_either_layout(_STANDARD["AveragePool"]),
    "QLinearConcat": _quantized_concat,
    "QLinearConv": _in_either_layout(_STANDARD["QLinearConv"]),
    "QLinearGlobalAveragePool": _in_either_layout(_STANDARD["GlobalAveragePool"]),
    "QLinearWhere": quantized(_STANDARD["Where"], (0, 1, 4), typed_like=1),
    "QuantizeLinear": _quantize,
}
_BLOCKED: dict[str, ShapeRule] = {
    **{
        name: _STANDARD[name]
        for name in ("AveragePool", "Conv", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
    },
    "ReorderInput": _to_blocks,
    "ReorderOutput": _from_blocks,
    "Upsample": _upsample,
}
RULES = {CONTRIB_DOMAIN: _CONTRIB, BLOCKED_DOMAIN: _BLOCKED}
"""The rules by domain, and then by op."""
_OF_FIRST_TYPE = """
    Attention FusedConv FusedMatMul GroupQueryAttention MatMulBnb4 MatMulNBits MultiHeadAttention
    NhwcFusedConv NhwcMaxPool QLinearAdd QLinearAveragePool QLinearGlobalAveragePool QLinearMul
    TransposeMatMul DynamicQuantizeLSTM DynamicQuantizeMatMul GatherND
""".split()
_TYPED_LIKE = {
    **dict.fromkeys(_OF_FIRST_TYPE, 0),
    **dict.fromkeys(["EmbedLayerNormalization", "MatMulIntegerToFloat", "QAttention"], 2),
    "QLinearConv": 7,
}


def type_alone(site: Site) -> list[Fact]:
    """Return the first result's type, for an op whose rule lacks a shape that it needs."""
    if site.node.domain == BLOCKED_DOMAIN:
        return [Fact(ir.DataType.FLOAT)]
    index = _TYPED_LIKE.get(site.node.op_type)
    return [] if index is None else [Fact(site.input(index).dtype)]
