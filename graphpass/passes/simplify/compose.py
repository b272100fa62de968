"""Exporters spell out ops that runtimes have a kernel for. This pass finds them again."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial

from graphpass.graph.constants import constant_scalar, constant_tensor
from graphpass.graph.walk import operand, operands
from graphpass.ops import versions
from graphpass.ops.standard import attribute, constant_ints, produced_by, standard_op
from graphpass.passes.base import Context, Pass
from graphpass.passes.rewrite import Rewrite, Rewriter, apply_rules, either_way, single_use_producer
from graphpass.shapes.dims import padded, static_size

_MAX_DEPTH = 6
_GELU_CURVES = {
    "Erf": ("none", Polynomial([0, math.sqrt(0.5)])),
    "Tanh": ("tanh", Polynomial([0, 1, 0, 0.044715]) * math.sqrt(2 / math.pi)),
}


@dataclass(frozen=True)
class Compose(Pass):
    """Put Gemm, Gelu and the normalizations together from their parts, where the opset has them.

    Before:  p = MatMul(x, w); y = Add(p, bias)
    After:   y = Gemm(x, w, bias)
    """

    def run(self, context: Context) -> None:
        apply_rules(context, _RULES, "ops composed")


def _is_float(rewriter: Rewriter, node: ir.Node) -> bool:
    """Narrower types round between the parts, and not inside the whole."""
    return rewriter.facts[node.outputs[0]].dtype == ir.DataType.FLOAT


def _number(value: ir.Value | None, rank: int) -> float | None:
    """Return a constant that adds no axis to a tensor of this rank."""
    scalar = constant_scalar(value)
    return float(scalar.item()) if scalar is not None and scalar.ndim <= rank else None


def _gemm(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    facts = rewriter.facts
    if not _is_float(rewriter, node):
        return None
    for product, bias in either_way(node):
        matmul, shape = single_use_producer(product, "MatMul"), facts[bias].shape
        if matmul is None or shape is None or len(shape) > 2:
            continue
        if any(facts[v].rank != 2 for v in operands(matmul)):
            continue
        if all(
            own in (1, size)
            for own, size in zip(padded(shape, 2), facts[product].shape or (), strict=True)
        ):
            return rewriter.op("Gemm", *matmul.inputs, bias)
    return None


def _transposed_operand(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    for index, flag in enumerate(("transA", "transB")):
        transpose = produced_by(node.inputs[index], "Transpose")
        if transpose is not None and list(attribute(transpose, "perm", [1, 0])) == [1, 0]:
            gemm = rewriter.like(node, node.inputs)
            gemm.replace_input_with(index, transpose.inputs[0])
            gemm.attributes[flag] = ir.AttrInt64(flag, int(not attribute(node, flag)))
            return gemm.outputs[0]
    return None


def _factors(node: ir.Node, rank: int, depth: int = _MAX_DEPTH) -> tuple[float, list[ir.Value]]:
    """Split a product into its constant and its other factors."""
    constant, others = 1.0, list[ir.Value]()
    for value in operands(node):
        if (number := _number(value, rank)) is not None:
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
    if (number := _number(value, rank)) is not None:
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
    for result, one in either_way(single_use_producer(gate, "Add")):
        curve = single_use_producer(result, *_GELU_CURVES)
        if curve is None or _number(one, rank) != 1:
            continue
        kind, wanted = _GELU_CURVES[curve.op_type]
        found = _polynomial(operand(curve, 0), x, rank)
        if found is None or len(found) != len(wanted):
            continue
        if np.allclose(found.coef, wanted.coef, rtol=2e-7, atol=0):
            return kind
    return None


def _row_axes(mean: ir.Node | None, rank: int) -> int:
    """Return how many of the last axes a ReduceMean runs over, or 0 if it is any other."""
    axes = constant_ints(mean, "axes", 1) if mean and attribute(mean, "keepdims", 1) else None
    ends = sorted(axis - rank if axis >= 0 else axis for axis in axes or ())
    return len(ends) if ends == list(range(-len(ends), 0)) and len(ends) <= rank else 0


def _divided(value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    if (division := single_use_producer(value, "Div")) is not None:
        return operand(division, 0), operand(division, 1)
    product = single_use_producer(value, "Mul")
    for dividend, factor in either_way(product):
        if (inverse := single_use_producer(factor, "Reciprocal", "Div")) is None:
            continue
        if inverse.op_type == "Reciprocal" or _number(inverse.inputs[0], 0) == 1:
            return dividend, operands(inverse)[-1]
    return None


def _rms_scaled(value: ir.Value, rank: int) -> tuple[ir.Value, int, float] | None:
    """Match x / sqrt(mean(x * x) + epsilon), and return x, the number of axes and epsilon."""
    x, divisor = _divided(value) or (None, None)
    root = single_use_producer(divisor, "Sqrt")
    add = root and single_use_producer(root.inputs[0], "Add")
    for variance, floor in either_way(add):
        mean, epsilon = single_use_producer(variance, "ReduceMean"), _number(floor, rank)
        square = mean and single_use_producer(mean.inputs[0], "Pow", "Mul")
        if x is None or epsilon is None or square is None or square.inputs[0] is not x:
            continue
        is_square = (
            square.inputs[1] is x
            if square.op_type == "Mul"
            else _number(square.inputs[1], rank) == 2
        )
        if is_square and (axes := _row_axes(mean, rank)):
            return x, axes, epsilon
    return None


def _uncentred(value: ir.Value, rank: int, axes: int) -> ir.Value | None:
    """Match x - mean(x) over this many of the last axes, and return x."""
    difference = produced_by(value, "Sub")
    if difference is None:
        return None
    x, mean = difference.inputs[0], produced_by(difference.inputs[1], "ReduceMean")
    return x if mean and mean.inputs[0] is x and _row_axes(mean, rank) == axes else None


def _norm(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    facts, opset = rewriter.facts, rewriter.scope.opset
    shape = facts[node.outputs[0]].shape
    if shape is None or opset < versions.LAYER_NORM or not _is_float(rewriter, node):
        return None
    for normal, gain in either_way(node):
        if (match := _rms_scaled(normal, len(shape))) is None:
            continue
        x, axes, epsilon = match
        row = shape[-axes:]
        if facts[x].shape != shape or facts[gain].shape != row or not static_size(row):
            continue
        if (uncentred := _uncentred(x, len(shape), axes)) is not None:
            return rewriter.op("LayerNormalization", uncentred, gain, axis=-axes, epsilon=epsilon)
        if opset >= versions.RMS_NORM:
            return rewriter.op("RMSNormalization", x, gain, axis=-axes, epsilon=epsilon)
    return None


def _norm_with_bias(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    if not _is_float(rewriter, node):
        return None
    for normal, bias in either_way(node):
        norm = single_use_producer(normal, "LayerNormalization")
        if norm is None or len(operands(norm)) > 2 or constant_tensor(bias) is None:
            continue
        shape, axis = rewriter.facts[normal].shape, attribute(norm, "axis", -1)
        if shape is not None and rewriter.facts[bias].shape == shape[axis:]:
            return rewriter.like(norm, [*operands(norm), bias]).outputs[0]
    return None


_RULES: dict[str, list[Rewrite]] = {
    "Add": [_gemm, _norm_with_bias],
    "Gemm": [_transposed_operand],
    "Mul": [_gelu, _norm],
}
