"""torch's arithmetic and selection. Parameters have torch's names, as the 2018 form uses them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphpass.frontends.torchscript.emitter import Emitter, Operand, Translation
from graphpass.frontends.torchscript.promotion import HALVES, Priority

_T = ir.DataType


def where(e: Emitter, condition: ir.Value, x: Operand, other: Operand) -> ir.Value:
    test, dtype = e.tensor(condition, _T.BOOL), e.common_type(x, other)
    if dtype == _T.DOUBLE and e.are_numbers(x, other):
        dtype = _T.FLOAT
    a, b = e.tensor(x, dtype), e.tensor(other, dtype)
    if dtype == _T.BOOL:  # onnxruntime has no Where for bools.
        return e.op("Or", e.op("And", test, a), e.op("And", e.op("Not", test), b))
    return e.op("Where", test, a, b)


def compare(e: Emitter, op_type: str, x: ir.Value, number: float) -> ir.Value:
    return e.op(op_type, x, e.like(number, x))


def scaled(e: Emitter, x: ir.Value, factor: Operand) -> ir.Value:
    return x if factor == 1 else mul(e, x, e.like(factor, x))


def add(e: Emitter, x: Operand, other: Operand, alpha: Operand = 1) -> ir.Value:
    a, b = e.promoted(x, other)
    return e.op("Or" if e.dtype(a) == _T.BOOL else "Add", a, scaled(e, b, alpha))


def sub(e: Emitter, x: Operand, other: Operand, alpha: Operand = 1) -> ir.Value:
    a, b = e.promoted(x, other)
    return e.op("Sub", a, scaled(e, b, alpha))


def _factors(
    e: Emitter, x: Operand, other: Operand, dtype: ir.DataType
) -> tuple[ir.Value, ir.Value]:
    """torch does not round a scalar to half precision before it multiplies or divides by it."""
    if dtype in HALVES and e.priority(other) != Priority.TENSOR and not _fits(e, other, dtype):
        return e.widened(e.tensor(x, dtype)), e.tensor(other, _T.FLOAT)
    return e.tensor(x, dtype), e.tensor(other, dtype)


def _fits(e: Emitter, scalar: Operand, dtype: ir.DataType) -> bool:
    if (number := e.known(scalar)) is None:
        return e.common_type(scalar) == dtype
    with np.errstate(over="ignore"):
        return bool(float(np.array(number).astype(dtype.numpy())) == number)


def mul(e: Emitter, x: Operand, other: Operand) -> ir.Value:
    if e.are_numbers(x) and not e.are_numbers(other):
        x, other = other, x
    dtype = e.common_type(x, other)
    product = e.op("And" if dtype == _T.BOOL else "Mul", *_factors(e, x, other, dtype))
    return e.tensor(product, dtype)


def div(e: Emitter, x: Operand, other: Operand, rounding_mode: str | None = None) -> ir.Value:
    dtype = e.common_type(x, other, to_float=rounding_mode is None)
    a, b = _factors(e, x, other, dtype)
    if rounding_mode != "floor":
        quotient = e.op("Div", a, b)
        return e.tensor(quotient if rounding_mode is None else trunc(e, quotient), dtype)
    if dtype.is_floating_point():
        return e.tensor(_floor_divide_floats(e, e.widened(a), e.widened(b)), dtype)
    return _floor_divide_ints(e, a, b)


def floordiv(e: Emitter, x: Operand, other: Operand) -> ir.Value:
    """This is `//` for TorchScript's numbers, which floors a quotient that is already rounded."""
    a, b = e.promoted(x, other)
    if e.is_float(a):
        return e.op("Floor", e.op("Div", a, b))
    return e.op("Div", e.op("Sub", a, e.op("Mod", a, b)), b)


