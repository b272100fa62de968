"""Rewriting the constants that hold the size of a fixed batch, so that it can have any.

The batch is followed from the inputs, as a symbol in the shapes. A node that meets it gets sizes
that grow with it, and a constant with a part for each row gets as many parts as there are rows.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphpass.frontends.held_sizes import resized_facts
from graphpass.graph.builder import SLICE_BY_INPUTS_SINCE, Builder
from graphpass.graph.constants import Array, constant_array
from graphpass.graph.dataflow import varying_values
from graphpass.graph.edit import remove_orphans
from graphpass.graph.names import Names
from graphpass.graph.scope import Scope
from graphpass.graph.state import Key
from graphpass.graph.walk import is_used, operand, operands, optional_operand, subgraphs
from graphpass.ops.axes import Effect, effect_of, own_axes
from graphpass.ops.kinds import RESHAPES
from graphpass.ops.purity import is_pure
from graphpass.ops.standard import standard_op
from graphpass.shapes import dims
from graphpass.shapes.analysis import Facts
from graphpass.shapes.assumptions import assume
from graphpass.shapes.dims import Shape
from graphpass.shapes.fact import Site, UndecidedError, known, normalize_axis, require
from graphpass.shapes.follow import Axis, MixedError, Passage

_READ_NO_ROWS = ("CastLike", "Shape", "Size")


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


def free_batch(model: ir.Model, batch: Batch) -> ir.Node | None:
    """Rewrite the model if the batch is held, and return the first node that mixes its rows.

    The inputs keep their shapes. A node that has no rule may still hold the old size.
    """
    main = Scope(model.graph, model.opset_imports, False, Names(model))
    return next(_Rewriter(model, batch).walk(main), None)


class _Rewriter:
    def __init__(self, model: ir.Model, batch: Batch) -> None:
        self._size, self._rewrites = batch.size, batch.is_held
        self._symbol = dims.symbol(is_positive=True)
        self._old = assume(model, Facts(model)).facts
        inputs = {value.name: value for value in model.graph.inputs}
        self._axes = {inputs[name]: Axis(axis, batch.size) for name, axis in batch.axes}
        """Where the batch lies in each value that has one, by the old shapes."""
        self._source = next((value, axis.index) for value, axis in self._axes.items())
        self._from_inputs = varying_values(model.graph)
        self._new = resized_facts(model, self._old, batch.axes, lambda _: self._symbol)

    def walk(self, scope: Scope) -> Iterator[ir.Node]:
        """Yield the nodes that mix rows."""
        for node in list(scope.graph):
            if self._rewrites and any(value in self._axes for value in operands(node)):
                former = operands(node)
                self._builder = Builder(scope, before=node)
                with contextlib.suppress(UndecidedError, MixedError):
                    site = Site.of(node, self._old.__getitem__, scope.opset)
                    _RULES.get(standard_op(node) or "", _Rewriter._broadcasting)(self, site)
                remove_orphans(former, is_pure)
            for body in subgraphs(node):
                self._new.derive(node)
                for value in body.inputs:
                    self._follow(value, node)
                yield from self.walk(Scope(body, scope.opset_imports, False, scope.names))
            self._new.derive(node)
            for value in filter(is_used, node.outputs):
                self._follow(value, node)
                if self._mixes(node, value, scope.opset):
                    yield node

    # Following the batch

    def _batched_axes(self, value: ir.Value) -> list[int]:
        shape = self._new[value].shape or ()
        return [i for i, dim in enumerate(shape) if self._symbol in dims.free_symbols(dim)]

    def _follow(self, value: ir.Value, node: ir.Node) -> None:
        places, shape = self._batched_axes(value), self._old[value].shape
        if len(places) != 1 or shape is None:
            return
        (index,) = places
        axis = Axis(index, self._size, dims.exact_quotient(shape[index], self._size) or 1)
        for source in filter(self._axes.__contains__, operands(node)):
            own = self._axes[source]
            if standard_op(node) in RESHAPES:
                with contextlib.suppress(UndecidedError):
                    axis = next((a for a in self._places(source, shape) if a.index == index), axis)
            elif known(self._old[source].shape)[own.index] == shape[index]:
                axis = Axis(index, self._size, own.inner)
        self._axes[value] = axis

    def _places(self, source: ir.Value, result: Shape) -> list[Axis]:
        """Return where a Reshape may put the batch, with the likeliest first.

        A batch of 1 fits on either side of the border between two axes.
        """
        axis, shape = self._axes[source], known(self._old[source].shape)
        stride, found = axis.inner * dims.product(shape[axis.index + 1 :]), []
        for index, size in enumerate(result):
            inner = dims.exact_quotient(stride, dims.product(result[index + 1 :]))
            if inner and dims.exact_quotient(size, inner * self._size) is not None:
                found.append(Axis(index, self._size, inner))
        if own := [each for each in found if result[each.index] == self._size]:
            # Several axes of size 1 keep their order.
            ahead = next((n for n, size in enumerate(shape[: axis.index][::-1]) if size != 1), None)
            return own[min(axis.index if ahead is None else ahead, len(own) - 1) :] + found
        # It goes with the axis after it, unless that is the last, which holds the features.
        return sorted(found, key=lambda each: (each.index == len(result) - 1, -each.index))

    def _mixes(self, node: ir.Node, result: ir.Value, opset: int) -> bool:
        sources = [value for value in operands(node) if value in self._axes]
        if not sources or node.op_type in _READ_NO_ROWS or subgraphs(node):
            return False
        if effect_of(node) is Effect.NORMALIZE and (axis := self._axes.get(operand(node, 0))):
            return axis.index in (own_axes(node, self._old[operand(node, 0)].rank, opset) or ())
        if places := self._batched_axes(result):
            return len(places) > 1
        # A new symbol may stand for the batch.
        given = {dim for value in operands(node) for dim in self._new[value].shape or ()}
        shape = self._new[result].shape
        return shape is not None and all(isinstance(dim, int) or dim in given for dim in shape)

    # Sizes

    def _reshape(self, site: Site) -> None:
        node, old = site.node, known(self._old[site.node.outputs[0]].shape)
        require(operand(node, 0) in self._axes)
        places = [place.index for place in self._places(operand(node, 0), old)]
        self._new.derive(node)
        target = self._new[operand(node, 1)].elements or ()
        # Sizes that the model computes from the batch say where it goes, and a -1 does not.
        is_computed = any(size and self._symbol in dims.free_symbols(size) for size in target)
        require(bool(places) and not is_computed)
        if self._batched_axes(node.outputs[0]) == places[:1]:
            return
        fixed = dims.constant_target((*old[: places[0]], self._symbol, *old[places[0] + 1 :]))
        if fixed is not None:
            node.replace_input_with(1, self._builder.ints(fixed))
            node.attributes.pop("allowzero", None)
        else:
            self._grow_entry(site, 1, places[0])

    def _expand(self, site: Site) -> None:
        axis = known(self._axes.get(operand(site.node, 0)))
        target = known(self._new[operand(site.node, 1)].elements)
        index = axis.index - len(site.shape()) + len(target)
        if index >= 0 and isinstance(target[index], int) and target[index] != 1:
            self._grow_entry(site, 1, index)

    def _resize(self, site: Site) -> None:
        axis, rank = known(self._axes.get(operand(site.node, 0))), len(site.shape())
        axes = [normalize_axis(each, rank) for each in site.attribute("axes", range(rank))]
        sizes = known(self._new[known(optional_operand(site.node, 3))].elements)
        require(axis.index in axes and len(sizes) == len(axes))
        if isinstance(sizes[index := axes.index(axis.index)], int):
            self._grow_entry(site, 3, index)

    def _slice(self, site: Site) -> None:
        axis, shape = known(self._axes.get(operand(site.node, 0))), site.shape()
        require(site.opset >= SLICE_BY_INPUTS_SINCE)
        ends = known(self._new[operand(site.node, 2)].ints)
        axes = site.ints("axes", 3) if site.has("axes", 3) else range(len(ends))
        is_whole = known(self._old[site.node.outputs[0]].shape)[axis.index] == shape[axis.index]
        for index, each in enumerate(axes):
            if is_whole and normalize_axis(each, len(shape)) == axis.index and ends[index] > 0:
                ends[index] = dims.INT32_MAX
                dtype = known(site.input(2).dtype).numpy()
                site.node.replace_input_with(2, self._builder.constant(np.array(ends, dtype)))

    def _grow_entry(self, site: Site, slot: int, index: int) -> None:
        """Multiply one entry of a list of sizes by the new batch over the old."""
        builder, sizes = self._builder, operand(site.node, slot)
        count = len(known(site.input(slot).elements))
        bounds = itertools.pairwise((0, index, index + 1, count))
        before, entry, after = (builder.slice(sizes, 0, start, stop) for start, stop in bounds)
        for_one_row = builder.op("Div", entry, builder.ints([self._size]))
        grown = builder.op("Mul", for_one_row, builder.dim(*self._source))
        site.node.replace_input_with(slot, builder.concat([before, grown, after], 0))

    # Constants with a part for each row

    def _broadcasting(self, site: Site) -> None:
        node = site.node
        passage = Passage(node, self._old, site.opset)
        source = next(slot for slot, value in enumerate(node.inputs) if value in self._axes)
        for slot, value in self._unbatched(node, range(len(node.inputs))):
            axis = passage.follow(self._axes[operand(node, source)], source, slot)
            if axis and (node.op_type == "Concat" or site.shape(slot)[axis.index] != 1):
                node.replace_input_with(slot, self._for_each_row(value, axis))

    def _recurrent(self, site: Site) -> None:
        for slot, value in self._unbatched(site.node, [4, 5, 6]):
            index = 0 if slot == 4 or site.attribute("layout", 0) else 1
            rows = known(dims.exact_quotient(site.shape(slot)[index], self._size))
            repeated = self._for_each_row(value, Axis(index, self._size, rows))
            site.node.replace_input_with(slot, repeated)

    def _elements(self, site: Site) -> None:
        node = site.node
        axis = next(self._axes[value] for value in operands(node) if value in self._axes)
        require(axis.index != normalize_axis(site.attribute("axis", 0), len(site.shape())))
        for slot, value in self._unbatched(node, range(len(node.inputs))):
            node.replace_input_with(slot, self._for_each_row(value, axis))

    def _gather(self, site: Site) -> None:
        """Each row picks from its own part of the data."""
        node, builder = site.node, self._builder
        data, indices = operand(node, 0), operand(node, 1)
        axis, shape, picks = known(self._axes.get(data)), site.shape(), site.shape(1)
        require(shape[axis.index] == self._size * axis.inner and picks[:1] == (self._size,))
        require(indices not in self._axes)
        if node.op_type == "Gather":
            require(axis.index == normalize_axis(site.attribute("axis", 0), len(shape)))
            counts_rows = np.array(1, np.int64)
        else:
            column = axis.index - site.attribute("batch_dims", 0)
            depth = known(dims.static_size(picks[-1:]))
            require(len(picks) > 1 and column < depth and (column >= 0 or axis.index == 0))
            counts_rows = (np.arange(depth) == column).astype(np.int64)
        step = counts_rows * (axis.inner if isinstance(axis.inner, int) else 0)
        first = self._first_row(indices, Axis(0, self._size), step)
        count = builder.squeeze(builder.dim(*self._source), [0])
        zero, one = (builder.scalar(number, ir.DataType.INT64) for number in (0, 1))
        if isinstance(axis.inner, int):
            stride = builder.ints([axis.inner])
        else:
            stride = builder.op("Div", builder.dim(data, axis.index), count)
        starts = builder.op("Mul", builder.op("Range", zero, count, one), stride)
        by_row = builder.reshape(starts, [-1, *[1] * len(picks[1:])])
        offsets = builder.op("Mul", by_row, builder.constant(counts_rows))
        offsets = builder.op("Cast", offsets, to=known(site.input(1).dtype))
        node.replace_input_with(1, builder.op("Add", first, offsets))

    def _unbatched(self, node: ir.Node, slots: Collection[int]) -> Iterator[tuple[int, ir.Value]]:
        for slot in slots:
            value = optional_operand(node, slot)
            if value is not None and not self._batched_axes(value):
                yield slot, value

    def _for_each_row(self, value: ir.Value, axis: Axis) -> ir.Value:
        builder, rank = self._builder, known(self._old[value].rank)
        before, after = ([1] * count for count in (axis.index, rank - axis.index - 1))
        first = self._first_row(value, axis)
        parts = builder.ints(before), builder.dim(*self._source), builder.ints(after)
        return builder.op("Tile", first, builder.concat(parts, 0))

    def _first_row(self, value: ir.Value, axis: Axis, step: Array | None = None) -> ir.Value:
        """The parts of a constant have to be alike, or as indices to go up by a `step`."""
        size = known(self._old[value].shape)[axis.index]
        require(size == self._size * axis.inner and value not in self._from_inputs)
        if self._size == 1:
            return value
        if (array := constant_array(value)) is not None:
            first, *others = np.split(array, self._size, axis.index)
            for row, part in enumerate(others, 1):
                require(np.array_equal(part, first if step is None else first + row * step))
        return self._builder.slice(value, axis.index, 0, known(dims.static_size((axis.inner,))))


_RULES: dict[str, Callable[[_Rewriter, Site], None]] = {
    "Expand": _Rewriter._expand,
    "Reshape": _Rewriter._reshape,
    "Resize": _Rewriter._resize,
    "Slice": _Rewriter._slice,
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _Rewriter._recurrent),
    **dict.fromkeys(["Gather", "GatherND"], _Rewriter._gather),
    **dict.fromkeys(["GatherElements", "ScatterElements"], _Rewriter._elements),
}
