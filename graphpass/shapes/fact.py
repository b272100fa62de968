"""A fact is what is known of one value, and a site is the view of a node that shape rules get."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import onnx_ir as ir

from graphpass.ops.standard import attribute, has_parameter
from graphpass.shapes.dims import Dim, Shape

MAX_CONTENTS = 64

_T = TypeVar("_T")

Contents: TypeAlias = tuple[Dim | None, ...]

TRACKED_DTYPES = frozenset({ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL})


@dataclass(frozen=True)
class Fact:
    """None stands for "unknown". A value that is not a tensor has no facts."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    contents: Contents | None = None
    """The elements of a short integer or bool tensor of rank 0 or 1."""

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def ints(self) -> list[int] | None:
        """Return the contents, if all of them are numbers."""
        if self.contents is None:
            return None
        known = [item for item in self.contents if isinstance(item, int)]
        return known if len(known) == len(self.contents) else None

    @property
    def elements(self) -> Contents | None:
        """Return the contents, or as many unknowns as a short vector has elements."""
        if self.contents is not None or self.shape is None or len(self.shape) > 1:
            return self.contents
        length = self.shape[0] if self.shape else 1
        return (None,) * length if isinstance(length, int) and length <= MAX_CONTENTS else None


UNKNOWN = Fact()


def tensor_fact(tensor: ir.TensorProtocol) -> Fact:
    shape = tuple(tensor.shape.numpy())
    if tensor.dtype in TRACKED_DTYPES and len(shape) <= 1 and tensor.size <= MAX_CONTENTS:
        return Fact(tensor.dtype, shape, tuple(int(item) for item in tensor.numpy().flat))
    return Fact(tensor.dtype, shape)


class UndecidedError(Exception):
    """A rule lacks a fact that it needs, or has found that the node cannot run."""


@dataclass(frozen=True)
class Site:
    """A site is a node with its inputs' facts and its opset. Accessors raise `UndecidedError`."""

    node: ir.Node
    inputs: Sequence[Fact]
    opset: int

    @classmethod
    def of(cls, node: ir.Node, fact_of: Callable[[ir.Value], Fact], opset: int) -> Site:
        return cls(node, [UNKNOWN if v is None else fact_of(v) for v in node.inputs], opset)

    def input(self, index: int) -> Fact:
        return self.inputs[index] if index < len(self.inputs) else UNKNOWN

    def shape(self, index: int = 0) -> Shape:
        return known(self.input(index).shape)

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def has(self, name: str, index: int) -> bool:
        return has_parameter(self.node, name, index)

    def elements(self, name: str, index: int) -> Contents:
        """Return a list parameter, which later opsets take as input `index`."""
        if name in self.node.attributes:
            return tuple(self.attribute(name))
        return known(self.input(index).elements)

    def ints(self, name: str, index: int) -> list[int]:
        if name in self.node.attributes:
            return list(self.attribute(name))
        return known(self.input(index).ints)

    def result(self, shape: Sequence[Dim] | None, contents: Contents | None = None) -> Fact:
        """Return a fact with the type of the first input."""
        return Fact(self.input(0).dtype, None if shape is None else tuple(shape), contents)


ShapeRule: TypeAlias = Callable[[Site], Fact | Sequence[Fact]]


def known(value: _T | None) -> _T:
    if value is None:
        raise UndecidedError
    return value


def require(condition: bool) -> None:
    if not condition:
        raise UndecidedError


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank)
    return axis % rank