def _floor_divide_ints(e: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
    """ONNX's Div truncates and its Mod floors. Subtracting the Mod first could overflow."""
    quotient = e.op("Div", a, b)
    rest = e.op("Sub", a, e.op("Mul", quotient, b))
    was_rounded_up = e.op("Not", e.op("Equal", rest, e.op("Mod", a, b)))
    return e.op("Sub", quotient, e.like(was_rounded_up, a))


def _floor_divide_floats(e: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
    """The floor of the rounded quotient can be one too large: 1 // 0.1 is 9."""
    rest = e.op("Mod", a, b, fmod=1)
    truncated = e.op("Round", e.op("Div", e.op("Sub", a, rest), b))
    floored = e.op("Sub", truncated, e.like(_differ_in_sign(e, rest, b), a))
    return e.op("Where", compare(e, "Equal", b, 0), e.op("Div", a, b), floored)


def _differ_in_sign(e: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
    return compare(e, "Less", e.op("Mul", e.op("Sign", a), e.op("Sign", b)), 0)


def _remainder(e: Emitter, x: Operand, other: Operand) -> ir.Value:
    a, b = e.promoted(x, other)
    if not e.is_float(a):
        return e.op("Mod", a, b)
    rest = e.op("Mod", a, b, fmod=1)
    return e.op("Where", _differ_in_sign(e, rest, b), e.op("Add", rest, b), rest)


def trunc(e: Emitter, x: ir.Value) -> ir.Value:
    if not e.is_float(x):
        return x
    return e.op("Where", compare(e, "Less", x, 0), e.op("Ceil", x), e.op("Floor", x))


def _pow(e: Emitter, x: Operand, exponent: Operand) -> ir.Value:
    base, power = e.promoted(x, exponent, to_float=e.are_numbers(x, exponent))
    known = e.known(exponent)
    if not e.is_float(base):
        if known is not None and known >= 0:
            return _constant_power(e, base, int(known))
        return _integer_power(e, base, power)
    if known in (0.5, -0.5) and e.dtype(base) != _T.FLOAT16:
        root = e.op("Sqrt", base)  # torch takes a root, which differs from a power at -inf.
        return root if known > 0 else e.op("Reciprocal", root)
    return e.op("Pow", base, power)


def _constant_power(e: Emitter, base: ir.Value, exponent: int) -> ir.Value:
    """onnxruntime's Pow takes integers through a double, so this squares and multiplies."""
    if exponent == 0:
        return e.op("Expand", e.like(1, base), e.op("Shape", base))
    result = base
    for bit in f"{exponent:b}"[1:]:
        result = mul(e, result, result)
        if bit == "1":
            result = mul(e, result, base)
    return result


def _integer_power(e: Emitter, base: ir.Value, exponent: ir.Value) -> ir.Value:
    result, square = e.like(1, base), base
    for bit in range(int(np.iinfo(e.dtype(base).numpy()).max).bit_length()):
        is_set = e.op("BitwiseAnd", exponent, e.like(1 << bit, base))
        result = mul(e, result, where(e, is_set, square, 1))
        square = mul(e, square, square)
    is_unit = compare(e, "Equal", e.op("Abs", base), 1)
    is_fraction = e.op("And", compare(e, "Less", exponent, 0), e.op("Not", is_unit))
    return where(e, is_fraction, 0, result)


def _lerp(e: Emitter, x: ir.Value, end: ir.Value, weight: Operand) -> ir.Value:
    """torch starts from the nearer end, so that a weight of 1 gives exactly `end`."""
    dtype = e.common_type(x, end)
    x, end = e.widened(x), e.widened(end)
    distance, share = sub(e, end, x), e.like(weight, x)
    from_start = add(e, x, mul(e, distance, share))
    from_end = sub(e, end, mul(e, distance, sub(e, 1, share)))
    if (known := e.known(weight)) is not None:
        return e.tensor(from_start if abs(known) < 0.5 else from_end, dtype)
    is_near_start = compare(e, "Less", e.op("Abs", share), 0.5)
    return e.tensor(where(e, is_near_start, from_start, from_end), dtype)


def _adding(combine: Translation) -> Translation:
    def translate(
        e: Emitter, x: ir.Value, a: ir.Value, b: ir.Value, value: Operand = 1
    ) -> ir.Value:
        dtype = e.common_type(x, a, b)
        x, a, b = (e.widened(operand) for operand in e.promoted(x, a, b))
        return e.tensor(add(e, x, combine(e, scaled(e, a, value), b)), dtype)

    return translate


TRANSLATIONS: dict[str, Translation] = {
    **dict.fromkeys(["div", "true_divide"], div),
    "add": add,
    "addcdiv": _adding(div),
    "addcmul": _adding(mul),
    "floor_divide": lambda e, x, other: div(e, x, other, "floor"),
    "floordiv": floordiv,
    "lerp": _lerp,
    "masked_fill": lambda e, x, mask, value: where(e, mask, e.like(value, x), x),
    "mul": mul,
    "pow": _pow,
    "remainder": _remainder,
    "rsub": lambda e, x, other, alpha=1: sub(e, other, x, alpha),
    "square": lambda e, x: _constant_power(e, e.promoted(x, 2)[0], 2),
    "sub": sub,
    "trunc": trunc,
    "where": where,
}
