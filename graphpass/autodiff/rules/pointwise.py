"""Each pointwise gradient has the shape of `g`, and the sweep undoes the broadcasts."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphpass.autodiff.tape import Backward, Traced

PointwiseRule = Callable[[Backward, int], Traced | None]


def _divide(s: Backward, index: int) -> Traced:
    share = s.g / s.input(1)
    return -(share * s.y) if index else share


def _power(s: Backward, index: int) -> Traced:
    exponent = s.input(1).cast_like(s.x)
    if index:
        return (s.g * s.y * s.x.op("Log")).unless(s.x.op("Equal", 0)).cast_like(s.input(1))
    return (s.g * exponent * s.x.op("Pow", exponent - 1)).unless(exponent.op("Equal", 0))


def _extremum(s: Backward, index: int) -> Traced:
    """Operands that tie share the gradient equally."""
    hits = [s.input(i).op("Equal", s.y).cast_like(s.g) for i in range(len(s.node.inputs))]
    return s.g * hits[index] / sum(hits[1:], hits[0])


def _clip(s: Backward, index: int) -> Traced:
    is_inside = s.x.op("Equal", s.y)
    if index == 0:
        return s.g.where(is_inside)
    clipped = s.g.unless(is_inside)
    if (high := s.optional(2)) is None:
        return clipped
    is_high = s.y.op("Equal", high)
    return clipped.where(is_high) if index == 2 else clipped.unless(is_high)


def _bell(x: Traced) -> Traced:
    return (-(x * x)).op("Exp") * (2 / math.sqrt(math.pi))


def _gelu(s: Backward, index: int) -> Traced:
    x = s.x
    if s.attribute("approximate", "none") == "tanh":
        root = math.sqrt(2 / math.pi)
        curve = ((x * x * 0.044715 + 1) * x * root).op("Tanh")
        slope = (1 - curve * curve) * (x * x * (3 * 0.044715) + 1) * root
    else:
        curve, slope = (x * math.sqrt(0.5)).op("Erf"), _bell(x * math.sqrt(0.5)) * math.sqrt(0.5)
    return s.g * (curve + 1 + x * slope) * 0.5


def _selu(s: Backward, index: int) -> Traced:
    alpha = s.float_attribute("alpha")
    gamma = s.float_attribute("gamma")
    return s.g * (s.y + alpha * gamma).unless(s.y > 0, gamma)


def _hard_swish(s: Backward, index: int) -> Traced:
    return s.g * (s.x / 3 + 0.5).where(s.x < 3, 1).where(s.x > -3)


def _mish(s: Backward, index: int) -> Traced:
    gate = s.x.op("Softplus").op("Tanh")
    return s.g * (gate + s.x * (1 - gate * gate) * s.x.op("Sigmoid"))


def _swish(s: Backward, index: int) -> Traced:
    scaled: Traced = s.x * s.float_attribute("alpha")
    gate: Traced = scaled.op("Sigmoid")
    return s.g * gate * (scaled * (1 - gate) + 1)


def _prelu(s: Backward, index: int) -> Traced:
    return (s.g * s.x).unless(s.x > 0) if index else s.g.where(s.x > 0, s.g * s.input(1))


def _softsign(s: Backward, index: int) -> Traced:
    rest = 1 - s.y.op("Abs")
    return s.g * rest * rest


def _zero(s: Backward, index: int) -> None:
    return None


# Where the result tells as much as the input, it is used: the next op's rule often needs it too.
RULES: dict[str, PointwiseRule] = {
    **dict.fromkeys(["Add", "Identity", "Sum"], lambda s, i: s.g),
    **dict.fromkeys(["Ceil", "Floor", "Round", "Sign"], _zero),
    **dict.fromkeys(["Max", "Min"], _extremum),
    **dict.fromkeys(["Cast", "CastLike"], lambda s, i: None if i else s.g.cast_like(s.x)),
    "Abs": lambda s, i: s.g * s.x.op("Sign"),
    "Atan": lambda s, i: s.g / (s.x * s.x + 1),
    "Celu": lambda s, i: s.g * (s.y / s.float_attribute("alpha") + 1).unless(s.x > 0, 1),
    "Clip": _clip,
    "Cos": lambda s, i: -(s.g * s.x.op("Sin")),
    "Div": _divide,
    "Elu": lambda s, i: s.g * (s.y + s.float_attribute("alpha")).unless(s.x > 0, 1),
    "Erf": lambda s, i: s.g * _bell(s.x),
    "Exp": lambda s, i: s.g * s.y,
    "Gelu": _gelu,
    "HardSigmoid": lambda s, i: (s.g * s.float_attribute("alpha")).where(s.y * (1 - s.y) > 0),
    "HardSwish": _hard_swish,
    "LeakyRelu": lambda s, i: s.g.where(s.x > 0, s.g * s.float_attribute("alpha")),
    "Log": lambda s, i: s.g / s.x,
    "Mean": lambda s, i: s.g / len(s.node.inputs),
    "Mish": _mish,
    "Mul": lambda s, i: s.g * s.input(1 - i),
    "Neg": lambda s, i: -s.g,
    "PRelu": _prelu,
    "Pow": _power,
    "Reciprocal": lambda s, i: -(s.g * s.y * s.y),
    "Relu": lambda s, i: s.g.where(s.y > 0),
    "Selu": _selu,
    "Sigmoid": lambda s, i: s.g * s.y * (1 - s.y),
    "Sin": lambda s, i: s.g * s.x.op("Cos"),
    "Softplus": lambda s, i: s.g * s.x.op("Sigmoid"),
    "Softsign": _softsign,
    "Sqrt": lambda s, i: s.g / (s.y * 2),
    "Sub": lambda s, i: -s.g if i else s.g,
    "Swish": _swish,
    "Tanh": lambda s, i: s.g * (1 - s.y * s.y),
    "ThresholdedRelu": lambda s, i: s.g.where(s.x > s.float_attribute("alpha")),
    "Where": lambda s, i: s.g.where(s.x) if i == 1 else s.g.unless(s.x),
}
