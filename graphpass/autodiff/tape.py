"""A gradient rule works with one node, the gradients of its results, and arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.walk import operand, optional_operand
from graphpass.ops.standard import attribute, attribute_or_default
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Shape, static_size

OPSET = 18
"""The oldest opset for which rules are written."""


class NoRuleError(Exception):
    """A form of an op has no gradient rule. The text names the form."""


@dataclass(frozen=True)
class Tape:
    """A tape builds the backward half. It reads sizes in the forward one, to keep no tensor."""

    forward: Builder
    backward: Builder
    facts: Facts

    def __call__(self, value: ir.Value) -> Traced:
        return Traced(self, value)

    def ints(self, numbers: Sequence[int]) -> Traced:
        return self(self.backward.ints(numbers))

    def sizes(self, value: ir.Value) -> Traced:
        shape = self.facts[value].shape
        if shape is not None and static_size(shape) is not None:
            return self.ints([size for size in shape if isinstance(size, int)])
        return self(self.forward.op("Shape", value))

    def shape(self, value: ir.Value) -> Shape:
        if (shape := self.facts[value].shape) is None:
            raise NoRuleError("operands of unknown rank. Give the inputs' ranks with --shape")
        return shape

    def filled(self, sizes: Traced, number: float, like: ir.Value) -> Traced:
        fill = np.full(1, number, self(like).dtype.numpy())
        return sizes.op("ConstantOfShape", value=ir.tensor(fill))


Operand: TypeAlias = "Traced | float | list[int] | None"


@dataclass(frozen=True, eq=False)
class Traced:
    """A value of either half. A number beside it takes its type, and a list is int64."""

    tape: Tape
    value: ir.Value

    @property
    def dtype(self) -> ir.DataType:
        if (dtype := self.tape.facts[self.value].dtype) is None:
            raise NoRuleError("operands of unknown type")
        return dtype

    def like(self, other: Traced | float | list[int]) -> Traced:
        if isinstance(other, Traced):
            return other
        if isinstance(other, list):
            return self.tape.ints(other)
        return self.tape(self.tape.backward.scalar(other, self.dtype))

    def op(self, op_type: str, *others: Operand, **attributes: Any) -> Traced:
        values = (None if other is None else self.like(other).value for other in others)
        return self.tape(self.tape.backward.op(op_type, self.value, *values, **attributes))

    def where(self, condition: Traced, otherwise: Traced | float = 0) -> Traced:
        return condition.op("Where", self, self.like(otherwise))

    def unless(self, condition: Traced, otherwise: Traced | float = 0) -> Traced:
        return condition.op("Where", self.like(otherwise), self)

    def cast_like(self, other: Traced) -> Traced:
        return self if self.dtype == other.dtype else self.op("Cast", to=other.dtype)

    def reshaped(self, sizes: Traced | list[int]) -> Traced:
        return self.op("Reshape", sizes, allowzero=1)

    def sum(self, axes: Sequence[int], keepdims: int = 1) -> Traced:
        return self.op("ReduceSum", list(axes), keepdims=keepdims) if axes else self

    def mean(self, axes: Sequence[int]) -> Traced:
        return self.op("ReduceMean", list(axes))

    def pick(self, indices: Sequence[int]) -> Traced:
        return self.op("Gather", list(indices))

    def join(self, *others: Traced | list[int], axis: int = 0) -> Traced:
        return self.op("Concat", *others, axis=axis)

    def __add__(self, other: Operand) -> Traced:
        return self.op("Add", other)

    def __sub__(self, other: Operand) -> Traced:
        return self.op("Sub", other)

    def __rsub__(self, other: float) -> Traced:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Traced:
        return self if other == 1 else self.op("Mul", other)

    def __truediv__(self, other: Operand) -> Traced:
        return self.op("Div", other)

    def __neg__(self) -> Traced:
        return self.op("Neg")

    def __lt__(self, other: Operand) -> Traced:
        return self.op("Less", other)

    def __gt__(self, other: Operand) -> Traced:
        return self.op("Greater", other)


@dataclass(frozen=True)
class Broadcast:
    """A gradient at a shape that its value was, or may have been, broadcast to."""

    traced: Traced
    shape: Shape


@dataclass(frozen=True)
class OneRow:
    """A gradient that is zero but for one index along one axis, which `traced` lacks."""

    traced: Traced
    axis: int
    index: int


Gradient: TypeAlias = Traced | Broadcast | OneRow


@dataclass(frozen=True)
class Backward:
    """One node as its gradient rule sees it."""

    tape: Tape
    node: ir.Node
    gradients: Sequence[Traced | None]
    """A gradient for each result. None is a zero."""
    pieces: list[ir.Value] = field(default_factory=list)
    """A rule that computes the gradients of all inputs at once keeps them here."""

    @property
    def g(self) -> Traced:
        first, *others = self.gradients
        if first is None or any(others):
            raise NoRuleError("its results after the first")
        return first

    @property
    def y(self) -> Traced:
        return self.tape(self.node.outputs[0])

    @property
    def x(self) -> Traced:
        return self.input(0)

    def input(self, index: int) -> Traced:
        return self.tape(operand(self.node, index))

    def optional(self, index: int) -> Traced | None:
        value = optional_operand(self.node, index)
        return None if value is None else self.tape(value)

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def float_attribute(self, name: str) -> float:
        """Return the attribute, or the default that ONNX gives it."""
        return float(attribute_or_default(self.node, name))

    def attributes(self, *names: str) -> dict[str, Any]:
        return {name: a for name, a in self.node.attributes.items() if not names or name in names}

    def shape(self, index: int = 0) -> Shape:
        """Return what is proven of an input's shape."""
        return self.tape.shape(operand(self.node, index))

    def sizes(self, index: int = 0) -> Traced:
        """Return an input's shape at run time."""
        return self.tape.sizes(operand(self.node, index))

    def constant_ints(self, index: int) -> list[int]:
        if (numbers := self.tape.facts[operand(self.node, index)].ints) is None:
            raise NoRuleError("axes that are computed at run time")
        return numbers

    def broadcast(self, traced: Traced) -> Broadcast:
        """Mark an expression as having the shape of the node's result."""
        return Broadcast(traced, self.tape.shape(self.node.outputs[0]))


GradientRule: TypeAlias = Callable[[Backward, int], Gradient | None]
"""A rule gives the gradient of one input, by its position. None is a zero."""
