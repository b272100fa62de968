"""This module follows an axis, such as that of the tokens, from one value of a node to another.

Each op labels the axes of its operands and results, as an Einsum does. The op treats the positions
along a label alike and each by itself, so it can run on some of them alone. An op without a rule
has no labels. A Reshape needs none, as an axis keeps its stride.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from graphpass.ops.axes import Effect, effect_of, own_axes, permutation
from graphpass.ops.contrib import contrib_op
from graphpass.ops.kinds import RESHAPES
from graphpass.ops.standard import attribute, standard_op
from graphpass.shapes import dims
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Dim, Shape

_Labels: TypeAlias = tuple[Hashable | None, ...]
"""One label for each axis of a value. None marks an axis that the op works along."""

_CONTRIB_POINTWISE = frozenset({"BiasGelu", "FastGelu", "Gelu", "QuickGelu"})
_CONTRIB_NORMS = frozenset({"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"})


@dataclass(frozen=True)
class Axis:
    """An axis lies in a dim of a tensor. After a Reshape, it may share that dim with others."""

    index: int
    size: Dim
    inner: Dim = 1
    """The product of the axes that lie in the same dim, and change faster."""

    def is_whole_dim(self, shape: Shape) -> bool:
        return shape[self.index] == self.size


Axes: TypeAlias = tuple[Axis, ...]


class MixedError(Exception):
    """The node mixes the positions of the axis, or may do so."""


def resized(shape: Shape, axes: Axes, sizes: Sequence[Dim]) -> Shape:
    """Return the shape in which the axes have other sizes."""
    result = list(shape)
    for index in {axis.index for axis in axes}:
        own = [(axis, size) for axis, size in zip(axes, sizes, strict=True) if axis.index == index]
        rest = dims.exact_quotient(shape[index], dims.product(axis.size for axis, _ in own))
        assert rest is not None
        result[index] = rest * dims.product(size for _, size in own)
    return tuple(result)


class Passage:
    """The way of the axes through one node. A slot is a place among its inputs, then outputs."""

    def __init__(self, node: ir.Node, facts: Facts, opset: int) -> None:
        values = [*node.inputs, *node.outputs]
        self._shapes = [() if value is None else facts[value].shape for value in values]
        self.first_result = len(node.inputs)
        self._is_reshape = standard_op(node) in RESHAPES
        ranks = [len(shape or ()) for shape in self._shapes]
        self._labels = None
        if None not in self._shapes[: self.first_result + 1]:
            self._labels = _labels(node, ranks, opset)

    def follow(self, axis: Axis, source: int, target: int) -> Axis | None:
        """Return where an axis of one slot lies in another. None means that it is broadcast."""
        shape, other = self._shapes[source], self._shapes[target]
        if self._labels is None or shape is None or other is None:
            raise MixedError
        if self._is_reshape and source in (0, self.first_result):
            return _by_stride(axis, shape, other) if target in (0, self.first_result) else None
        own, labels = self._labels[source], self._labels[target]
        if axis.index >= len(own) or (label := own[axis.index]) is None:
            raise MixedError
        if label not in labels:
            return None
        if other[index := labels.index(label)] == shape[axis.index]:
            return Axis(index, axis.size, axis.inner)
        if other[index] == 1:
            return None
        raise MixedError

    def follow_all(self, axes: Axes, source: int, target: int) -> Axes | None:
        """Return where all the axes lie, or None if the target lacks one."""
        found = [self.follow(axis, source, target) for axis in axes]
        return None if None in found else tuple(axis for axis in found if axis)


def spread(
    graph: ir.Graph, facts: Facts, opset: int, sources: Mapping[ir.Value, Axes]
) -> dict[ir.Value, Axes]:
    """Follow the axes of some values forwards, to every value that keeps them all."""
    found = dict(sources)
    for node in graph:
        slots = [(slot, found[v]) for slot, v in enumerate(node.inputs) if v and v in found]
        if not slots:
            continue
        passage = Passage(node, facts, opset)
        for place, result in enumerate(node.outputs, len(node.inputs)):
            for slot, axes in slots:
                with contextlib.suppress(MixedError):
                    if followed := passage.follow_all(axes, slot, place):
                        found.setdefault(result, followed)
    return found


def _by_stride(axis: Axis, shape: Shape, other: Shape) -> Axis:
    stride = axis.inner * dims.product(shape[axis.index + 1 :])
    if dims.product(shape) == dims.product(other):
        for index in reversed(range(len(other))):
            inner = dims.exact_quotient(stride, dims.product(other[index + 1 :]))
            if inner and dims.exact_quotient(other[index], inner * axis.size) is not None:
                return Axis(index, axis.size, inner)
    raise MixedError


def _from_right(rank: int, own: Sequence[int] = ()) -> _Labels:
    return tuple(None if axis in own else axis for axis in range(-rank, 0))


def _labels(node: ir.Node, ranks: list[int], opset: int) -> list[_Labels] | None:
    count, op_type, rank = len(node.inputs), standard_op(node), ranks[0] if ranks else 0
    parameters: list[_Labels] = [()] * (count - 1)
    if op_type in RESHAPES:
        return [()] * len(ranks)
    if op_type == "Expand":
        return [_from_right(rank), (), _from_right(ranks[-1])]
    if op_type == "MatMul" and min(ranks) >= 2:
        left, right, result = (_from_right(each - 2) for each in ranks)
        return [(*left, "row", None), (*right, None, "column"), (*result, "row", "column")]
    if op_type == "Gemm":
        left = (None, -2) if attribute(node, "transA", 0) else (-2, None)
        right = (-1, None) if attribute(node, "transB", 0) else (None, -1)
        return [left, right, *map(_from_right, ranks[2:])]
    # Given positions, onnxruntime would refuse more tokens in a sequence than the tables have rows.
    if op_type == "RotaryEmbedding" and count == 3:
        table = ("sequence", "token", None)
        x = ("sequence", None, "token", None) if rank == 4 else table
        return [x, table, table, x]
    if contrib_op(node) == "MatMulNBits":
        return [_from_right(rank, [-1]), *parameters, _from_right(rank, [-1])]
    if contrib_op(node) in _CONTRIB_POINTWISE | _CONTRIB_NORMS:
        return [_from_right(each, [-1]) for each in ranks]

    effect, own = effect_of(node), own_axes(node, rank, opset)
    if own is None or op_type == "InstanceNormalization":  # Its weights lie on the second axis.
        return None
    own = [axis - rank for axis in own]
    data = _from_right(rank, own)
    if effect in (Effect.POINTWISE, Effect.NORMALIZE) or op_type == "Concat":
        return [_from_right(each, own) for each in ranks]
    if effect is Effect.PERMUTE:
        return [_from_right(rank), tuple(axis - rank for axis in permutation(node, rank) or ())]
    if op_type == "Gather":
        place, picks = own[0] + rank, tuple(f"pick {axis}" for axis in range(ranks[1]))
        return [data, picks, (*data[:place], *picks, *data[place + 1 :])]
    kept = data if ranks[-1] == rank else tuple(label for label in data if label is not None)
    return [data, *parameters, *[kept] * len(node.outputs)]
