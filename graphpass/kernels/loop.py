"""The kernel IR says what a kernel reads, computes for each element, and writes.

A kernel holds no sizes. It derives every shape from those of its inputs, each time it runs.
"""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from graphpass.kernels.anchor import Anchor
from graphpass.kernels.types import ElementType, Scalar

MAX_RANK = 12


class SplitMode(enum.StrEnum):
    """How a Split sizes its pieces."""

    GIVEN = "given"
    EQUAL = "equal"
    LAST_SHORTER = "last_shorter"


@dataclass(frozen=True)
class Piece:
    """One piece of the tensor that some inputs broadcast to."""

    source: tuple[int, ...]
    axis: int
    mode: SplitMode
    sizes: tuple[int, ...]
    """There is one for each piece. They count only if the mode is GIVEN."""
    index: int


@dataclass(frozen=True)
class Load:
    storage: ElementType
    input: int
    piece: Piece | None = None
    added_axes: int = 0
    """This many axes of size 1 after the last align a vector with the channels."""

    @property
    def dtype(self) -> Scalar:
        return self.storage.arithmetic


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
    storage: ElementType
    stores: tuple[Store, ...]
    axis: int = 0
    """The axis along which several stores are concatenated."""


@dataclass(frozen=True)
class Kernel:
    inputs: tuple[ElementType, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[Output, ...]
    row_axes: int = 0
    """How many of the last axes make up the row of a `Reduce`."""
    anchor: Anchor | None = None
    """The op on the inputs `operands`, whose result a load reads as the input after the last."""
    operands: tuple[int, ...] = ()

    @property
    def loads(self) -> dict[int, Load]:
        """The loads by their registers. Back ends number them in order, and then the stores."""
        return {r: item for r, item in enumerate(self.instructions) if isinstance(item, Load)}

    @property
    def stores(self) -> list[tuple[ElementType, Store]]:
        return [(output.storage, store) for output in self.outputs for store in output.stores]

    @property
    def family(self) -> str:
        if self.anchor is not None:
            return self.anchor.family
        return "rows" if self.row_axes else "pointwise"

    @property
    def variant(self) -> str:
        """The family, with the algorithm where it has several, as in `conv/winograd`."""
        return self.family if self.anchor is None else f"{self.family}/{self.anchor.variant}"

    @property
    def name(self) -> str:
        return f"kernel_{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}"

    def with_primitives(self, others: Mapping[str, str]) -> Kernel:
        """Put other primitives in the place of some, in the kernels of its anchor too."""
        instructions = tuple(
            replace(item, primitive=others[item.primitive])
            if isinstance(item, Apply) and item.primitive in others
            else item
            for item in self.instructions
        )
        anchor = self.anchor and self.anchor.with_inner_kernels(lambda k: k.with_primitives(others))
        return replace(self, instructions=instructions, anchor=anchor)
