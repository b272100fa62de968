"""Gradients of matrix products."""

from __future__ import annotations

from graphpass.autodiff.step import Expr, Gradient, Rule, Step, Wide
from graphpass.shapes import dims


def _product(left: Expr, right: Expr, flips: tuple[object, object], alpha: float = 1.0) -> Expr:
    return left.op(
        "Gemm", right, transA=int(bool(flips[0])), transB=int(bool(flips[1])), alpha=alpha
    )


def _gemm(s: Step, index: int) -> Gradient:
    if index == 2:
        return s.wide(s.g * s.float_attribute("beta"))
    a, b, alpha = s.input(0), s.input(1), s.float_attribute("alpha")
    flips_a, flips_b = s.attribute("transA"), s.attribute("transB")
    if index == 0:
        return (
            _product(b, s.g, (flips_b, 1), alpha)
            if flips_a
            else _product(s.g, b, (0, not flips_b), alpha)
        )
    return (
        _product(s.g, a, (1, flips_a), alpha)
        if flips_b
        else _product(a, s.g, (not flips_a, 0), alpha)
    )


def _swapped(matrices: Expr, rank: int) -> Expr:
    return matrices.op("Transpose", perm=[*range(rank - 2), rank - 1, rank - 2])


def _matmul(s: Step, index: int) -> Gradient:
    a, b, g, left, right = s.input(0), s.input(1), s.g, s.shape(0), s.shape(1)
    if index == 1 and len(right) == 2:
        # The batch joins the rows, so the sum over it needs no matrix for each of its items.
        a, g = (e if len(left) == 2 else e.op("Flatten", axis=len(left) - 1) for e in (a, g))
        return _product(a, g, (1, 0))
    own = (left, right)[index]
    if len(right) == 1:
        b, g, right = b.op("Unsqueeze", [-1]), g.op("Unsqueeze", [-1]), (*right, 1)
    if len(left) == 1:
        a, g, left = a.op("Unsqueeze", [0]), g.op("Unsqueeze", [-2]), (1, *left)
    result = (
        _swapped(a, len(left)).op("MatMul", g) if index else g.op("MatMul", _swapped(b, len(right)))
    )
    if len(own) == 1:
        result = result.op("Squeeze", [-1 if index else -2])
    return Wide(result, (*dims.broadcast([left[:-2], right[:-2]]), *own[-2:]))


RULES: dict[str, Rule] = {"Gemm": _gemm, "MatMul": _matmul}
