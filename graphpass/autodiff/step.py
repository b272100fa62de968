"""What a gradient rule works with: one node, the gradients of its results, and arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.walk import operand, optional_operand
from graphpass.ops.standard import attribute, attribute_or_default
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Shape, static_size

OPSET = 18
"""The oldest for which rules are written."""


class NoRuleError(Exception):
    """This form of the op has no gradient rule. The text says what about it."""


@dataclass(frozen=True)
class Tape:
    """Builds the backward half. Sizes are read in the forward one, so that no tensor is kept."""

    forward: Builder
    backward: Builder
    facts: Facts

    def __call__(self, value: ir.Value) -> Expr:
        return Expr(self, value)

    def ints(self, numbers: Sequence[int]) -> Expr:
        return self(self.backward.ints(numbers))

    def sizes(self, value: ir.Value) -> Expr:
        shape = self.facts[value].shape
        if shape is not None and static_size(shape) is not None:
            return self.ints([size for size in shape if isinstance(size, int)])
        return self(self.forward.op("Shape", value))

    def shape(self, value: ir.Value) -> Shape:
        if (shape := self.facts[value].shape) is None:
            raise NoRuleError("operands of unknown rank. Give the inputs' ranks with --shape")
        return shape

    def filled(self, sizes: Expr, number: float, like: ir.Value) -> Expr:
        fill = np.full(1, number, self(like).dtype.numpy())
        return sizes.op("ConstantOfShape", value=ir.tensor(fill))


Operand: TypeAlias = "Expr | float | list[int] | None"


@dataclass(frozen=True, eq=False)
class Expr:
    """A value of either half. A Python number beside it takes its type, and a list is int64."""

    tape: Tape
    value: ir.Value

    @property
    def dtype(self) -> ir.DataType:
        if (dtype := self.tape.facts[self.value].dtype) is None:
            raise NoRuleError("operands of unknown type")
        return dtype

    def like(self, other: Expr | float | list[int]) -> Expr:
        if isinstance(other, Expr):
            return other
        if isinstance(other, list):
            return self.tape.ints(other)
        return self.tape(self.tape.backward.scalar(other, self.dtype))

    def op(self, op_type: str, *others: Operand, **attributes: Any) -> Expr:
        values = (None if other is None else self.like(other).value for other in others)
        return self.tape(self.tape.backward.op(op_type, self.value, *values, **attributes))

    def where(self, condition: Expr, otherwise: Expr | float = 0) -> Expr:
        return condition.op("Where", self, self.like(otherwise))

    def unless(self, condition: Expr, otherwise: Expr | float = 0) -> Expr:
        return condition.op("Where", self.like(otherwise), self)

    def cast_like(self, other: Expr) -> Expr:
        return self if self.dtype == other.dtype else self.op("Cast", to=other.dtype)

    def reshaped(self, sizes: Expr | list[int]) -> Expr:
        return self.op("Reshape", sizes, allowzero=1)

    def sum(self, axes: Sequence[int], keepdims: int = 1) -> Expr:
        return self.op("ReduceSum", list(axes), keepdims=keepdims) if axes else self

    def mean(self, axes: Sequence[int]) -> Expr:
        return self.op("ReduceMean", list(axes))

    def pick(self, indices: Sequence[int]) -> Expr:
        return self.op("Gather", list(indices))

    def join(self, *others: Expr | list[int], axis: int = 0) -> Expr:
        return self.op("Concat", *others, axis=axis)

    def __add__(self, other: Operand) -> Expr:
        return self.op("Add", other)

    def __sub__(self, other: Operand) -> Expr:
        return self.op("Sub", other)

    def __rsub__(self, other: float) -> Expr:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Expr:
        return self if other == 1 else self.op("Mul", other)

    def __truediv__(self, other: Operand) -> Expr:
        return self.op("Div", other)

    def __neg__(self) -> Expr:
        return self.op("Neg")

    def __lt__(self, other: Operand) -> Expr:
        return self.op("Less", other)

    def __gt__(self, other: Operand) -> Expr:
        return self.op("Greater", other)


@dataclass(frozen=True)
class Wide:
    """A gradient at a shape that its value was, or may have been, broadcast to."""

    expr: Expr
    shape: Shape


@dataclass(frozen=True)
class Row:
    """A gradient that is zero but for one index along one axis, which `expr` lacks."""

    expr: Expr
    axis: int
    index: int


Gradient: TypeAlias = Expr | Wide | Row


@dataclass(frozen=True)
class Step:
    tape: Tape
    node: ir.Node
    gradients: Sequence[Expr | None]
    """Of each result. None is a zero."""

    @property
    def g(self) -> Expr:
        first, *others = self.gradients
        if first is None or any(others):
            raise NoRuleError("its results after the first")
        return first

    @property
    def y(self) -> Expr:
        return self.tape(self.node.outputs[0])

    @property
    def x(self) -> Expr:
        return self.input(0)

    def input(self, index: int) -> Expr:
        return self.tape(operand(self.node, index))

    def optional(self, index: int) -> Expr | None:
        value = optional_operand(self.node, index)
        return None if value is None else self.tape(value)

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def float_attribute(self, name: str) -> float:
        """Return the attribute, or the default that ONNX gives it."""
        number: float = attribute_or_default(self.node, name)
        return number

    def attributes(self, *names: str) -> dict[str, Any]:
        return {name: a for name, a in self.node.attributes.items() if not names or name in names}

    def shape(self, index: int = 0) -> Shape:
        """What is proven of an input's shape."""
        return self.tape.shape(operand(self.node, index))

    def sizes(self, index: int = 0) -> Expr:
        """An input's shape at run time."""
        return self.tape.sizes(operand(self.node, index))

    def constant_ints(self, index: int) -> list[int]:
        if (numbers := self.tape.facts[operand(self.node, index)].ints) is None:
            raise NoRuleError("axes that are computed at run time")
        return numbers

    def wide(self, expr: Expr) -> Wide:
        """For an expression of the shape of the node's result."""
        return Wide(expr, self.tape.shape(self.node.outputs[0]))


Rule: TypeAlias = Callable[[Step, int], Gradient | None]
"""The gradient of one input, by its position. None is a zero."""
