"""torch's convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from graphpass.frontends.torchscript.arithmetic import add, compare, where
from graphpass.frontends.torchscript.emitter import Emitter, Translation
from graphpass.frontends.torchscript.syntax import ConversionError
from graphpass.shapes.dims import symbols
from graphpass.shapes.fact import Fact


def _per_axis(setting: Any, count: int) -> list[int]:
    items = setting if isinstance(setting, list) else [setting]
    if not all(isinstance(item, int) for item in items):
        raise ConversionError("a window's size, stride and padding have to be constants")
    return items * count if len(items) == 1 else items


def _batched(e: Emitter, x: ir.Value, count: int, run: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """torch also takes one sample without a batch dim, and ONNX does not."""
    if e.facts[x].rank != count + 1:
        return run(x)
    return e.op("Squeeze", run(e.op("Unsqueeze", x, [0])), [0])


def _convolution(
    e: Emitter,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: Any,
) -> ir.Value:
    count = e.rank(weight) - 2
    settings: dict[str, Any] = {
        "strides": _per_axis(stride, count),
        "dilations": _per_axis(dilation, count),
        "group": groups,
    }
    if padding == "same":  # onnxruntime's auto_pad does not allow a dilation.
        kernel = _per_axis(e.sizes(weight)[2:], count)
        totals = [(k - 1) * d for k, d in zip(kernel, settings["dilations"], strict=True)]
        before = [total // 2 for total in totals]
        after = [total - total // 2 for total in totals]
        settings["pads"] = before + after
    else:
        settings["pads"] = _per_axis(0 if padding == "valid" else padding, count) * 2

    def convolve(batch: ir.Value) -> ir.Value:
        if not transposed:
            return e.op("Conv", batch, weight, bias, **settings)
        result = _transposed(e, batch, weight, bias, _per_axis(output_padding, count), settings)
        if e.facts[result].rank is None:  # Shape analysis needs the size of the kernel.
            e.facts.assume(result, Fact(e.dtype(batch), symbols(count + 2)))
        return result

    return _batched(e, x, count, convolve)


def _transposed(
    e: Emitter,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None,
    extras: list[int],
    settings: dict[str, Any],
) -> ir.Value:
    if all(extra < stride for extra, stride in zip(extras, settings["strides"], strict=True)):
        return e.op("ConvTranspose", x, weight, bias, output_padding=extras, **settings)
    # With a dilation, torch allows more output padding than onnxruntime. Pad also crops.
    count = len(extras)
    whole = e.op("ConvTranspose", x, weight, **(settings | {"pads": [0, 0] * count}))
    before = [-pad for pad in settings["pads"][:count]]
    after = [extra + crop for extra, crop in zip(extras, before, strict=True)]
    result = e.op("Pad", whole, [0, 0, *before, 0, 0, *after])
    return result if bias is None else add(e, result, e.op("Reshape", bias, [-1] + [1] * count))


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


def _max_pool(count: int) -> Translation:
    def translate(e: Emitter, x: ir.Value, *settings: Any) -> ir.Value:
        kernel, stride, padding, dilation, ceil_mode = settings
        window = _window(count, kernel, stride, padding) | {"dilations": _per_axis(dilation, count)}

        def pool(batch: ir.Value) -> ir.Value:
            return e.op("MaxPool", batch, ceil_mode=int(ceil_mode), **window)

        if not e.is_float(x):
            if e.dtype(x) == ir.DataType.INT64:
                raise ConversionError("ONNX cannot pool int64. Convert it to floats first")
            exact = e.tensor(x, ir.DataType.DOUBLE) if e.dtype(x).bitwidth > 8 else x
            return e.like(_batched(e, exact, count, pool), x)
        # onnxruntime skips a NaN, and gives the lowest finite number for a window of -inf.
        # A second pool finds such windows, by marks of 1 for a NaN and -1 for -inf.
        marks = where(e, e.op("IsNaN", x), 1.0, where(e, compare(e, "Equal", x, -math.inf), -1, 0))
        largest, mark = _batched(e, x, count, pool), _batched(e, marks, count, pool)
        largest = where(e, compare(e, "Less", mark, 0), -math.inf, largest)
        return where(e, compare(e, "Greater", mark, 0), math.nan, largest)

    return translate


def _average(e: Emitter, x: ir.Value, **settings: Any) -> ir.Value:
    if not e.is_float(x):
        raise ConversionError("ONNX cannot average integers. Convert them to floats first")
    count = len(settings["kernel_shape"])
    return _batched(e, x, count, lambda batch: e.op("AveragePool", batch, **settings))


def _avg_pool(count: int) -> Translation:
    def translate(e: Emitter, x: ir.Value, *settings: Any) -> ir.Value:
        kernel, stride, padding, ceil_mode, counts_padding, *divisor = settings
        if any(divisor):
            raise ConversionError("divisor_override is not supported")
        flags = {"ceil_mode": int(ceil_mode), "count_include_pad": int(counts_padding)}
        return _average(e, x, **flags, **_window(count, kernel, stride, padding))

    return translate


def _adaptive_avg_pool(count: int) -> Translation:
    def translate(e: Emitter, x: ir.Value, output_size: list[int]) -> ir.Value:
        wanted = _per_axis(output_size, count)
        if set(wanted) == {1}:
            return e.op("ReduceMean", x, list(range(-count, 0)))
        pairs = zip(e.sizes(x)[-count:], wanted, strict=True)
        kernel = [size // n for size, n in pairs if isinstance(size, int) and size % n == 0]
        if len(kernel) < count:
            raise ConversionError("the pool needs static sizes that its output sizes divide")
        return _average(e, x, **_window(count, kernel, kernel, [0]))

    return translate


TRANSLATIONS: dict[str, Translation] = {
    **dict.fromkeys(["_convolution", "convolution"], _convolution),
    **dict.fromkeys(["conv1d", "conv2d", "conv3d", "_convolution_mode"], _conv),
    **{f"conv_transpose{n}d": _conv_transpose for n in (1, 2, 3)},
    **{f"max_pool{n}d": _max_pool(n) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": _avg_pool(n) for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": _adaptive_avg_pool(n) for n in (1, 2, 3)},
}
