"""The shape rules for products, convolutions, reductions and normalizations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from graphpass.graph.constants import constant_array
from graphpass.graph.walk import optional_operand
from graphpass.ops import versions
from graphpass.ops.kinds import REDUCTIONS
from graphpass.ops.windows import auto_pad
from graphpass.shapes import dims
from graphpass.shapes.dims import Dim, Shape, symbol
from graphpass.shapes.fact import Fact, ShapeRule, Site, known, normalize_axis, require


def quantized(rule: ShapeRule, operands: Sequence[int], typed_like: int) -> Callable[[Site], Fact]:
    """Apply a plain op's rule to the operands between a quantized op's scales and zero points."""

    def adapted(site: Site) -> Fact:
        result = rule(replace(site, inputs=[site.input(index) for index in operands]))
        assert isinstance(result, Fact)
        return Fact(site.input(typed_like).dtype, result.shape)

    return adapted


def product_shape(left: Shape, right: Shape) -> Shape:
    require(bool(left) and bool(right))
    columns = right[-1:] if len(right) > 1 else ()
    return (*dims.broadcast([left[:-2], right[:-2]]), *left[-2:-1], *columns)


def _matmul(site: Site) -> Fact:
    dtype = ir.DataType.INT32 if site.node.op_type == "MatMulInteger" else site.input(0).dtype
    return Fact(dtype, product_shape(site.shape(0), site.shape(1)))


def _gemm(site: Site) -> Fact:
    def dim(index: int, axis: int) -> Dim:
        shape = site.input(index).shape
        return shape[axis] if shape is not None and len(shape) == 2 else symbol()

    rows = dim(0, 1 if site.attribute("transA", 0) else 0)
    return site.result([rows, dim(1, 0 if site.attribute("transB", 0) else 1)])


def _window_attributes(site: Site, kernel: Shape) -> list[tuple[int, int, int]]:
    """Return the dilated window's extent, the stride and the total padding of each spatial axis."""
    rank = len(kernel)
    strides = site.attribute("strides") or [1] * rank
    dilations = site.attribute("dilations") or [1] * rank
    pads = site.attribute("pads") or [0] * 2 * rank
    require(len(strides) == len(dilations) == rank and len(pads) == 2 * rank)
    require(all(stride > 0 for stride in strides))
    sizes = [known(dims.static_size((dim,))) for dim in kernel]
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
    return [(extents[axis], strides[axis], pads[axis] + pads[rank + axis]) for axis in range(rank)]


def _windows(site: Site, sizes: Shape, kernel: Shape) -> Shape:
    """Return how many windows fit on each spatial axis."""
    require(len(sizes) == len(kernel))
    if auto_pad(site.node) != "NOTSET" or site.attribute("ceil_mode", 0):
        return dims.symbols(len(sizes))
    counts: list[Dim] = []
    for size, (extent, stride, pad) in zip(sizes, _window_attributes(site, kernel), strict=True):
        slack = size + pad - extent
        if stride == 1 and pad + 1 >= extent:
            counts.append(slack + 1)
        elif dims.is_nonnegative(slack):
            counts.append(dims.floor_divide(slack, stride) + 1)
        else:  # onnxruntime rounds a negative slack towards zero
            counts.append(dims.derived("windows", slack, stride))
    return tuple(counts)


def _conv(site: Site) -> Fact:
    weights = site.shape(1)
    shape = site.input(0).shape or dims.symbols(len(weights))
    require(len(shape) == len(weights) >= 3)
    dtype = ir.DataType.INT32 if site.node.op_type == "ConvInteger" else site.input(0).dtype
    return Fact(dtype, (shape[0], weights[0], *_windows(site, shape[2:], weights[2:])))


def _conv_transpose(site: Site) -> Fact:
    shape, weights = site.shape(0), site.shape(1)
    require(len(shape) == len(weights) >= 3)
    channels = weights[1] * site.attribute("group", 1)
    sizes = dims.symbols(len(shape) - 2)
    if auto_pad(site.node) == "NOTSET" and not site.attribute("output_shape"):
        extra = site.attribute("output_padding") or [0] * len(sizes)
        require(len(extra) == len(sizes))
        windows = _window_attributes(site, weights[2:])
        sizes = tuple(
            (size - 1) * stride + extent - pad + more
            for size, (extent, stride, pad), more in zip(shape[2:], windows, extra, strict=True)
        )
    return site.result((shape[0], channels, *sizes))


