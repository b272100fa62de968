"""torch's products, convolutions, pools, normalizations and reductions."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.torchscript.emitter import Emitter, Operand
from graphpass.torchscript.layout import reshape, transpose
from graphpass.torchscript.pointwise import Rule, add, div, mul, scaled, sub
from graphpass.torchscript.syntax import ConversionError
from graphpass.torchscript.types import dtype_of_code

Optional = ir.Value | None


def linear(e: Emitter, x: ir.Value, weight: ir.Value, bias: Optional = None) -> ir.Value:
    """One Gemm where ONNX has one, so that custom passes see the layer whole."""
    if e.rank(x) == 2 and e.rank(weight) == 2:
        return e.op("Gemm", x, weight, bias, transB=1)
    product = e.op("MatMul", x, transpose(e, weight, 0, -1))
    return product if bias is None else e.op("Add", product, bias)


def _addmm(
    e: Emitter, x: ir.Value, mat1: ir.Value, mat2: ir.Value, beta: Operand = 1, alpha: Operand = 1
) -> ir.Value:
    if isinstance(alpha, ir.Value) or isinstance(beta, ir.Value):
        return _baddbmm(e, x, mat1, mat2, beta, alpha)
    return e.op("Gemm", mat1, mat2, x, alpha=float(alpha), beta=float(beta))


def _baddbmm(
    e: Emitter, x: ir.Value, a: ir.Value, b: ir.Value, beta: Operand = 1, alpha: Operand = 1
) -> ir.Value:
    product = scaled(e, e.op("MatMul", a, b), alpha)
    return product if beta == 0 else add(e, product, x, beta)


def _per_axis(setting: Any, count: int) -> list[int]:
    items = setting if isinstance(setting, list) else [setting]
    if not all(isinstance(item, int) for item in items):
        raise ConversionError("a window's size, stride and padding have to be constants")
    return items * count if len(items) == 1 else items


def _convolution(
    e: Emitter,
    x: ir.Value,
    weight: ir.Value,
    bias: Optional,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: Any,
) -> ir.Value:
    count = e.rank(weight) - 2
    settings: dict[str, Any] = {"strides": stride, "dilations": dilation}
    if transposed:
        settings["output_padding"] = output_padding
    settings = {name: _per_axis(setting, count) for name, setting in settings.items()}
    if padding == "same":  # onnxruntime's auto_pad does not allow a dilation
        kernel = _per_axis(e.sizes(weight)[2:], count)
        totals = [(k - 1) * d for k, d in zip(kernel, settings["dilations"], strict=True)]
        settings["pads"] = [total // 2 for total in totals] + [-(-total // 2) for total in totals]
    elif not isinstance(padding, str):
        settings["pads"] = _per_axis(padding, count) * 2
    is_single = e.rank(x) == count + 1
    batch = e.op("Unsqueeze", x, [0]) if is_single else x
    result = e.op(
        "ConvTranspose" if transposed else "Conv", batch, weight, bias, group=groups, **settings
    )
    return e.op("Squeeze", result, [0]) if is_single else result


def _conv(e: Emitter, *arguments: Any) -> ir.Value:
    x, weight, bias, stride, padding, dilation, groups = arguments
    return _convolution(e, x, weight, bias, stride, padding, dilation, False, [], groups)


def _conv_transpose(e: Emitter, *arguments: Any) -> ir.Value:
    x, weight, bias, stride, padding, extra, groups, dilation = arguments
    return _convolution(e, x, weight, bias, stride, padding, dilation, True, extra, groups)


def _window(count: int, kernel: list[int], stride: list[int], padding: list[int]) -> dict[str, Any]:
    return {
        "kernel_shape": _per_axis(kernel, count),
        "strides": _per_axis(stride or kernel, count),
        "pads": _per_axis(padding, count) * 2,
    }


def _max_pool(count: int) -> Rule:
    def rule(e: Emitter, x: ir.Value, *settings: Any) -> ir.Value:
        kernel, stride, padding, dilation, ceil_mode = settings
        window = _window(count, kernel, stride, padding) | {"dilations": _per_axis(dilation, count)}
        return e.op("MaxPool", x, ceil_mode=int(ceil_mode), **window)

    return rule


def _avg_pool(count: int) -> Rule:
    def rule(e: Emitter, x: ir.Value, *settings: Any) -> ir.Value:
        kernel, stride, padding, ceil_mode, counts_padding, *divisor = settings
        if any(divisor):
            raise ConversionError("divisor_override is not supported")
        flags = {"ceil_mode": int(ceil_mode), "count_include_pad": int(counts_padding)}
        return e.op("AveragePool", x, **flags, **_window(count, kernel, stride, padding))

    return rule


def _adaptive_avg_pool(count: int) -> Rule:
    def rule(e: Emitter, x: ir.Value, output_size: list[int]) -> ir.Value:
        wanted = _per_axis(output_size, count)
        if set(wanted) == {1}:
            return e.op("ReduceMean", x, list(range(-count, 0)))
        pairs = zip(e.sizes(x)[-count:], wanted, strict=True)
        kernel = [size // n for size, n in pairs if isinstance(size, int) and size % n == 0]
        if len(kernel) < count:
            raise ConversionError("the pool needs static sizes that its output sizes divide")
        return e.op("AveragePool", x, **_window(count, kernel, kernel, [0]))

    return rule


def _upsample(mode: str) -> Rule:
    def rule(e: Emitter, x: ir.Value, size: list[int] | None, *rest: Any) -> ir.Value:
        corners, factors = (False, rest[0]) if mode == "nearest" else rest[:2]
        mapping = (
            "asymmetric" if mode == "nearest" else "align_corners" if corners else "half_pixel"
        )
        scales = None if size else e.builder.constant(np.array([1, 1, *factors], np.float32))
        sizes = [*e.sizes(x)[:2], *size] if size else None
        settings = {"coordinate_transformation_mode": mapping, "nearest_mode": "floor"}
        return e.op("Resize", x, None, scales, sizes, mode=mode, **settings)

    return rule


def _affine(e: Emitter, x: ir.Value, weight: Optional, bias: Optional) -> ir.Value:
    """Scale and shift each channel."""
    shape: list[Any] = [-1] + [1] * (e.rank(x) - 2)
    x = x if weight is None else mul(e, x, reshape(e, weight, shape))
    return x if bias is None else add(e, x, reshape(e, bias, shape))


def _filled_like(e: Emitter, number: float, x: ir.Value, size: list[Any]) -> ir.Value:
    return e.op("Expand", e.like(number, x), size)


def _batch_norm(e: Emitter, x: ir.Value, weight: Optional, bias: Optional, *rest: Any) -> ir.Value:
    mean, variance, training, _momentum, eps, *_ = rest
    if training:
        raise ConversionError("this norm is in training mode. Call .eval() on the module first")
    channels = [e.size(x, 1)]
    weight, bias = (
        weight or _filled_like(e, 1, x, channels),
        bias or _filled_like(e, 0, x, channels),
    )
    return e.op("BatchNormalization", x, weight, bias, mean, variance, epsilon=eps)


def _instance_norm(
    e: Emitter, x: ir.Value, weight: Optional, bias: Optional, *rest: Any
) -> ir.Value:
    if not rest[2]:  # it uses running statistics
        return _batch_norm(e, x, weight, bias, *rest)
    return _group_norm(e, x, e.size(x, 1), weight, bias, rest[4])


def _group_norm(
    e: Emitter, x: ir.Value, groups: Any, weight: Optional, bias: Optional, eps: float, *_: Any
) -> ir.Value:
    rows = e.op("Reshape", x, [0, groups, -1])
    identity = (_filled_like(e, number, x, [groups]) for number in (1, 0))
    normal = e.op("InstanceNormalization", rows, *identity, epsilon=eps)
    return _affine(e, reshape(e, normal, e.sizes(x)), weight, bias)


def layer_norm(
    e: Emitter, x: ir.Value, shape: list[Any], weight: Optional, bias: Optional, eps: float, *_: Any
) -> ir.Value:
    weight = weight or _filled_like(e, 1, x, shape)
    return e.op("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=eps)


def _rms_norm(
    e: Emitter, x: ir.Value, shape: list[Any], weight: Optional, eps: float | None
) -> ir.Value:
    power = e.op("ReduceMean", e.op("Pow", x, e.like(2, x)), list(range(-len(shape), 0)))
    floor = float(np.finfo(e.dtype(x).numpy()).eps) if eps is None else eps
    normal = div(e, x, e.op("Sqrt", add(e, power, floor)))
    return normal if weight is None else mul(e, normal, weight)


def _softmax(op_type: str) -> Rule:
    def rule(e: Emitter, x: ir.Value, dim: int, dtype: int | None = None) -> ir.Value:
        return e.op(op_type, e.tensor(x, None if dtype is None else dtype_of_code(dtype)), axis=dim)

    return rule


def _reduce(e: Emitter, op_type: str, x: ir.Value, dim: Any, keepdim: bool) -> ir.Value:
    axes = [dim] if isinstance(dim, int) else dim or None
    return e.op(op_type, x, axes, keepdims=int(keepdim))


def _accumulation(op_type: str) -> Rule:
    def rule(
        e: Emitter, x: ir.Value, *arguments: Any, dim: Any = None, keepdim: bool = False
    ) -> Any:
        dtype = arguments[-1] if len(arguments) in (1, 3) else None
        dim, keepdim = arguments[:2] if len(arguments) > 1 else (dim, keepdim)
        default = e.dtype(x) if e.dtype(x).is_floating_point() else ir.DataType.INT64
        x = e.tensor(x, default if dtype is None else dtype_of_code(dtype))
        return _reduce(e, op_type, x, dim, keepdim)

    return rule


def _variance(e: Emitter, x: ir.Value, *arguments: Any) -> ir.Value:
    dim, correction, keepdim = arguments if len(arguments) == 3 else (None, arguments[0], False)
    centred = sub(e, x, _reduce(e, "ReduceMean", x, dim, True))
    squares = _reduce(e, "ReduceSum", mul(e, centred, centred), dim, keepdim)
    count = e.like(e.op("Div", e.op("Size", x), e.op("Size", squares)), x)
    return div(e, squares, sub(e, count, 1 if correction is None else correction + 0))


def _arg(op_type: str) -> Rule:
    def rule(e: Emitter, x: ir.Value, dim: int | None = None, keepdim: bool = False) -> ir.Value:
        if dim is None:
            flat = e.op(op_type, e.op("Reshape", x, [-1]), keepdims=0)
            return e.op("Reshape", flat, [1] * e.rank(x)) if keepdim else flat
        return e.op(op_type, x, axis=dim, keepdims=int(keepdim))

    return rule


def _extremum(name: str) -> Rule:
    def rule(e: Emitter, x: ir.Value, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, ir.Value):
            return e.op(name, *e.promoted(x, dim))
        values = _reduce(e, f"Reduce{name}", x, dim, keepdim)
        return values if dim is None else (values, _arg(f"Arg{name}")(e, x, dim, keepdim))

    return rule


def _einsum(e: Emitter, equation: str, tensors: list[ir.Value], path: Any = None) -> ir.Value:
    return e.op("Einsum", *tensors, equation=equation.replace(" ", ""))


RULES: dict[str, Rule] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "matmul"], lambda e, a, b: e.op("MatMul", a, b)),
    **dict.fromkeys(["_convolution", "convolution"], _convolution),
    **dict.fromkeys(["conv1d", "conv2d", "conv3d", "_convolution_mode"], _conv),
    **{f"conv_transpose{n}d": _conv_transpose for n in (1, 2, 3)},
    **{f"max_pool{n}d": _max_pool(n) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": _avg_pool(n) for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": _adaptive_avg_pool(n) for n in (1, 2, 3)},
    **{f"upsample_nearest{n}d": _upsample("nearest") for n in (1, 2)},
    "addmm": _addmm,
    "amax": lambda e, x, dim, keepdim=False: _reduce(e, "ReduceMax", x, dim, keepdim),
    "amin": lambda e, x, dim, keepdim=False: _reduce(e, "ReduceMin", x, dim, keepdim),
    "argmax": _arg("ArgMax"),
    "argmin": _arg("ArgMin"),
    "baddbmm": _baddbmm,
    "batch_norm": _batch_norm,
    "einsum": _einsum,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "layer_norm": layer_norm,
    "linear": linear,
    "log_softmax": _softmax("LogSoftmax"),
    "max": _extremum("Max"),
    "mean": _accumulation("ReduceMean"),
    "min": _extremum("Min"),
    "rms_norm": _rms_norm,
    "softmax": _softmax("Softmax"),
    "std": lambda e, *arguments: e.op("Sqrt", _variance(e, *arguments)),
    "sum": _accumulation("ReduceSum"),
    "upsample_bilinear2d": _upsample("linear"),
    "var": _variance,
}
