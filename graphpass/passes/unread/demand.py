"""This analysis finds the part of each value that can reach an output.

One sweep goes backwards. A node whose results are read in part needs only that part of its
operands, if it treats each position by itself. Any other node reads everything, unless the pass
that asks knows better: it says where a part starts, as at a Slice or behind a mask.
"""

from __future__ import annotations

import abc
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from graphpass.graph.constants import constant_tensor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import dependencies, is_used, operand, operands
from graphpass.ops.axes import Effect, effect_of
from graphpass.ops.contrib import contrib_op
from graphpass.ops.float16 import CARRIED
from graphpass.ops.kinds import RESHAPES
from graphpass.ops.quantization import borders_quantization
from graphpass.ops.standard import attribute, has_parameter, standard_op
from graphpass.passes.weights import stored_weight
from graphpass.shapes.analysis import Facts
from graphpass.shapes.follow import Axes, MixedError, Passage


class Window(NamedTuple):
    """The positions of a Python slice. On an axis of unknown size, it touches one of the ends."""

    start: int
    stop: int | None

    def hull(self, other: Window) -> Window | None:
        if self.stop is not None and other.stop is not None:
            return Window(min(self.start, other.start), max(self.stop, other.stop))
        return Window(min(self.start, other.start), None) if self.stop is other.stop else None


@dataclass(frozen=True)
class Part:
    """A window on one axis. Without a window, it is the live rows of the tokens and the batch."""

    axes: Axes
    window: Window | None = None


def _join(first: Part | None, second: Part | None) -> Part | None:
    """Return a part that holds both. None stands for the whole value."""
    if first is None or second is None or first.axes != second.axes:
        return None
    if first.window is None or second.window is None:
        return first if first == second else None
    hull = first.window.hull(second.window)
    return None if hull is None else replace(first, window=hull)


@dataclass(frozen=True)
class Shrinking:
    """How a node runs on a part. An operand that it does not name is the same for all positions."""

    part: Part
    """The part of the first result that is in use."""
    results: dict[ir.Value, Part]
    operands: dict[int, Part]
    broadcast: tuple[int, ...]
    """These operands have some of the axes, and are broadcast along the others."""


class Question(abc.ABC):
    """What a pass adds to the analysis."""

    scope: Scope
    facts: Facts
    outputs: Mapping[ir.Value, Part]
    """The outputs that are read in part."""
    shrunk: Container[ir.Value] = ()
    """The values that the pass shrinks by other means, if they are read in part."""

    @abc.abstractmethod
    def reads(self, node: ir.Node, demands: Demands) -> Mapping[int, Part]:
        """Return the operands, by index, of which a node that keeps its size reads only a part."""

    @abc.abstractmethod
    def fits(self, node: ir.Node, shrinking: Shrinking, demands: Demands) -> bool:
        """Tell whether the pass can shrink a node so."""

    def answer(self, fixed: Iterable[object]) -> Demands:
        """The `fixed` nodes do not shrink. Nor do those that do not fit, which then read more."""
        fixed = set(fixed)
        while True:
            demands = Demands(self, fixed)
            members = demands.members.items()
            unfit = [*demands.stuck, *(n for n, s in members if not self.fits(n, s, demands))]
            if not unfit:
                return demands
            fixed.update(unfit)