def _pool(site: Site) -> list[Fact]:
    shape = site.shape()
    window = tuple(known(site.attribute("kernel_shape")))
    result = (*shape[:2], *_windows(site, shape[2:], window))
    return [site.result(result), Fact(ir.DataType.INT64, result)]


def _global_pool(site: Site) -> Fact:
    shape = site.shape()
    return site.result((*shape[:2], *[1] * (len(shape) - 2)))


def _reduce(site: Site) -> Fact:
    shape = site.shape()
    has_computed_axes = optional_operand(site.node, 1) is not None and site.input(1).ints is None
    if has_computed_axes and site.attribute("keepdims", 1):
        return site.result([1 if dim == 1 else symbol() for dim in shape])
    axes = site.ints("axes", 1) if site.has("axes", 1) else []
    if not axes and not site.attribute("noop_with_empty_axes", 0):
        axes = list(range(len(shape)))
    reduced = {normalize_axis(axis, len(shape)) for axis in axes}
    if site.attribute("keepdims", 1):
        return site.result([1 if axis in reduced else dim for axis, dim in enumerate(shape)])
    return site.result([dim for axis, dim in enumerate(shape) if axis not in reduced])


def _resize(site: Site) -> Fact:
    shape = site.shape()
    require("axes" not in site.node.attributes)
    require(site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch")
    if sizes := site.input(3).elements:
        require(len(sizes) == len(shape))
        return site.result([symbol() if size is None else size for size in sizes])
    require(not site.has("sizes", 3))
    require(site.attribute("coordinate_transformation_mode") != "tf_crop_and_resize")
    position = 2 if site.opset >= versions.RESIZE_WITH_ROI else 1
    scales = known(constant_array(optional_operand(site.node, position)))
    require(scales.size == len(shape))
    return site.result([_scaled(d, float(s)) for d, s in zip(shape, scales.flat, strict=True)])


def _scaled(dim: Dim, scale: float) -> Dim:
    # onnxruntime multiplies in float32, which is exact below 2**24.
    if isinstance(dim, int) and scale.is_integer() and dim * scale < 2**24:
        return dim * int(scale)
    return dims.derived(f"scaled by {scale!r}", dim)


def same_as_input(site: Site) -> Fact:
    return site.result(site.input(0).shape)


def _random_like(site: Site) -> Fact:
    dtype = site.attribute("dtype")
    return Fact(ir.DataType(dtype) if dtype else site.input(0).dtype, site.input(0).shape)


def _dynamic_quantize(site: Site) -> list[Fact]:
    byte = ir.DataType.UINT8
    return [Fact(byte, site.input(0).shape), Fact(ir.DataType.FLOAT, ()), Fact(byte, ())]


_SHAPE_PRESERVING = """
    BatchNormalization Clip CumSum Dropout GroupNormalization Hardmax InstanceNormalization LRN
    LayerNormalization LogSoftmax LpNormalization MeanVarianceNormalization ReverseSequence
    RotaryEmbedding Scatter ScatterElements ScatterND SimplifiedLayerNormalization Softmax Trilu
""".split()


RULES: dict[str, ShapeRule] = {
    **dict.fromkeys(_SHAPE_PRESERVING, same_as_input),
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool"], _pool),
    **dict.fromkeys(["GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"], _global_pool),
    **dict.fromkeys(["Bernoulli", "RandomNormalLike", "RandomUniformLike"], _random_like),
    "Conv": _conv,
    "ConvInteger": _conv,
    "ConvTranspose": _conv_transpose,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MatMulInteger": _matmul,
    "QLinearConv": quantized(_conv, (0, 3), typed_like=7),
    "QLinearMatMul": quantized(_matmul, (0, 3), typed_like=7),
    "Resize": _resize,
}
