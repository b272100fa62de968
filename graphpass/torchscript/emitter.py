"""Building ONNX nodes from the mix of tensors and Python values that torch's ops take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from graphpass import limits
from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_scalar
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import symbols
from graphpass.shapes.fact import Fact
from graphpass.torchscript.syntax import ConversionError

Int: TypeAlias = int | ir.Value
"""A Python int where it is known before the model runs, and otherwise a tensor of rank 0."""
Operand: TypeAlias = ir.Value | int | float | bool

INT64_MAX = 2**63 - 1


def list_length(length: int) -> int:
    """The length, if a list may have it."""
    if length > limits.MAX_LIST_LENGTH:
        raise ConversionError(f"it makes a list of more than {limits.MAX_LIST_LENGTH:,} items")
    return length


class Emitter:
    def __init__(self, builder: Builder, facts: Facts) -> None:
        self.builder = builder
        self.facts = facts
        self.numbers: set[ir.Value] = set()
        """The values that stand for Python numbers, which give way in type promotion."""
        self.pieces: int | None = None
        """How many items the current statement's list is unpacked into, if it is."""

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def ops(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> list[ir.Value]:
        """A list among the inputs becomes an int64 vector."""
        values = [self.vector(item) if isinstance(item, list) else item for item in inputs]
        if not all(value is None or isinstance(value, ir.Value) for value in values):
            raise TypeError("a tensor is needed")
        while values and values[-1] is None:
            values.pop()
        node = self.builder.insert(ir.node(op_type, values, attributes, num_outputs=count))
        return list(node.outputs)

    def dtype(self, value: ir.Value) -> ir.DataType:
        dtype = self.facts[value].dtype
        if dtype is None:
            raise ConversionError("the type of an operand is not known")
        return dtype

    def rank(self, value: ir.Value) -> int:
        rank = self.facts[value].rank
        if rank is None:
            raise ConversionError("the rank of an operand is not known. Fix sizes with --shape")
        return rank

    def axis(self, value: ir.Value, axis: int, extra: int = 0) -> int:
        rank = max(self.rank(value) + extra, 1)
        if not -rank <= axis < rank:
            raise ConversionError(
                f"a tensor of rank {rank - extra} has no dim {axis}. Check the inputs' --shape"
            )
        return axis % rank

    def size(self, value: ir.Value, axis: int) -> Int:
        axis = self.axis(value, axis)
        dim = (self.facts[value].shape or ())[axis]
        if isinstance(dim, int):
            return dim
        size: Int = self.number(self.op("Gather", self.op("Shape", value), self.tensor(axis)))
        return size

    def sizes(self, value: ir.Value) -> list[Int]:
        return [self.size(value, axis) for axis in range(self.rank(value))]

    def number(self, value: ir.Value) -> Any:
        """A tensor of one element as a Python number, or as what stands for one."""
        if (constant := constant_scalar(value)) is not None:
            return constant.item()
        if (known := self.facts[value].ints) is not None and len(known) == 1:
            return bool(known[0]) if self.dtype(value) == ir.DataType.BOOL else known[0]
        scalar = self.op("Reshape", value, []) if self.rank(value) else self.op("Identity", value)
        self.numbers.add(scalar)
        return scalar

    def tensor(self, operand: Operand, dtype: ir.DataType | None = None) -> ir.Value:
        if isinstance(operand, ir.Value):
            is_right = dtype is None or self.dtype(operand) == dtype
            return operand if is_right else self.op("Cast", operand, to=dtype)
        array = np.array(operand)
        if array.dtype.kind not in "bif":
            raise TypeError("a number is needed")
        with np.errstate(over="ignore", invalid="ignore"):
            return self.builder.constant(array if dtype is None else array.astype(dtype.numpy()))

    def like(self, operand: Operand, other: ir.Value) -> ir.Value:
        return self.tensor(operand, self.dtype(other))

    def vector(self, items: Sequence[Int]) -> ir.Value:
        known = [item for item in items if isinstance(item, int)]
        if len(known) == len(items):
            return self.builder.ints(known)
        parts = (
            [item] if isinstance(item, int) else self.op("Reshape", self.index(item), [1])
            for item in items
        )
        return self.op("Concat", *parts, axis=0)

    def index(self, operand: Operand) -> ir.Value:
        return self.tensor(operand, ir.DataType.INT64)

    def promoted(self, *operands: Operand, to_float: bool = False) -> list[ir.Value]:
        """The operands in their common type, by torch's rules."""
        _, standing, _, dtype = max(map(self._claim, operands))
        has_tensor = any(self._claim(operand)[1] for operand in operands)
        if dtype == ir.DataType.DOUBLE and standing == 0 and has_tensor:
            dtype = ir.DataType.FLOAT  # a Python float brings torch's default type
        if to_float and not dtype.is_floating_point():
            dtype = ir.DataType.FLOAT if has_tensor else ir.DataType.DOUBLE
        return [self.tensor(operand, dtype) for operand in operands]

    def _claim(self, operand: Operand) -> tuple[int, int, int, ir.DataType]:
        """Floats beat ints beat bools; then tensors beat those of rank 0 beat numbers."""
        if isinstance(operand, ir.Value):
            dtype = self.dtype(operand)
            standing = 0 if operand in self.numbers else 1 if self.facts[operand].rank == 0 else 2
        else:
            dtype, standing = ir.DataType.from_numpy(np.array(operand).dtype), 0
        category = 2 if dtype.is_floating_point() else int(dtype != ir.DataType.BOOL)
        return category, standing, dtype.bitwidth, dtype

    def assume_rank(self, value: ir.Value, dtype: ir.DataType, rank: int) -> ir.Value:
        """For a result whose rank torch's op guarantees, and shape analysis does not find."""
        if self.facts[value].rank is None:
            self.facts.assume(value, Fact(dtype, symbols(rank)))
        return value
