"""The element type in which torch computes with operands of several types."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from enum import IntEnum

import onnx_ir as ir

_T = ir.DataType
_WIDER_THAN_BOTH = {
    frozenset({_T.UINT8, _T.INT8}): _T.INT16,
    frozenset({_T.FLOAT16, _T.BFLOAT16}): _T.FLOAT,
}
HALVES = frozenset({_T.FLOAT16, _T.BFLOAT16})
"""torch computes these in float32, and rounds the result once."""


class Priority(IntEnum):
    """Within a category of types, only the operands of the highest priority count."""

    NUMBER = 0
    RANK_ZERO = 1
    TENSOR = 2


def result_type(operands: Sequence[tuple[ir.DataType, Priority]]) -> ir.DataType:
    """Does what `torch.result_type` does. Numbers among themselves keep Python's types."""
    highest = max((_category(dtype), priority) for dtype, priority in operands)
    category, priority = highest
    has_tensor = any(other != Priority.NUMBER for _, other in operands)
    deciding = [dtype for dtype, other in operands if (_category(dtype), other) == highest]
    if category == _category(_T.FLOAT) and priority == Priority.NUMBER and has_tensor:
        return _T.FLOAT  # A Python float brings torch's default type.
    return functools.reduce(_wider, deciding)


def _category(dtype: ir.DataType) -> int:
    if dtype.is_floating_point():
        return 2
    return 0 if dtype == _T.BOOL else 1


def _wider(a: ir.DataType, b: ir.DataType) -> ir.DataType:
    return _WIDER_THAN_BOTH.get(frozenset({a, b}), a if a.bitwidth >= b.bitwidth else b)
