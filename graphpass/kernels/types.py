"""The element types that kernels read and write, and the types that they compute in."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import onnx_ir as ir


class UnsupportedError(Exception):
    """No kernel can be generated for this op, type or form. The message names it."""


class Scalar(enum.StrEnum):
    """An arithmetic type, which is what a register holds."""

    F32 = "f32"
    I32 = "i32"
    I64 = "i64"
    BOOL = "bool"


@dataclass(frozen=True)
class ElementType:
    """A storage type. A load widens it to its arithmetic type, and a store converts it back."""

    name: str
    """The suffix of the primitives that load and store the type."""
    onnx: ir.DataType
    arithmetic: Scalar
    is_computed: bool = True
    """Whether ops on it may run in the arithmetic type. If not, it can be moved or cast from."""

    @property
    def bytes(self) -> int:
        return int(self.onnx.itemsize)


ELEMENT_TYPES = (
    ElementType("f32", ir.DataType.FLOAT, Scalar.F32),
    ElementType("f16", ir.DataType.FLOAT16, Scalar.F32),
    ElementType("i32", ir.DataType.INT32, Scalar.I32),
    ElementType("i64", ir.DataType.INT64, Scalar.I64),
    ElementType("bool", ir.DataType.BOOL, Scalar.BOOL),
    # Their arithmetic wraps around, or rounds, where that of a register does not.
    ElementType("u8", ir.DataType.UINT8, Scalar.I32, is_computed=False),
    ElementType("i8", ir.DataType.INT8, Scalar.I32, is_computed=False),
    ElementType("i16", ir.DataType.INT16, Scalar.I32, is_computed=False),
    ElementType("bf16", ir.DataType.BFLOAT16, Scalar.F32, is_computed=False),
)
"""The hand-written half has no such table: the description of each kernel carries its rows."""


def element_type(dtype: ir.DataType | None) -> ElementType:
    for element in ELEMENT_TYPES:
        if element.onnx == dtype:
            return element
    raise UnsupportedError(f"the type {dtype}")


def exact_storage(scalar: Scalar) -> ElementType:
    """Return the element type that holds every value of an arithmetic type."""
    return next(element for element in ELEMENT_TYPES if element.name == scalar)


def is_float(dtype: ir.DataType | None) -> bool:
    return any(e.onnx == dtype and e.arithmetic == Scalar.F32 for e in ELEMENT_TYPES)


FLOAT = element_type(ir.DataType.FLOAT)
FLOAT16 = element_type(ir.DataType.FLOAT16)
BFLOAT16 = element_type(ir.DataType.BFLOAT16)
