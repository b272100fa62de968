"""A formula gives a pointwise op in primitives, with onnxruntime's NaN, Inf and signed zero."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from graphpass.kernels.expressions import Expr, select
from graphpass.kernels.loop import Apply
from graphpass.kernels.rows import ROW_FORMULAS
from graphpass.kernels.types import FLOAT16, Scalar, UnsupportedError, element_type, exact_storage
from graphpass.ops.contrib import contrib_op
from graphpass.ops.standard import attribute, standard_op

_FLOAT_MAX = float(np.finfo(np.float32).max)

Formula = Callable[..., Expr]
"""A formula takes the node, for its attributes, and then an expression for each input."""


def compute(node: ir.Node, operands: Sequence[Expr | None]) -> Expr:
    formula = FORMULAS.get(name := standard_op(node) or "") or ROW_FORMULAS.get(name)
    formula = formula or CONTRIB_FORMULAS.get(contrib_op(node) or "")
    if formula is None:
        raise UnsupportedError(f"the op {node.op_type}")
    return formula(node, *operands)


def require_computed_types(
    node: ir.Node, dtype_of: Callable[[ir.Value], ir.DataType | None]
) -> None:
    """Refuse an op on a type that kernels only move or cast from."""
    if node.op_type == "Cast":
        return
    for value in filter(None, [*node.inputs, *node.outputs]):
        dtype = dtype_of(value)
        if dtype is not None and not element_type(dtype).is_computed:
            raise UnsupportedError(f"{dtype.name.lower()}, other than as the source of a Cast")


def _primitive(name: str) -> Formula:
    return lambda node, first, *rest: first.apply(name, *rest)


def _add(a: Expr, b: Expr) -> Expr:
    for expr, other in ((a, b), (b, a)):
        source = expr.instruction
        if isinstance(source, Apply) and source.primitive == "erf" and other.is_immediate(1):
            return expr.recorder.expr(source.operands[0]).apply("erf_plus_one")
    return a + b


def _variadic(name: str) -> Formula:
    return lambda node, *operands: functools.reduce(lambda a, b: a.apply(name, b), operands)


def _cast(node: ir.Node, x: Expr) -> Expr:
    target = element_type(ir.DataType(attribute(node, "to")))
    if target == FLOAT16:
        return x.to(Scalar.F32).apply("round_to_f16")
    if target != exact_storage(target.arithmetic):  # a register would keep what the Cast drops
        raise UnsupportedError(f"a Cast to {target.onnx.name.lower()}")
    return x.to(target.arithmetic)


def _clamp(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    x = select(x < low, x.like(low), x)
    return select(x > high, x.like(high), x)


def _clip(node: ir.Node, x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    if x.dtype != Scalar.F32:
        x = x if low is None else x.apply("max", low)
        return x if high is None else x.apply("min", high)
    # An absent bound is the largest float, so an infinity does not pass it.
    return _clamp(
        x, low or attribute(node, "min", -_FLOAT_MAX), high or attribute(node, "max", _FLOAT_MAX)
    )


def _pow(node: ir.Node, x: Expr, exponent: Expr) -> Expr:
    if x.dtype == Scalar.F32 and exponent.is_immediate(2):
        return x * x
    if x.dtype == Scalar.F32 and exponent.is_immediate(3):
        return x * x * x
    return x.apply("pow", exponent)


def _gelu(x: Expr, by_tanh: bool) -> Expr:
    if by_tanh:
        curve = ((x * x * 0.044715 + 1) * x * math.sqrt(2 / math.pi)).apply("tanh")
    else:
        curve = (x * math.sqrt(0.5)).apply("erf")
    return x * 0.5 * _add(curve, x.like(1))


def _softplus(node: ir.Node, x: Expr) -> Expr:
    return x.apply("max", 0) + (-x.apply("abs")).apply("exp").apply("log1p")


def _elu(node: ir.Node, x: Expr) -> Expr:
    return select(x >= 0, x, x.apply("expm1") * attribute(node, "alpha", 1.0))


def _selu(node: ir.Node, x: Expr) -> Expr:
    alpha: float = attribute(node, "alpha", 1.6732632423543772)
    gamma: float = attribute(node, "gamma", 1.0507009873554805)
    return select(x > 0, x, x.apply("expm1") * alpha + 0) * gamma


def _celu(node: ir.Node, x: Expr) -> Expr:
    alpha: float = attribute(node, "alpha", 1.0)
    return x.apply("max", 0) + ((x / alpha).apply("expm1") * alpha).apply("min", 0) + 0


def _sign(node: ir.Node, x: Expr) -> Expr:
    return select(x > 0, x.like(1), select(x < 0, x.like(-1), x + 0))


def _is_inf(node: ir.Node, x: Expr) -> Expr:
    if x.dtype != Scalar.F32:
        raise UnsupportedError(f"IsInf of {x.dtype}")
    # Nothing equals a NaN.
    above = x.equals(math.inf if attribute(node, "detect_positive", 1) else math.nan)
    below = x.equals(-math.inf if attribute(node, "detect_negative", 1) else math.nan)
    return above.apply("or", below)


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return _clamp(x * alpha + beta, 0, 1)


_SAME_NAME = "Abs And Ceil Cos Div Erf Exp Floor Log Mul Neg Not Or Round Sigmoid Sin Sqrt"

FORMULAS: dict[str, Formula] = {
    **{name: _primitive(name.lower()) for name in [*_SAME_NAME.split(), "Tanh", "Xor"]},
    "Add": lambda node, a, b: _add(a, b),
    "Cast": _cast,
    "Celu": _celu,
    "Clip": _clip,
    "Elu": _elu,
    "Equal": lambda node, a, b: a.equals(b),
    "Gelu": lambda node, x: _gelu(x, attribute(node, "approximate", "none") == "tanh"),
    "Greater": lambda node, a, b: a > b,
    "GreaterOrEqual": lambda node, a, b: a >= b,
    "HardSigmoid": lambda node, x: _hard_sigmoid(
        x, attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    ),
    "HardSwish": lambda node, x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "IsInf": _is_inf,
    "IsNaN": lambda node, x: x.equals(x).apply("not"),
    "LeakyRelu": lambda node, x: select(x >= 0, x, x * attribute(node, "alpha", 0.01)),
    "Less": lambda node, a, b: a < b,
    "LessOrEqual": lambda node, a, b: a <= b,
    "Max": _variadic("max"),
    "Mean": lambda node, *operands: _variadic("add")(node, *operands) / len(operands),
    "Min": _variadic("min"),
    "Mish": lambda node, x: x * _softplus(node, x).apply("tanh"),
    "PRelu": lambda node, x, slope: select(x >= 0, x, x * slope),
    "Pow": _pow,
    "Reciprocal": lambda node, x: x.like(1) / x,
    "Relu": lambda node, x: select(x < 0, x.like(0), x),
    "Selu": _selu,
    "Sign": _sign,
    "Softplus": _softplus,
    "Softsign": lambda node, x: x / (x.apply("abs") + 1),
    "Sub": lambda node, a, b: a.centred() if b.is_mean_of(a) else a - b,
    "Sum": _variadic("add"),
    "Swish": lambda node, x: x * (x * attribute(node, "alpha", 1.0)).apply("sigmoid"),
    "ThresholdedRelu": lambda node, x: select(x > attribute(node, "alpha", 1.0), x, 0),
    "Where": lambda node, condition, a, b: select(condition, a, b),
}

CONTRIB_FORMULAS: dict[str, Formula] = {
    "BiasGelu": lambda node, x, bias: _gelu(x + bias, by_tanh=False),
    "FastGelu": lambda node, x, bias=None: _gelu(x if bias is None else x + bias, by_tanh=True),
    "Gelu": lambda node, x: _gelu(x, by_tanh=False),
    "QuickGelu": lambda node, x: x * (x * attribute(node, "alpha", 1.702)).apply("sigmoid"),
}
"""The ops of onnxruntime's own domain. A bias has to stay a vector, so no Expand precedes it."""
