"""The gradients of matrix products."""

from __future__ import annotations

from graphpass.autodiff.tape import Backward, Broadcast, Gradient, GradientRule, Traced
from graphpass.shapes import dims


def _product(left: Traced, right: Traced, flips: tuple[bool, bool], alpha: float = 1.0) -> Traced:
    return left.op("Gemm", right, transA=int(flips[0]), transB=int(flips[1]), alpha=alpha)


def _gemm(s: Backward, index: int) -> Gradient:
    if index == 2:
        return s.broadcast(s.g * s.float_attribute("beta"))
    a, b, alpha = s.input(0), s.input(1), s.float_attribute("alpha")
    flips_a, flips_b = bool(s.attribute("transA")), bool(s.attribute("transB"))
    if index == 0 and flips_a:
        return _product(b, s.g, (flips_b, True), alpha)
    if index == 0:
        return _product(s.g, b, (False, not flips_b), alpha)
    if flips_b:
        return _product(s.g, a, (True, flips_a), alpha)
    return _product(a, s.g, (not flips_a, False), alpha)


def _swapped(matrices: Traced, rank: int) -> Traced:
    return matrices.op("Transpose", perm=[*range(rank - 2), rank - 1, rank - 2])


def _matmul(s: Backward, index: int) -> Gradient:
    a, b, g, left, right = s.input(0), s.input(1), s.g, s.shape(0), s.shape(1)
    if index == 1 and len(right) == 2:
        # The batch joins the rows, so the sum over it needs no matrix for each of its items.
        a, g = (e if len(left) == 2 else e.op("Flatten", axis=len(left) - 1) for e in (a, g))
        return _product(a, g, (True, False))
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
    return Broadcast(result, (*dims.broadcast([left[:-2], right[:-2]]), *own[-2:]))


RULES: dict[str, GradientRule] = {"Gemm": _gemm, "MatMul": _matmul}
