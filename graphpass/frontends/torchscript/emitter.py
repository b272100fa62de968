"""Building ONNX nodes from the mix of tensors and Python values that torch's ops take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from graphpass import limits
from graphpass.frontends.torchscript.promotion import HALVES, Priority, result_type
from graphpass.frontends.torchscript.syntax import ConversionError
from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_scalar
from graphpass.shapes.analysis import Facts

Int: TypeAlias = int | ir.Value
"""This is a Python int where it is known before the model runs, or else a tensor of rank 0."""
Operand: TypeAlias = ir.Value | int | float | bool
Translation: TypeAlias = Callable[..., Any]
"""A translation takes the emitter and the arguments of a torch op, and emits its ONNX nodes."""

_T = ir.DataType
_BYTES = (_T.INT8, _T.UINT8)
_MISSING_TYPES: dict[str, tuple[ir.DataType, ...]] = {
    **dict.fromkeys(["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Sign"], (_T.BOOL,)),
    **dict.fromkeys(["ArgMax", "ArgMin", "Max", "Min"], (_T.BOOL, _T.INT16)),
    **dict.fromkeys(["Clip", "Pad", "ReduceMax", "ReduceMin", "Where"], (_T.INT16,)),
    **dict.fromkeys(["Einsum", "MatMul", "Trilu"], (_T.INT16, *_BYTES)),
    "Neg": (_T.UINT8,),
}
"""onnxruntime lacks these ops for these types. In int32 they give the same result."""
_GIVES_ANOTHER_TYPE = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "ArgMax", "ArgMin")


def list_length(length: int) -> int:
    """Returns the length, if a list may have it."""
    if length > limits.MAX_LIST_LENGTH:
        raise ConversionError(f"it makes a list of more than {limits.MAX_LIST_LENGTH:,} items")
    return length


class Emitter:
    def __init__(self, builder: Builder, facts: Facts) -> None:
        self.builder = builder
        self.facts = facts
        self.numbers: set[ir.Value] = set()
        """These values stand for Python numbers that are computed at run time."""
        self.wrapped_numbers: set[ir.Value] = set()
        """These tensors were Python numbers until tracing wrapped them, and promote as such."""
        self.pieces: int | None = None
        """The current statement's list is unpacked into this many items, if it is unpacked."""

    @contextmanager
    def building_with(self, builder: Builder) -> Iterator[ir.Graph]:
        """Emits into another builder's graph for a while."""
        outer, self.builder = self.builder, builder
        try:
            yield builder.scope.graph
        finally:
            self.builder = outer

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        missing = _MISSING_TYPES.get(op_type, ())
        narrow = [x for x in inputs if missing and self._has_type(x, missing)]
        if not narrow:
            return self.ops(op_type, 1, *inputs, **attributes)[0]
        wide = [self.tensor(x, _T.INT32) if x in narrow else x for x in inputs]
        result = self.ops(op_type, 1, *wide, **attributes)[0]
        return result if op_type in _GIVES_ANOTHER_TYPE else self.like(result, narrow[0])

    def _has_type(self, item: Any, dtypes: Sequence[ir.DataType]) -> bool:
        return isinstance(item, ir.Value) and self.facts[item].dtype in dtypes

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

    def is_float(self, value: ir.Value) -> bool:
        return self.dtype(value).is_floating_point()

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
        """Turns a tensor of one element into a Python number, or into what stands for one."""
        if (constant := constant_scalar(value)) is not None:
            return constant.item()
        if (known := self.facts[value].ints) is not None and len(known) == 1:
            return bool(known[0]) if self.dtype(value) == _T.BOOL else known[0]
        scalar = self.op("Reshape", value, []) if self.rank(value) else self.op("Identity", value)
        self.numbers.add(scalar)
        return scalar

    def known(self, operand: Operand) -> Any:
        """Returns the number that an operand of rank 0 is known to be, or else None."""
        if not isinstance(operand, ir.Value):
            return operand
        constant = constant_scalar(operand) if self.facts[operand].rank == 0 else None
        return None if constant is None else constant.item()

    def tensor(self, operand: Operand, dtype: ir.DataType | None = None) -> ir.Value:
        if isinstance(operand, ir.Value):
            if dtype is None or self.dtype(operand) == dtype:
                return operand
            if operand not in self.wrapped_numbers:
                return self.op("Cast", operand, to=dtype)
            operand = self.known(operand)
        array = np.array(operand)
        if array.dtype.kind not in "bif":
            raise TypeError("a number is needed")
        with np.errstate(over="ignore", invalid="ignore"):
            return self.builder.constant(array if dtype is None else array.astype(dtype.numpy()))

    def like(self, operand: Operand, other: ir.Value) -> ir.Value:
        return self.tensor(operand, self.dtype(other))

    def widened(self, value: ir.Value) -> ir.Value:
        """Casts a half-precision tensor to float32, in which torch computes."""
        return self.tensor(value, _T.FLOAT) if self.dtype(value) in HALVES else value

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
        return self.tensor(operand, _T.INT64)

    def promoted(self, *operands: Operand, to_float: bool = False) -> list[ir.Value]:
        """Casts the operands to their common type."""
        dtype = self.common_type(*operands, to_float=to_float)
        return [self.tensor(operand, dtype) for operand in operands]

    def common_type(self, *operands: Operand, to_float: bool = False) -> ir.DataType:
        dtype = result_type([(self._own_type(x), self.priority(x)) for x in operands])
        if to_float and not dtype.is_floating_point():
            return _T.DOUBLE if self.are_numbers(*operands) else _T.FLOAT
        return dtype

    def are_numbers(self, *operands: Operand) -> bool:
        return all(self.priority(operand) == Priority.NUMBER for operand in operands)

    def priority(self, operand: Operand) -> Priority:
        if not isinstance(operand, ir.Value):
            return Priority.NUMBER
        if operand in self.numbers or operand in self.wrapped_numbers:
            return Priority.NUMBER
        return Priority.RANK_ZERO if self.facts[operand].rank == 0 else Priority.TENSOR

    def _own_type(self, operand: Operand) -> ir.DataType:
        if isinstance(operand, ir.Value):
            return self.dtype(operand)
        return ir.DataType.from_numpy(np.array(operand).dtype)
