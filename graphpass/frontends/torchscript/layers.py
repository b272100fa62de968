"""torch's matrix products and normalizations."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.frontends.torchscript.arithmetic import add, div, mul, scaled, sub
from graphpass.frontends.torchscript.emitter import Emitter, Operand, Translation
from graphpass.frontends.torchscript.layout import new_full, reshape, transpose
from graphpass.frontends.torchscript.syntax import ConversionError
from graphpass.frontends.torchscript.types import dtype_of_code


def linear(e: Emitter, x: ir.Value, weight: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    """Emits one Gemm where ONNX has one, so that custom passes see the layer whole."""
    if e.rank(x) == 2 and e.rank(weight) == 2 and e.is_float(x):
        return e.op("Gemm", x, weight, bias, transB=1)
    product = e.op("MatMul", x, transpose(e, weight, 0, -1))
    return product if bias is None else e.op("Add", product, bias)


def _addmm(
    e: Emitter, x: ir.Value, mat1: ir.Value, mat2: ir.Value, beta: Operand = 1, alpha: Operand = 1
) -> ir.Value:
    if isinstance(alpha, ir.Value) or isinstance(beta, ir.Value) or not e.is_float(x):
        return _baddbmm(e, x, mat1, mat2, beta, alpha)
    if beta == 0:  # torch then ignores even a NaN in x.
        return e.op("Gemm", mat1, mat2, alpha=float(alpha))
    return e.op("Gemm", mat1, mat2, x, alpha=float(alpha), beta=float(beta))


def _baddbmm(
    e: Emitter, x: ir.Value, a: ir.Value, b: ir.Value, beta: Operand = 1, alpha: Operand = 1
) -> ir.Value:
    product = scaled(e, e.op("MatMul", a, b), alpha)
    return product if beta == 0 else add(e, product, x, beta)


def _affine(e: Emitter, x: ir.Value, weight: ir.Value | None, bias: ir.Value | None) -> ir.Value:
    """Scales and shifts each channel."""
    shape: list[Any] = [-1] + [1] * (e.rank(x) - 2)
    x = x if weight is None else mul(e, x, reshape(e, weight, shape))
    return x if bias is None else add(e, x, reshape(e, bias, shape))


def _batch_norm(
    e: Emitter, x: ir.Value, weight: ir.Value | None, bias: ir.Value | None, *rest: Any
) -> ir.Value:
    mean, variance, training, _momentum, eps, *_ = rest
    if training:
        raise ConversionError("this norm is in training mode. Call .eval() on the module first")
    channels = [e.size(x, 1)]
    weight = weight or new_full(e, x, channels, 1)
    bias = bias or new_full(e, x, channels, 0)
    return e.op("BatchNormalization", x, weight, bias, mean, variance, epsilon=eps)


def _instance_norm(
    e: Emitter, x: ir.Value, weight: ir.Value | None, bias: ir.Value | None, *rest: Any
) -> ir.Value:
    _mean, _variance, uses_input_statistics, _momentum, eps, *_ = rest
    if not uses_input_statistics:
        return _batch_norm(e, x, weight, bias, *rest)
    return _group_norm(e, x, e.size(x, 1), weight, bias, eps)


def _group_norm(
    e: Emitter,
    x: ir.Value,
    groups: Any,
    weight: ir.Value | None,
    bias: ir.Value | None,
    eps: float,
    *_: Any,
) -> ir.Value:
    rows = e.op("Reshape", x, [0, groups, -1])
    identity = (new_full(e, x, [groups], number) for number in (1, 0))
    normal = e.op("InstanceNormalization", rows, *identity, epsilon=eps)
    return _affine(e, reshape(e, normal, e.sizes(x)), weight, bias)


def layer_norm(
    e: Emitter,
    x: ir.Value,
    shape: list[Any],
    weight: ir.Value | None,
    bias: ir.Value | None,
    eps: float,
    *_: Any,
) -> ir.Value:
    weight = weight or new_full(e, x, shape, 1)
    return e.op("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=eps)


def _rms_norm(
    e: Emitter, x: ir.Value, shape: list[Any], weight: ir.Value | None, eps: float | None
) -> ir.Value:
    wide = e.widened(x)
    power = e.op("ReduceMean", e.op("Pow", wide, e.like(2, wide)), list(range(-len(shape), 0)))
    if eps is None:
        eps = float(np.finfo(e.dtype(wide).numpy()).eps)
    normal = div(e, wide, e.op("Sqrt", add(e, power, eps)))
    return e.like(normal if weight is None else mul(e, normal, weight), x)


def _softmax(op_type: str) -> Translation:
    def translate(e: Emitter, x: ir.Value, dim: int, dtype: int | None = None) -> ir.Value:
        if dtype is not None:
            x = e.tensor(x, dtype_of_code(dtype))
        if e.facts[x].rank == 0:
            return reshape(e, e.op(op_type, reshape(e, x, [1])), [])
        if op_type == "LogSoftmax" and e.dtype(x) == ir.DataType.DOUBLE:
            # onnxruntime's kernel for doubles turns a NaN into -inf.
            shifted = sub(e, x, e.op("ReduceMax", x, [dim]))
            return sub(e, shifted, e.op("Log", e.op("ReduceSum", e.op("Exp", shifted), [dim])))
        return e.op(op_type, x, axis=dim)

    return translate


def _einsum(e: Emitter, equation: str, tensors: list[ir.Value], path: Any = None) -> ir.Value:
    operands, _, kept = equation.partition("->")
    is_plain_sum = any(
        operands.count(c) == 1 and c not in kept for c in filter(str.isalpha, operands)
    )
    if "->" in equation and is_plain_sum and not e.is_float(tensors[0]):
        # onnxruntime would sum in a double, and keep the type where torch widens it.
        raise ConversionError("it sums integers along a dim of one operand. Use sum for that")
    return e.op("Einsum", *tensors, equation=equation.replace(" ", ""))


TRANSLATIONS: dict[str, Translation] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "matmul"], lambda e, a, b: e.op("MatMul", a, b)),
    "addmm": _addmm,
    "baddbmm": _baddbmm,
    "batch_norm": _batch_norm,
    "einsum": _einsum,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "layer_norm": layer_norm,
    "linear": linear,
    "log_softmax": _softmax("LogSoftmax"),
    "rms_norm": _rms_norm,
    "softmax": _softmax("Softmax"),
}
