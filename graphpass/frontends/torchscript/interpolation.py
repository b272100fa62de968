"""torch's `interpolate`.

ONNX's Resize keeps its scale factors in float32 and divides by them, where torch keeps doubles and
multiplies by their inverses. That can change the size of the result, and which sample is the
nearest. So Resize serves only where the two agree. Elsewhere each axis gathers its samples.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.frontends.torchscript.arithmetic import add, compare, div, mul, sub, where
from graphpass.frontends.torchscript.emitter import Emitter, Int, Translation
from graphpass.frontends.torchscript.syntax import ConversionError

_T = ir.DataType
_SMALL_IMAGE = 128
"""Up to this sum of height and width, torch resizes with another kernel."""
_CUBIC_A = -0.75
"""This is the free parameter of Keys' cubic kernel, as torch sets it."""


@dataclass(frozen=True)
class _Axis:
    index: int
    old_size: Int
    new_size: Int
    factor: float | None
    """If there is a factor, it places the samples. Otherwise the ratio of the sizes does."""


def _upsample(mode: str) -> Translation:
    def translate(e: Emitter, x: ir.Value, size: list[Int] | None, *rest: Any) -> ir.Value:
        corners, *factors = (False, *rest) if mode.startswith("nearest") else rest
        if not e.is_float(x) and not mode.startswith("nearest"):
            raise ConversionError("integers cannot be interpolated. Convert them to floats first")
        axes = _axes(e, x, size, factors, corners)
        if _resize_agrees(e, x, axes, mode, size is not None):
            return _resize(e, x, axes, mode, corners)
        if mode.startswith("nearest"):
            return _nearest(e, x, axes, mode)
        result = e.widened(x)
        for axis in axes:
            result = _weighted(e, result, axis, mode, corners)
        return e.like(result, x)

    return translate


def _axes(
    e: Emitter, x: ir.Value, size: list[Int] | None, factors: list[Any], corners: bool
) -> list[_Axis]:
    """One overload takes a size or a list of factors. The other takes a size and each factor."""
    old_sizes = e.sizes(x)[2:]
    if not any(factors):
        factors = [None] * len(old_sizes)
    elif isinstance(factors[0], list):
        factors = factors[0]
    if any(isinstance(factor, ir.Value) for factor in factors):
        raise ConversionError("a scale factor has to be a constant")
    if size is None:
        size = [_scaled_size(e, *pair) for pair in zip(old_sizes, factors, strict=True)]
    return [
        _Axis(index, old, new, None if corners else factor)
        for index, (old, new, factor) in enumerate(zip(old_sizes, size, factors, strict=True), 2)
    ]


def _scaled_size(e: Emitter, size: Int, factor: float) -> Any:
    if isinstance(size, int):
        return math.floor(size * factor)
    if factor == int(factor):
        return e.number(mul(e, size, int(factor)))
    return e.number(e.index(mul(e, size, factor)))


def _resize_agrees(e: Emitter, x: ir.Value, axes: list[_Axis], mode: str, has_size: bool) -> bool:
    if e.dtype(x) not in (_T.FLOAT, _T.FLOAT16) or mode == "nearest_exact":
        return False
    if any(axis.factor is not None for axis in axes):
        ratios = [None if has_size else axis.factor for axis in axes]
    elif mode == "nearest":
        ratios = [_static_ratio(axis) for axis in axes]
    else:
        return True
    return all(ratio in (1, 2, 4, 8, 16, 32) for ratio in ratios)


def _static_ratio(axis: _Axis) -> float | None:
    if isinstance(axis.old_size, int) and isinstance(axis.new_size, int):
        return axis.new_size / axis.old_size
    return None


def _resize(e: Emitter, x: ir.Value, axes: list[_Axis], mode: str, corners: bool) -> ir.Value:
    settings: dict[str, Any] = {"mode": mode}
    if mode == "nearest":
        settings |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    elif corners:
        settings["coordinate_transformation_mode"] = "align_corners"
    if axes[0].factor is None:
        sizes = [*e.sizes(x)[:2], *(axis.new_size for axis in axes)]
        return e.op("Resize", x, None, None, sizes, **settings)
    scales = np.array([1, 1, *(axis.factor for axis in axes)], np.float32)
    return e.op("Resize", x, None, e.builder.constant(scales), **settings)


