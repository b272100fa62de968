"""torch's activations, comparisons and casts, with the parameter names of the 2018 form."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from graphpass.frontends.torchscript.arithmetic import compare, scaled, where
from graphpass.frontends.torchscript.emitter import Emitter, Operand, Translation
from graphpass.frontends.torchscript.syntax import ConversionError
from graphpass.frontends.torchscript.types import dtype_of_code


def _unary(op_type: str, to_float: bool = True) -> Translation:
    return lambda e, x: e.op(op_type, *e.promoted(x, to_float=to_float))


def _binary(op_type: str) -> Translation:
    return lambda e, a, other: e.op(op_type, *e.promoted(a, other))


def _logical(op_type: str) -> Translation:
    return lambda e, *operands: e.op(op_type, *(e.tensor(x, ir.DataType.BOOL) for x in operands))


def _bitwise(op_type: str) -> Translation:
    def translate(e: Emitter, *operands: Operand) -> ir.Value:
        values = e.promoted(*operands)
        is_bool = e.dtype(values[0]) == ir.DataType.BOOL
        return e.op(op_type if is_bool else f"Bitwise{op_type}", *values)

    return translate


def _rounding(op_type: str) -> Translation:
    return lambda e, x: e.op(op_type, x) if e.is_float(x) else x


def _sign(e: Emitter, x: ir.Value) -> ir.Value:
    sign = e.op("Sign", x)
    return where(e, e.op("IsNaN", x), 0, sign) if e.is_float(x) else sign


def _relu(e: Emitter, x: ir.Value) -> ir.Value:
    return e.op("Relu", x) if e.is_float(x) else _clamp(e, x, min=0)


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


def _leaky_relu(e: Emitter, x: ir.Value, negative_slope: float = 0.01) -> ir.Value:
    return e.op("LeakyRelu", x, alpha=float(negative_slope))


def _softplus(e: Emitter, x: ir.Value, beta: float = 1, threshold: float = 20) -> ir.Value:
    z = scaled(e, x, beta)
    smooth = scaled(e, e.op("Softplus", z), 1 / beta)
    return e.op("Where", compare(e, "Greater", z, threshold), x, smooth)


def _prelu(e: Emitter, x: ir.Value, weight: ir.Value) -> ir.Value:
    return e.op("PRelu", x, e.op("Reshape", weight, [-1] + [1] * (e.rank(x) - 2)))


def _dropout(e: Emitter, x: ir.Value, p: float, train: bool) -> ir.Value:
    if train and p != 0:
        raise ConversionError("this dropout is in training mode. Call .eval() on the module first")
    return x


def _to(e: Emitter, x: ir.Value, *arguments: Any) -> ir.Value:
    """The overloads take a dtype, a device and then a dtype, or another tensor."""
    target = arguments[0]
    starts_with_device = isinstance(target, str) or (target is None and len(arguments) == 4)
    if starts_with_device and len(arguments) > 1:
        target = arguments[1]
    if isinstance(target, ir.Value):
        return e.like(x, target)
    return e.tensor(x, dtype_of_code(target)) if type(target) is int else x


_FLOATING = (
    "Acos Asin Atan Cos Cosh Erf Exp Log Mish Reciprocal Selu Sigmoid Sin Sinh Sqrt Tan Tanh"
)

TRANSLATIONS: dict[str, Translation] = {
    **{name.lower(): _unary(name) for name in _FLOATING.split()},
    **{name.lower(): _unary(name, to_float=False) for name in ("Abs", "Neg")},
    **{name.lower(): _rounding(name) for name in ("Ceil", "Floor", "Round")},
    **{f"logical_{name.lower()}": _logical(name) for name in ("And", "Not", "Or", "Xor")},
    **{f"bitwise_{name.lower()}": _bitwise(name) for name in ("And", "Not", "Or", "Xor")},
    **{f"__{name.lower()}__": _bitwise(name) for name in ("And", "Not", "Or", "Xor")},
    **dict.fromkeys(["dropout", "feature_dropout", "alpha_dropout"], _dropout),
    **dict.fromkeys(["clamp", "clip"], _clamp),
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
    "leaky_relu": _leaky_relu,
    "lt": _binary("Less"),
    "maximum": _binary("Max"),
    "minimum": _binary("Min"),
    "ne": lambda e, a, other: e.op("Not", e.op("Equal", *e.promoted(a, other))),
    "prelu": _prelu,
    "relu": _relu,
    "relu6": lambda e, x: _hardtanh(e, x, 0, 6),
    "rsqrt": lambda e, x: e.op("Reciprocal", e.op("Sqrt", *e.promoted(x, to_float=True))),
    "sign": _sign,
    "silu": lambda e, x: e.op("Mul", x, e.op("Sigmoid", x)),
    "softplus": _softplus,
    "to": _to,
    "type_as": lambda e, x, other: e.like(x, other),
}
