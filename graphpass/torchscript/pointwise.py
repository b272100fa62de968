"""torch's pointwise ops. Parameters have torch's names, which the 2018 form passes by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from graphpass.torchscript.emitter import Emitter, Operand
from graphpass.torchscript.syntax import ConversionError
from graphpass.torchscript.types import dtype_of_code

Rule = Callable[..., Any]
"""Takes the emitter, and then the op's arguments."""


def _unary(op_type: str, to_float: bool = True) -> Rule:
    return lambda e, x: e.op(op_type, *e.promoted(x, to_float=to_float))


def _binary(op_type: str) -> Rule:
    return lambda e, a, other: e.op(op_type, *e.promoted(a, other))


def _logical(op_type: str) -> Rule:
    return lambda e, *operands: e.op(op_type, *(e.tensor(x, ir.DataType.BOOL) for x in operands))


def _bitwise(op_type: str) -> Rule:
    def rule(e: Emitter, *operands: Operand) -> ir.Value:
        values = e.promoted(*operands)
        is_bool = e.dtype(values[0]) == ir.DataType.BOOL
        return e.op(op_type if is_bool else f"Bitwise{op_type}", *values)

    return rule


def _rounding(op_type: str) -> Rule:
    return lambda e, x: e.op(op_type, x) if e.dtype(x).is_floating_point() else x


def scaled(e: Emitter, x: ir.Value, factor: Operand) -> ir.Value:
    return x if factor == 1 else e.op("Mul", x, e.like(factor, x))


def add(e: Emitter, x: Operand, other: Operand, alpha: Operand = 1) -> ir.Value:
    a, b = e.promoted(x, other)
    return (
        e.op("Or", a, b) if e.dtype(a) == ir.DataType.BOOL else e.op("Add", a, scaled(e, b, alpha))
    )


def sub(e: Emitter, x: Operand, other: Operand, alpha: Operand = 1) -> ir.Value:
    a, b = e.promoted(x, other)
    return e.op("Sub", a, scaled(e, b, alpha))


def mul(e: Emitter, x: Operand, other: Operand) -> ir.Value:
    a, b = e.promoted(x, other)
    return e.op("And" if e.dtype(a) == ir.DataType.BOOL else "Mul", a, b)


def div(e: Emitter, x: Operand, other: Operand, rounding_mode: str | None = None) -> ir.Value:
    a, b = e.promoted(x, other, to_float=rounding_mode is None)
    if not e.dtype(a).is_floating_point():  # ONNX's Div truncates, and its Mod floors
        return e.op("Div", e.op("Sub", a, e.op("Mod", a, b)) if rounding_mode == "floor" else a, b)
    quotient = e.op("Div", a, b)
    if rounding_mode is None:
        return quotient
    return e.op("Floor", quotient) if rounding_mode == "floor" else _trunc(e, quotient)


def _trunc(e: Emitter, x: ir.Value) -> ir.Value:
    return e.op("Where", e.op("Less", x, e.like(0, x)), e.op("Ceil", x), e.op("Floor", x))


def _remainder(e: Emitter, x: Operand, other: Operand) -> ir.Value:
    a, b = e.promoted(x, other)
    if e.dtype(a).is_floating_point():
        return e.op("Sub", a, e.op("Mul", div(e, a, b, "floor"), b))
    return e.op("Mod", a, b)


def _clamp(
    e: Emitter, x: ir.Value, min: Operand | None = None, max: Operand | None = None
) -> ir.Value:
    # Clip would also turn an infinity on the open side into the largest float.
    for op_type, bound in (("Max", min), ("Min", max)):
        if bound is not None:
            x = e.op(op_type, *e.promoted(x, bound))
    return x


def _hardtanh(e: Emitter, x: ir.Value, min_val: float = -1, max_val: float = 1) -> ir.Value:
    return e.op("Clip", x, e.like(min_val, x), e.like(max_val, x))