def _counted(e: Emitter, axis: _Axis) -> ir.Value:
    return e.op("Range", e.index(0), e.index(axis.new_size), e.index(1))


def _spacing(e: Emitter, axis: _Axis, dtype: ir.DataType, corners: bool = False) -> ir.Value:
    """Returns the distance between two samples of the result, in samples of the input."""
    if axis.factor is not None:
        return e.tensor(1 / axis.factor, dtype)
    old, new = e.tensor(axis.old_size, dtype), e.tensor(axis.new_size, dtype)
    if corners:
        return div(e, sub(e, old, 1), e.op("Max", sub(e, new, 1), e.like(1, new)))
    return div(e, old, new)


def _gather(e: Emitter, x: ir.Value, axis: _Axis, positions: ir.Value) -> ir.Value:
    inside = e.op("Clip", e.index(positions), e.index(0), sub(e, axis.old_size, 1))
    return e.op("Gather", x, inside, axis=axis.index)


def _nearest(e: Emitter, x: ir.Value, axes: list[_Axis], mode: str) -> ir.Value:
    for axis in axes:
        counted, spacing = e.tensor(_counted(e, axis), _T.FLOAT), _spacing(e, axis, _T.FLOAT)
        if mode == "nearest_exact":
            counted = add(e, counted, 0.5)
        elif len(axes) == 2 and axis.factor is not None:
            ratio = div(e, axis.old_size, axis.new_size)
            spacing = where(e, _ignores_factor(e, axes, ratio), e.like(ratio, spacing), spacing)
        x = _gather(e, x, axis, mul(e, counted, spacing))
    return x


def _ignores_factor(e: Emitter, axes: list[_Axis], ratio: ir.Value) -> ir.Value:
    """torch's kernel for small images does so along an axis whose size stays or doubles."""
    height, width = (axis.new_size for axis in axes)
    is_small = compare(e, "LessOrEqual", add(e, height, width), _SMALL_IMAGE)
    is_simple = e.op("Or", compare(e, "Equal", ratio, 1), compare(e, "Equal", ratio, 0.5))
    return e.op("And", is_small, is_simple)


def _weighted(e: Emitter, x: ir.Value, axis: _Axis, mode: str, corners: bool) -> ir.Value:
    counted, spacing = e.like(_counted(e, axis), x), _spacing(e, axis, e.dtype(x), corners)
    if corners:
        positions = mul(e, counted, spacing)
    else:
        positions = sub(e, mul(e, add(e, counted, 0.5), spacing), 0.5)
    if mode == "linear":  # torch copies an axis that keeps its size, whatever its factor is.
        keeps_size = e.op("Equal", e.index(axis.old_size), e.index(axis.new_size))
        positions = where(e, keeps_size, counted, e.op("Max", positions, e.like(0, x)))
    left = e.op("Floor", positions)
    along_axis = [-1] + [1] * (e.rank(x) - axis.index - 1)
    weights = _weights(e, e.op("Reshape", sub(e, positions, left), along_axis), mode)
    terms = [mul(e, _gather(e, x, axis, add(e, left, k)), weight) for k, weight in weights.items()]
    return functools.reduce(functools.partial(add, e), terms)


def _weights(e: Emitter, t: ir.Value, mode: str) -> dict[int, ir.Value]:
    """Maps each neighbour's offset to its weight, for a position `t` past neighbour 0."""
    rest = sub(e, 1, t)
    if mode == "linear":
        return {0: rest, 1: t}

    def inner(distance: ir.Value) -> ir.Value:
        slope = sub(e, mul(e, distance, _CUBIC_A + 2), _CUBIC_A + 3)
        return add(e, mul(e, mul(e, slope, distance), distance), 1)

    def outer(near: ir.Value, far: ir.Value) -> ir.Value:
        return mul(e, mul(e, mul(e, far, far), near), _CUBIC_A)

    return {-1: outer(t, rest), 0: inner(t), 1: inner(rest), 2: outer(rest, t)}


TRANSLATIONS: dict[str, Translation] = {
    **{f"upsample_nearest{n}d": _upsample("nearest") for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": _upsample("nearest_exact") for n in (1, 2, 3)},
    **dict.fromkeys(
        ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"], _upsample("linear")
    ),
    "upsample_bicubic2d": _upsample("cubic"),
}
