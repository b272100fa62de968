"""Expressions let a formula write the instructions of a kernel as ordinary arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphpass.graph.constants import Array
from graphpass.kernels.loop import Apply, First, Immediate, Instruction, Reduce, RowLength
from graphpass.kernels.types import Scalar, UnsupportedError, exact_storage

_FLOAT = frozenset({Scalar.F32})
_NUMBERS = frozenset({Scalar.F32, Scalar.I32, Scalar.I64})
_BOOL = frozenset({Scalar.BOOL})

CHEAP_PRIMITIVES = {
    **dict.fromkeys(["add", "sub", "mul", "neg", "abs", "min", "max", "lt", "le"], _NUMBERS),
    **dict.fromkeys(["eq", "select"], _NUMBERS | _BOOL),
    **dict.fromkeys(["and", "or", "xor", "not"], _BOOL),
    **dict.fromkeys(["floor", "ceil", "round", "round_to_f16"], _FLOAT),
    **{f"to_{dtype}": frozenset(Scalar) - {dtype} for dtype in _NUMBERS | _BOOL},
}
"""The primitives of an instruction or two, and the types that their last operand may have."""

PRIMITIVES = CHEAP_PRIMITIVES | dict.fromkeys(
    "div sqrt exp exp_of_nonpositive expm1 log log1p pow".split()
    + "tanh sigmoid erf erf_plus_one sin cos".split(),
    _FLOAT,
)


class Recorder:
    """A recorder collects instructions, and keeps one of those that are equal."""

    def __init__(self) -> None:
        self._registers: dict[Instruction, int] = {}

    @property
    def instructions(self) -> tuple[Instruction, ...]:
        return tuple(self._registers)

    def expr(self, register: int) -> Expr:
        return Expr(self, register, self.instructions[register])

    def record(self, instruction: Instruction) -> Expr:
        register = self._registers.setdefault(instruction, len(self._registers))
        return Expr(self, register, instruction)

    def immediate(self, number: float | Array, dtype: Scalar) -> Expr:
        data: Array = np.array(number, exact_storage(dtype).onnx.numpy())
        return self.record(Immediate(dtype, int(data.view(f"u{data.itemsize}"))))


@dataclass(frozen=True, eq=False)
class Expr:
    """The result of an instruction. A Python number beside it takes its type."""

    recorder: Recorder
    register: int
    instruction: Instruction

    @property
    def dtype(self) -> Scalar:
        return self.instruction.dtype

    def is_immediate(self, number: float) -> bool:
        if not isinstance(self.instruction, Immediate):
            return False
        storage = exact_storage(self.dtype).onnx.numpy()
        bits = np.array(self.instruction.bits, f"u{storage.itemsize}")
        return bool(bits.view(storage) == number)

    def like(self, other: Expr | float) -> Expr:
        if not isinstance(other, Expr):
            return self.recorder.immediate(other, self.dtype)
        if other.dtype != self.dtype:
            raise UnsupportedError(f"operands of {self.dtype} and {other.dtype}")
        return other

    def apply(self, primitive: str, *others: Expr | float, dtype: Scalar | None = None) -> Expr:
        return _record(primitive, [self, *map(self.like, others)], dtype or self.dtype)

    def reduce(self, kind: Literal["sum", "max"]) -> Expr:
        if self.dtype != Scalar.F32:
            raise UnsupportedError(f"a reduction of {self.dtype}")
        return self.recorder.record(Reduce(self.dtype, kind, self.register))

    def mean(self) -> Expr:
        return self.reduce("sum") / self.recorder.record(RowLength(self.dtype))

    def is_mean_of(self, other: Expr) -> bool:
        quotient = self.instruction
        if not isinstance(quotient, Apply) or quotient.primitive != "div":
            return False
        total, count = (self.recorder.expr(register).instruction for register in quotient.operands)
        return total == Reduce(self.dtype, "sum", other.register) and isinstance(count, RowLength)

    def centred(self) -> Expr:
        """Subtract the row's mean, so that a constant row becomes exactly 0.

        A sum rounds in proportion to its size, and a norm magnifies that error by up to
        1 / sqrt(epsilon). So the row is also summed relative to its first element, and the
        smaller of the two sums gives the mean.
        """
        first = self.recorder.record(First(self.dtype, self.register))
        mean, offset = self.mean(), (self - first).mean()
        return self - select(offset.apply("abs") < mean.apply("abs"), first + offset, mean)

    def to(self, dtype: Scalar) -> Expr:
        return self if dtype == self.dtype else self.apply(f"to_{dtype}", dtype=dtype)

    def equals(self, other: Expr | float) -> Expr:
        return self.apply("eq", other, dtype=Scalar.BOOL)

    def __lt__(self, other: Expr | float) -> Expr:
        return self.apply("lt", other, dtype=Scalar.BOOL)

    def __le__(self, other: Expr | float) -> Expr:
        return self.apply("le", other, dtype=Scalar.BOOL)

    def __gt__(self, other: Expr | float) -> Expr:
        return self.like(other) < self

    def __ge__(self, other: Expr | float) -> Expr:
        return self.like(other) <= self

    def __add__(self, other: Expr | float) -> Expr:
        return self.apply("add", other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self.apply("sub", other)

    def __mul__(self, other: Expr | float) -> Expr:
        return self.apply("mul", other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return self.apply("div", other)

    def __neg__(self) -> Expr:
        return self.apply("neg")


def select(condition: Expr, chosen: Expr, otherwise: Expr | float) -> Expr:
    if condition.dtype != Scalar.BOOL:
        raise UnsupportedError(f"a condition of {condition.dtype}")
    return _record("select", [condition, chosen, chosen.like(otherwise)], chosen.dtype)


def _record(primitive: str, operands: list[Expr], dtype: Scalar) -> Expr:
    last = operands[-1]
    if last.dtype not in PRIMITIVES.get(primitive, ()):
        raise UnsupportedError(f"{primitive} of {last.dtype}")
    return last.recorder.record(Apply(dtype, primitive, tuple(expr.register for expr in operands)))
