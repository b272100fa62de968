"""Following a batch from the inputs, as a symbol in the shapes, and finding where its rows mix."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.frontends.held_sizes import resized_facts
from graphpass.graph.state import Key
from graphpass.graph.walk import is_used, operand, operands, reachable, subgraphs
from graphpass.ops.axes import Effect, effect_of, own_axes
from graphpass.ops.kinds import RESHAPES
from graphpass.ops.standard import attribute, constant_ints, from_first, standard_op
from graphpass.shapes import dims
from graphpass.shapes.analysis import Facts
from graphpass.shapes.assumptions import assume
from graphpass.shapes.dims import Dim, Shape
from graphpass.shapes.fact import UndecidedError, known
from graphpass.shapes.follow import Axis

_GATHERS = ("Gather", "GatherND")
_READ_NO_ROWS = ("CastLike", "Shape", "Size")
_OVER_ALL_AXES = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_OWN_AXES: dict[str, Callable[[ir.Node], Sequence[int] | None]] = {
    **dict.fromkeys(["Hardmax", "LpNormalization", "TopK"], lambda n: [attribute(n, "axis", -1)]),
    "CumSum": lambda node: constant_ints(node, "axis", 1),
    "MeanVarianceNormalization": lambda node: attribute(node, "axes", [0, 2, 3]),
    "Trilu": lambda node: [-2, -1],
}
"""These ops work along some axes and keep their rank, beside those that `ops.axes` knows."""


@dataclass(frozen=True)
class Batch:
    axes: Collection[tuple[str, int]]
    """Each is the name of an input, and an axis of it."""
    size: int
    """The size that the model was exported with."""
    is_held: bool
    """Whether constants had to be rewritten."""


BATCH: Key[Batch] = Key("batch", show=None)
"""A model has this if its batch was changed, which a run has yet to confirm."""


class Flow:
    """The model's inputs keep the old size. `old` has the facts for that, and `new` for any."""

    def __init__(self, model: ir.Model, batch: Batch) -> None:
        self._model, self.size = model, batch.size
        self.symbol = dims.symbol(is_positive=True)
        self.old = assume(model, Facts(model)).facts
        self.new = resized_facts(model, self.old, batch.axes, lambda _: self.symbol)
        inputs = {value.name: value for value in model.graph.inputs}
        self.axes = {inputs[name]: Axis(axis, batch.size) for name, axis in batch.axes}
        """Where the batch lies in each value that has one, by the old shapes."""

    def first_mixer(self, prepare: Callable[[ir.Node], None] = lambda node: None) -> ir.Node | None:
        """Return the first node that mixes rows. `prepare` may rewrite each before it is judged."""
        return next(self._walk(self._model.graph, prepare), None)

    def _walk(self, graph: ir.Graph, prepare: Callable[[ir.Node], None]) -> Iterator[ir.Node]:
        for node in list(graph):
            prepare(node)
            for body in subgraphs(node):
                self.new.derive(node)
                for value in body.inputs:
                    self._follow(value, node)
                yield from self._walk(body, prepare)
            self.new.derive(node)
            for value in filter(is_used, node.outputs):
                self._follow(value, node)
                if self._mixes(node, value):
                    yield node

    def varies(self, dim: Dim | None) -> bool:
        return dim is not None and self.symbol in dims.free_symbols(dim)

    def varying_axes(self, value: ir.Value) -> list[int]:
        return [index for index, dim in enumerate(self.new[value].shape or ()) if self.varies(dim)]

    def _follow(self, value: ir.Value, node: ir.Node) -> None:
        varying, shape = self.varying_axes(value), self.old[value].shape
        if len(varying) != 1 or shape is None:
            return
        (index,) = varying
        axis = Axis(index, self.size, dims.exact_quotient(shape[index], self.size) or 1)
        for source in (each for each in operands(node) if each in self.axes):
            own = self.axes[source]
            if standard_op(node) in RESHAPES:
                with contextlib.suppress(UndecidedError):
                    axis = next((a for a in self.places(source, shape) if a.index == index), axis)
            elif known(self.old[source].shape)[own.index] == shape[index]:
                axis = Axis(index, self.size, own.inner)
        self.axes[value] = axis

    def places(self, source: ir.Value, result: Shape) -> list[Axis]:
        """Return where a Reshape may put the batch, with the likeliest first.

        A batch of 1 fits on either side of the border between two axes.
        """
        axis, shape = self.axes[source], known(self.old[source].shape)
        stride, found = axis.inner * dims.product(shape[axis.index + 1 :]), []
        for index, size in enumerate(result):
            inner = dims.exact_quotient(stride, dims.product(result[index + 1 :]))
            if inner and dims.exact_quotient(size, inner * self.size) is not None:
                found.append(Axis(index, self.size, inner))
        if own := [each for each in found if result[each.index] == self.size]:
            # Several axes of size 1 keep their order.
            ones = list(itertools.takewhile(lambda size: size == 1, shape[: axis.index][::-1]))
            return own[min(len(ones), len(own) - 1) :] + found
        # It goes with the axis after it, unless that is the last, which holds the features.
        return sorted(found, key=lambda each: (each.index == len(result) - 1, -each.index))

    def picks_among_rows(self, node: ir.Node) -> bool:
        """Tell whether a node gathers along the batch, by indices that do not count its rows."""
        if standard_op(node) not in _GATHERS or (axis := self.axes.get(operand(node, 0))) is None:
            return False
        if node.op_type == "Gather":
            picked = [from_first(attribute(node, "axis", 0), self.old[operand(node, 0)].rank)]
        else:
            first = attribute(node, "batch_dims", 0)
            depth = dims.static_size((self.old[operand(node, 1)].shape or ())[-1:])
            picked = list(range(first, first + (depth or 0)))
        if axis.index not in picked:
            return False

        def sources(reader: ir.Node) -> Iterator[ir.Node]:
            read = () if reader.op_type in _GATHERS else operands(reader)
            return filter(None, (value.producer() for value in read))

        behind = reachable(filter(None, [operand(node, 1).producer()]), sources)
        ranges = (each.outputs[0] for each in behind if each.op_type == "Range")
        return not any(map(self.varying_axes, ranges))

    def _mixes(self, node: ir.Node, result: ir.Value) -> bool:
        if self.axes.keys().isdisjoint(node.inputs):
            return False
        if node.op_type in _READ_NO_ROWS or subgraphs(node):
            return False
        if self._works_along_batch(node):
            return True
        if varying := self.varying_axes(result):
            return len(varying) > 1
        # A new symbol may stand for the batch.
        given = {dim for value in operands(node) for dim in self.new[value].shape or ()}
        shape = self.new[result].shape
        return shape is not None and all(isinstance(dim, int) or dim in given for dim in shape)

    def _works_along_batch(self, node: ir.Node) -> bool:
        """Such a node may mix rows on rare values alone, which no run would show."""
        data, op_type = node.inputs[0], standard_op(node) or ""
        if op_type in _OVER_ALL_AXES or self.picks_among_rows(node):
            return True
        if data is None or data not in self.axes:
            return False
        index, rank = self.axes[data].index, self.old[data].rank
        if effect_of(node) in (Effect.NORMALIZE, Effect.PIECE):
            return index in (own_axes(node, rank, self._model.opset_imports[""]) or ())
        axes = _OWN_AXES[op_type](node) if op_type in _OWN_AXES else ()
        return axes is None or index in (from_first(axis, rank) for axis in axes)
