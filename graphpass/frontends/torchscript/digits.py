"""Finding the scalars that lost digits in print.

Tracing wraps a Python number in a tensor, and torch prints that with six significant digits.
"""

from __future__ import annotations

import math
from collections.abc import Container
from decimal import Decimal

from graphpass.frontends.torchscript.syntax import Block, Statement, TensorLiteral
from graphpass.frontends.torchscript.types import tensor_type

_PRINTED_DIGITS = 6
_SCALING = ("aten::mul", "aten::div", "aten::true_divide")
_SENSITIVE_AT_ONE = ("aten::rsub", "aten::sub", "aten::acos", "aten::asin")


def rounded_scalars(graph: Block, replaced: Container[str]) -> list[tuple[float, int]]:
    """Returns each scalar that was probably rounded, with its offset in the text.

    `replaced` has the constants whose values came from the weights instead.
    """
    statements = list(graph.walk())
    factors = _sensitive_factors(statements)
    found = []
    for statement in (s for s in statements if s.outputs):
        for literal in statement.attributes.values():
            if not isinstance(literal, TensorLiteral) or literal.shape or not literal.numbers:
                continue
            number, output = literal.numbers[0], statement.outputs[0]
            if output.name in replaced:
                continue
            declared = tensor_type(output.type)
            if declared and declared.dtype and not declared.dtype.is_floating_point():
                continue
            if _looks_rounded(number) or (number == 1 and output.name in factors):
                found.append((number, statement.offset))
    return found


def _sensitive_factors(statements: list[Statement]) -> set[str]:
    """In `1 - x * c` and `acos(x * c)`, a c that prints as 1 is likely 1 - 1e-7 or the like."""
    sensitive = {name for s in statements if s.kind in _SENSITIVE_AT_ONE for name in s.inputs}
    return {
        name
        for s in statements
        if s.kind.rstrip("_") in _SCALING and any(out.name in sensitive for out in s.outputs)
        for name in s.inputs
    }


def _looks_rounded(number: float) -> bool:
    if isinstance(number, int) or not math.isfinite(number):
        return False
    printed = Decimal(repr(number)).normalize()
    if printed == Decimal(number) and abs(number) < 10**_PRINTED_DIGITS:
        return False  # Rounding seldom lands on a binary fraction such as 0.015625.
    # A rounded number may end in a zero, which is not printed.
    return len(printed.as_tuple().digits) in (_PRINTED_DIGITS - 1, _PRINTED_DIGITS)