def _elu(
    e: Emitter, x: ir.Value, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> ir.Value:
    if input_scale != 1:
        raise ConversionError("elu with an input_scale is not supported")
    return scaled(e, e.op("Elu", x, alpha=float(alpha)), scale)


def _softplus(e: Emitter, x: ir.Value, beta: float = 1, threshold: float = 20) -> ir.Value:
    z = scaled(e, x, beta)
    smooth = scaled(e, e.op("Softplus", z), 1 / beta)
    return e.op("Where", e.op("Greater", z, e.like(threshold, x)), x, smooth)


def _prelu(e: Emitter, x: ir.Value, weight: ir.Value) -> ir.Value:
    return e.op("PRelu", x, e.op("Reshape", weight, [-1] + [1] * (e.rank(x) - 2)))


def where(e: Emitter, condition: ir.Value, x: Operand, other: Operand) -> ir.Value:
    test, (a, b) = e.tensor(condition, ir.DataType.BOOL), e.promoted(x, other)
    if all(not isinstance(v, ir.Value) for v in (x, other)) and e.dtype(a).is_floating_point():
        a, b = (e.tensor(value, ir.DataType.FLOAT) for value in (x, other))
    if e.dtype(a) == ir.DataType.BOOL:  # onnxruntime has no Where for bools
        return e.op("Or", e.op("And", test, a), e.op("And", e.op("Not", test), b))
    return e.op("Where", test, a, b)


def _dropout(e: Emitter, x: ir.Value, p: float, train: bool) -> ir.Value:
    if train and p != 0:
        raise ConversionError("this dropout is in training mode. Call .eval() on the module first")
    return x


def _to(e: Emitter, x: ir.Value, *arguments: Any) -> ir.Value:
    """The overloads take a dtype, a device and then a dtype, or another tensor."""
    first, *rest = arguments
    target = rest[0] if isinstance(first, str) and rest else first
    if isinstance(target, ir.Value):
        return e.like(x, target)
    return e.tensor(x, dtype_of_code(target)) if type(target) is int else x


_FLOATING = (
    "Acos Asin Atan Cos Cosh Erf Exp Log Mish Reciprocal Selu Sigmoid Sin Sinh Sqrt Tan Tanh"
)

RULES: dict[str, Rule] = {
    **{name.lower(): _unary(name) for name in _FLOATING.split()},
    **{name.lower(): _unary(name, to_float=False) for name in ("Abs", "Neg", "Relu", "Sign")},
    **{name.lower(): _rounding(name) for name in ("Ceil", "Floor", "Round")},
    **{f"logical_{name.lower()}": _logical(name) for name in ("And", "Not", "Or", "Xor")},
    **{f"bitwise_{name.lower()}": _bitwise(name) for name in ("And", "Not", "Or", "Xor")},
    **{f"__{name.lower()}__": _bitwise(name) for name in ("And", "Not", "Or", "Xor")},
    **dict.fromkeys(["dropout", "feature_dropout", "alpha_dropout"], _dropout),
    **dict.fromkeys(["clamp", "clip"], _clamp),
    **dict.fromkeys(["div", "true_divide"], div),
    **dict.fromkeys(["floor_divide", "floordiv"], lambda e, a, b: div(e, a, b, "floor")),
    "add": add,
    "addcdiv": lambda e, x, a, b, value=1: add(e, x, div(e, a, b), value),
    "addcmul": lambda e, x, a, b, value=1: add(e, x, mul(e, a, b), value),
    "clamp_max": lambda e, x, max: _clamp(e, x, max=max),
    "clamp_min": lambda e, x, min: _clamp(e, x, min=min),
    "clone": lambda e, x, memory_format=None: x,
    "elu": _elu,
    "eq": _binary("Equal"),
    "ge": _binary("GreaterOrEqual"),
    "gelu": lambda e, x, approximate="none": e.op("Gelu", x, approximate=approximate),
    "gt": _binary("Greater"),
    "hardsigmoid": lambda e, x: e.op("HardSigmoid", x, alpha=1 / 6),
    "hardswish": _unary("HardSwish"),
    "hardtanh": _hardtanh,
    "isinf": _unary("IsInf"),
    "isnan": _unary("IsNaN"),
    "le": _binary("LessOrEqual"),
    "leaky_relu": lambda e, x, negative_slope=0.01: e.op(
        "LeakyRelu", x, alpha=negative_slope + 0.0
    ),
    "lerp": lambda e, x, end, weight: add(e, x, mul(e, sub(e, end, x), weight)),
    "lt": _binary("Less"),
    "masked_fill": lambda e, x, mask, value: where(e, mask, e.like(value, x), x),
    "maximum": _binary("Max"),
    "minimum": _binary("Min"),
    "mul": mul,
    "ne": lambda e, a, other: e.op("Not", e.op("Equal", *e.promoted(a, other))),
    "pow": lambda e, x, exponent: e.op("Pow", *e.promoted(x, exponent)),
    "prelu": _prelu,
    "relu6": lambda e, x: _hardtanh(e, x, 0, 6),
    "remainder": _remainder,
    "rsqrt": lambda e, x: e.op("Reciprocal", e.op("Sqrt", *e.promoted(x, to_float=True))),
    "rsub": lambda e, x, other, alpha=1: sub(e, other, x, alpha),
    "silu": lambda e, x: e.op("Mul", x, e.op("Sigmoid", x)),
    "softplus": _softplus,
    "square": lambda e, x: e.op("Mul", x, x),
    "sub": sub,
    "to": _to,
    "trunc": _trunc,
    "type_as": lambda e, x, other: e.like(x, other),
    "where": where,
}