class Demands:
    """`demands[value]` is the part that is read, or None if all of the value may be."""

    def __init__(self, question: Question, fixed: Container[object]) -> None:
        graph = question.scope.graph
        self._facts, self._opset = question.facts, question.scope.opset
        self._parts: dict[ir.Value, Part | None] = dict.fromkeys(graph.outputs)
        self._parts.update(question.outputs)
        self.shrinking: dict[ir.Node, Shrinking] = {}
        self.starts: dict[ir.Node, Mapping[int, Part]] = {}
        """The nodes that keep their size, and yet read only parts of some operands."""
        for_shape = []
        for node in reversed(graph):
            if standard_op(node) == "Shape":
                continue
            reads = dict(enumerate([*node.inputs, *dependencies(node)[len(operands(node)) :]]))
            parts: Mapping[int, Part] = {}
            may_shrink = node not in fixed and _may_shrink(node)
            if may_shrink and standard_op(node) in RESHAPES and node.outputs[0] not in self._parts:
                for_shape.append(node)
                del reads[0]
            elif may_shrink and (shrinking := self._shrink(node)):
                self.shrinking[node], parts = shrinking, shrinking.operands
            elif parts := question.reads(node, self):
                self.starts[node] = parts
            for index, value in reads.items():
                if value is not None:
                    part = parts.get(index)
                    self._parts[value] = _join(self._parts.get(value, part), part)
        self.stuck = [node for node in reversed(for_shape) if not self._shrink_along(node)]
        self.members = self._worth_shrinking(graph, question.shrunk)
        """The nodes to shrink, in order."""

    def __getitem__(self, value: ir.Value) -> Part | None:
        return self._parts.get(value)

    def _worth_shrinking(
        self, graph: ir.Graph, shrunk: Container[ir.Value]
    ) -> dict[ir.Node, Shrinking]:
        """Return the costly nodes, with all that read a shrunk value.

        A node that merges the axes with others comes along, so that they are cut before that.
        """
        members: dict[ir.Node, Shrinking] = {}
        for node in filter(self.shrinking.__contains__, graph):
            follows = any(v in shrunk or v.producer() in members for v in operands(node))
            merges = any(
                not axis.is_whole_dim(self._facts[value].shape or ())
                for value, part in self.shrinking[node].results.items()
                for axis in part.axes
            )
            if follows or merges or _is_costly(node):
                members[node] = self.shrinking[node]
        return members

    def _shrink_along(self, node: ir.Node) -> bool:
        """Let a Reshape whose numbers nobody reads take whatever part its operand has."""
        if (part := self[operand(node, 0)]) is None:
            return True
        passage = Passage(node, self._facts, self._opset)
        try:
            axes = passage.follow_all(part.axes, 0, passage.first_result)
        except MixedError:
            return False
        own = self._parts[node.outputs[0]] = replace(part, axes=axes or ())
        self.shrinking[node] = Shrinking(own, {node.outputs[0]: own}, {0: part}, ())
        return True

    def _shrink(self, node: ir.Node) -> Shrinking | None:
        slots = {v: len(node.inputs) + i for i, v in enumerate(node.outputs) if is_used(v)}
        read = [value for value in slots if value in self._parts]
        if not read or (part := self[read[0]]) is None:
            return None
        passage, source = Passage(node, self._facts, self._opset), slots[read[0]]
        try:
            axes = {value: passage.follow_all(part.axes, source, s) for value, s in slots.items()}
            found = [
                [passage.follow(axis, source, slot) for axis in part.axes]
                for slot in range(len(node.inputs))
            ]
        except MixedError:
            return None
        for value in read:
            joined = _join(replace(part, axes=axes[value] or ()), self[value])
            if joined is None:
                return None
            part = replace(part, window=joined.window)
        whole = {
            slot: replace(part, axes=tuple(filter(None, own)))
            for slot, own in enumerate(found)
            if all(own)
        }
        broadcast = tuple(slot for slot, own in enumerate(found) if any(own) and not all(own))
        if not whole or not all(axes.values()):
            return None
        if broadcast and effect_of(node) is not Effect.POINTWISE:
            return None
        results = {value: replace(part, axes=own or ()) for value, own in axes.items()}
        return Shrinking(part, results, whole, broadcast)


def is_product(node: ir.Node) -> bool:
    return standard_op(node) in ("Gemm", "MatMul") or contrib_op(node) == "MatMulNBits"


def weights_of(node: ir.Node) -> int:
    """Return the multiply-adds for each row, in a product with stored weights."""
    if contrib_op(node) == "MatMulNBits":
        return int(attribute(node, "K") * attribute(node, "N"))
    if not is_product(node) and contrib_op(node) != "Attention":
        return 0
    weights = constant_tensor(stored_weight(operand(node, 1)))
    return 0 if weights is None else weights.size


def _is_costly(node: ir.Node) -> bool:
    """A norm that is spelled out starts with a Pow or a reduction."""
    is_norm = effect_of(node) in (Effect.NORMALIZE, Effect.REDUCE) or standard_op(node) == "Pow"
    return is_norm or is_product(node)


def _may_shrink(node: ir.Node) -> bool:
    if standard_op(node) == "Squeeze" and not has_parameter(node, "axes", 1):
        return False  # It would also drop an axis that has shrunk to one position.
    # onnxruntime computes such nodes in another way once they have other neighbours.
    return not CARRIED.is_set(node) and not borders_quantization(node)
