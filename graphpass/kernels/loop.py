"""The loop IR: what a kernel reads, computes for each element, and writes.

A kernel holds no sizes. It derives every shape from those of its inputs, each time it runs.
"""

from __future__ import annotations

import enum
import hashlib
from dataclasses import dataclass
from typing import Literal, TypeAlias

from graphpass.kernels.products import Product

MAX_RANK = 12


class Scalar(enum.StrEnum):
    F32 = "f32"
    I32 = "i32"
    I64 = "i64"
    U8 = "u8"
    BOOL = "bool"


class Division(enum.StrEnum):
    """How a Split sizes its pieces."""

    GIVEN = "given"
    EQUAL = "equal"
    LAST_SHORTER = "last_shorter"


@dataclass(frozen=True)
class Piece:
    """One piece of the tensor that some inputs broadcast to."""

    source: tuple[int, ...]
    axis: int
    division: Division
    sizes: tuple[int, ...]
    """One for each piece. They count only if the division is GIVEN."""
    index: int


@dataclass(frozen=True)
class Load:
    dtype: Scalar
    input: int
    piece: Piece | None = None
    added_axes: int = 0
    """Axes of size 1 after the last, which align a vector with the channels."""


@dataclass(frozen=True)
class Immediate:
    dtype: Scalar
    bits: int
    """The bit pattern, which tells -0.0 from 0.0 and makes a NaN equal to itself."""


@dataclass(frozen=True)
class Apply:
    dtype: Scalar
    primitive: str
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Reduce:
    """The sum or the maximum of the operand over the row, for each element of that row."""

    dtype: Scalar
    kind: Literal["sum", "max"]
    operand: int


@dataclass(frozen=True)
class First:
    """The operand's value at the start of the row, for each element of that row."""

    dtype: Scalar
    operand: int


@dataclass(frozen=True)
class RowLength:
    dtype: Scalar


Instruction: TypeAlias = Load | Immediate | Apply | Reduce | First | RowLength
"""An instruction's position in its kernel is the register that holds its result."""


@dataclass(frozen=True)
class Store:
    register: int
    loads: tuple[int, ...]
    """The registers of the loads whose shapes broadcast to the shape that is stored."""


@dataclass(frozen=True)
class Output:
    dtype: Scalar
    stores: tuple[Store, ...]
    axis: int = 0
    """The axis along which several stores are concatenated."""


@dataclass(frozen=True)
class Kernel:
    inputs: tuple[Scalar, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[Output, ...]
    row_axes: int = 0
    """How many of the last axes make up the row of a `Reduce`."""
    product: Product | None = None
    """Computed from the inputs `operands`. A load reads it as the input after the last."""
    operands: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return f"kernel_{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}"
