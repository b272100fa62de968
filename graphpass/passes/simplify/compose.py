"""Exporters spell out ops that runtimes have a kernel for. This pass finds them again."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial

from graphpass.graph.constants import constant_number, constant_tensor
from graphpass.graph.walk import is_used, operand, operands, sole_user
from graphpass.ops import versions
from graphpass.ops.axes import last_axes, permutation
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.base import Context, Pass
from graphpass.passes.patterns import Number, Op, Pattern
from graphpass.passes.rewrite import Rewrite, Rewriter, apply_rules, single_use_producer
from graphpass.shapes.dims import padded, static_size

_MAX_DEPTH = 6
_GELU_CURVES = {
    "Erf": ("none", Polynomial([0, math.sqrt(0.5)])),
    "Tanh": ("tanh", Polynomial([0, 1, 0, 0.044715]) * math.sqrt(2 / math.pi)),
}

_X, _W, _GAIN, _BIAS, _EPSILON = Pattern(), Pattern(), Pattern(), Pattern(), Number()

_PRODUCT = Op("MatMul", _X, _W)
_GEMM = _PRODUCT + _BIAS

_CURVE = Op("Erf|Tanh", _X)
_GELU_GATE = _CURVE + 1

_MEAN_SQUARE = Op("ReduceMean", _X * _X | Op("Pow", _X, 2), ...)
_RMS = Op("Sqrt", _MEAN_SQUARE + _EPSILON)
_INVERSE_RMS = Op("Reciprocal", _RMS) | Number(1, is_bare=True) / _RMS
_RMS_NORM = (_X / _RMS | _X * _INVERSE_RMS) * _GAIN

_MEAN = Op("ReduceMean", _X, ..., shared=True)
_CENTRED = Op("Sub", _X, _MEAN)

_LAYER_NORM = Op("LayerNormalization", _X, _GAIN)
_LAYER_NORM_WITH_BIAS = _LAYER_NORM + _BIAS


@dataclass(frozen=True)
class Compose(Pass):
    """Put Gemm, Gelu and the normalizations together from their parts, where the opset has them.

    Before:  p = MatMul(x, w); y = Add(p, bias)
    After:   y = Gemm(x, w, bias)
    """

    def run(self, context: Context) -> None:
        apply_rules(context, _RULES, "ops composed")


def _is_float(rewriter: Rewriter, node: ir.Node) -> bool:
    """Low-precision types round between the parts, and not inside the whole."""
    return rewriter.facts[node.outputs[0]].dtype == ir.DataType.FLOAT


def _gemm(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    facts = rewriter.facts
    for match in _GEMM.matches(node.outputs[0]):
        x, w, bias = match[_X], match[_W], match[_BIAS]
        shape = facts[bias].shape
        if shape is None or len(shape) > 2 or not facts[x].rank == facts[w].rank == 2:
            continue
        sizes = zip(padded(shape, 2), facts[match[_PRODUCT]].shape or (), strict=True)
        if _is_float(rewriter, node) and all(own in (1, size) for own, size in sizes):
            return rewriter.op("Gemm", x, w, bias)
    return None


def _transposed_operand(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    for index, flag in enumerate(("transA", "transB")):
        transpose = operand(node, index).producer()
        if transpose is not None and permutation(transpose, 2) == (1, 0):
            gemm = rewriter.like(node, node.inputs)
            gemm.replace_input_with(index, transpose.inputs[0])
            gemm.attributes[flag] = ir.AttrInt64(flag, int(not attribute(node, flag)))
            return gemm.outputs[0]
    return None


def _factors(node: ir.Node, rank: int, depth: int = _MAX_DEPTH) -> tuple[float, list[ir.Value]]:
    """Split a product into its constant and its other factors."""
    constant, others = 1.0, list[ir.Value]()
    for value in operands(node):
        if (number := constant_number(value, rank)) is not None:
            constant *= number
        elif depth and (inner := single_use_producer(value, "Mul")):
            more, rest = _factors(inner, rank, depth - 1)
            constant, others = constant * more, others + rest
        else:
            others.append(value)
    return constant, others


def _polynomial(
    value: ir.Value, x: ir.Value, rank: int, depth: int = _MAX_DEPTH
) -> Polynomial | None:
    if value is x:
        return Polynomial([0, 1])
    if (number := constant_number(value, rank)) is not None:
        return Polynomial([number]) if abs(number) < 1e6 else None
    node = value.producer()
    if node is None or not depth or standard_op(node) not in ("Add", "Mul", "Div", "Pow"):
        return None
    a, b = (_polynomial(source, x, rank, depth - 1) for source in operands(node))
    if a is None or b is None:
        return None
    if node.op_type in ("Add", "Mul"):
        return a + b if node.op_type == "Add" else a * b
    if node.op_type == "Div":
        return a / b.coef[0] if len(b) == 1 and abs(b.coef[0]) > 1e-6 else None
    return a ** int(b.coef[0]) if len(b) == 1 and b.coef[0] in (2, 3) else None


def _gelu(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    """Match x * (1 + curve(polynomial of x)) / 2, in any order."""
    if rewriter.scope.opset < versions.GELU or not _is_float(rewriter, node):
        return None
    rank = rewriter.facts[node.outputs[0]].rank or 0
    constant, factors = _factors(node, rank)
    if constant != 0.5 or len(factors) != 2:
        return None
    for x, gate in (factors, factors[::-1]):
        if (rewriter.facts[x].rank or 0) == rank and (kind := _gelu_kind(gate, x, rank)):
            return rewriter.op("Gelu", x, approximate=kind)
    return None


def _gelu_kind(gate: ir.Value, x: ir.Value, rank: int) -> str | None:
    """Return the approximation by which `gate` is 1 + curve(polynomial of x)."""
    if sole_user(gate) is None:
        return None
    for match in _GELU_GATE.matches(gate, rank):
        kind, wanted = _GELU_CURVES[match.node(_CURVE).op_type]
        found = _polynomial(match[_X], x, rank)
        if found is None or len(found) != len(wanted):
            continue
        if np.allclose(found.coef, wanted.coef, rtol=2e-7, atol=0):
            return kind
    return None


def _norm(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    facts, opset = rewriter.facts, rewriter.scope.opset
    shape = facts[node.outputs[0]].shape
    if shape is None or opset < versions.LAYER_NORM or not _is_float(rewriter, node):
        return None
    for match in _RMS_NORM.matches(node.outputs[0], len(shape)):
        x, gain, epsilon = match[_X], match[_GAIN], match.number(_EPSILON)
        axes = last_axes(match.node(_MEAN_SQUARE), len(shape), opset)
        row = shape[-axes:]
        if not axes or facts[x].shape != shape or facts[gain].shape != row or not static_size(row):
            continue
        centred = _CENTRED.match(x)
        if centred and last_axes(centred.node(_MEAN), len(shape), opset) == axes:
            return rewriter.op("LayerNormalization", centred[_X], gain, axis=-axes, epsilon=epsilon)
        if opset >= versions.RMS_NORM:
            return rewriter.op("RMSNormalization", x, gain, axis=-axes, epsilon=epsilon)
    return None


def _norm_with_bias(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    for match in _LAYER_NORM_WITH_BIAS.matches(node.outputs[0]):
        norm, bias = match.node(_LAYER_NORM), match[_BIAS]
        shape, axis = rewriter.facts[match[_LAYER_NORM]].shape, attribute(norm, "axis", -1)
        if shape is None or constant_tensor(bias) is None or any(map(is_used, norm.outputs[1:])):
            continue
        if _is_float(rewriter, node) and rewriter.facts[bias].shape == shape[axis:]:
            return rewriter.like(norm, [*operands(norm), bias]).outputs[0]
    return None


_RULES: dict[str, list[Rewrite]] = {
    "Add": [_gemm, _norm_with_bias],
    "Gemm": [_transposed_operand],
    "Mul": [_gelu, _norm],
}
