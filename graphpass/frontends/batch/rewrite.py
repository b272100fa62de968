"""Rewriting the constants that hold the size of a fixed batch.

A node that meets the batch gets sizes that grow with it, and a constant with a part for each row
gets as many parts as there are rows. A rule that lacks a fact leaves its node alone.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from graphpass.frontends.batch.flow import Batch, Flow
from graphpass.graph.builder import Builder
from graphpass.graph.constants import Array, constant_array
from graphpass.graph.dataflow import varying_values
from graphpass.graph.edit import remove_orphans
from graphpass.graph.names import Names
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, operands, optional_operand
from graphpass.ops.purity import is_pure
from graphpass.ops.standard import standard_op
from graphpass.shapes import dims
from graphpass.shapes.fact import Site, UndecidedError, known, normalize_axis, require
from graphpass.shapes.follow import Axis, MixedError, Passage


def free_batch(model: ir.Model, batch: Batch) -> ir.Node | None:
    """Rewrite the model, and return the first node that mixes its rows all the same."""
    flow, main = Flow(model, batch), Scope(model.graph, model.opset_imports, False, Names(model))
    from_inputs = varying_values(model.graph)

    def rewrite(node: ir.Node) -> None:
        if node.op_type != "Expand" and flow.axes.keys().isdisjoint(node.inputs):
            return
        former, site = operands(node), Site.of(node, flow.old.__getitem__, main.opset)
        rule = _RULES.get(standard_op(node) or "", _broadcasting)
        with contextlib.suppress(UndecidedError, MixedError):
            rule(_RowBuilder(main.around(node), node, flow, from_inputs), site)
        remove_orphans(former, is_pure)

    return flow.first_mixer(rewrite)


class _RowBuilder(Builder):
    def __init__(self, scope: Scope, node: ir.Node, flow: Flow, from_inputs: set[ir.Value]) -> None:
        super().__init__(scope, before=node)
        self.flow, self._from_inputs = flow, from_inputs

    def rows(self) -> ir.Value:
        """Return the size of the batch, as a vector of one element."""
        first_input, axis = next(iter(self.flow.axes.items()))
        return self.dim(first_input, axis.index)

    def grown(self, sizes: ir.Value, index: int) -> ir.Value:
        """Multiply one entry of a list of sizes by the new batch over the old."""
        bounds = itertools.pairwise(
            (0, index, index + 1, len(known(self.flow.old[sizes].elements)))
        )
        before, entry, after = (self.slice(sizes, 0, start, stop) for start, stop in bounds)
        for_one_row = self.op("Div", entry, self.ints([self.flow.size]))
        return self.concat([before, self.op("Mul", for_one_row, self.rows()), after], 0)

    def for_each_row(self, value: ir.Value, axis: Axis) -> ir.Value:
        first, rank = self.first_row(value, axis), known(self.flow.old[value].rank)
        before, after = (self.ints([1] * count) for count in (axis.index, rank - axis.index - 1))
        return self.op("Tile", first, self.concat([before, self.rows(), after], 0))

    def first_row(self, value: ir.Value, axis: Axis, step: Array | None = None) -> ir.Value:
        """The parts of a constant have to be alike, or as indices to go up by a `step`."""
        count, size = self.flow.size, known(self.flow.old[value].shape)[axis.index]
        require(size == count * axis.inner and value not in self._from_inputs)
        if count == 1:
            return value
        if (array := constant_array(value)) is not None:
            first, *others = np.split(array, count, axis.index)
            for row, part in enumerate(others, 1):
                require(np.array_equal(part, first if step is None else first + row * step))
        return self.slice(value, axis.index, 0, known(dims.static_size((axis.inner,))))

    def unbatched(self, node: ir.Node, slots: Iterable[int]) -> Iterator[tuple[int, ir.Value]]:
        for slot in slots:
            value = optional_operand(node, slot)
            if value is not None and not self.flow.varying_axes(value):
                yield slot, value


def _reshape(builder: _RowBuilder, site: Site) -> None:
    flow, node = builder.flow, site.node
    data, sizes, old = operand(node, 0), operand(node, 1), known(flow.old[node.outputs[0]].shape)
    # Sizes that the model computes from the batch say where it goes, and a -1 does not.
    require(data in flow.axes and not any(map(flow.varies, flow.new[sizes].elements or ())))
    index = known(next(iter(flow.places(data, old)), None)).index
    flow.new.derive(node)
    require(flow.varying_axes(node.outputs[0]) != [index])
    if (fixed := dims.constant_target((*old[:index], flow.symbol, *old[index + 1 :]))) is None:
        node.replace_input_with(1, builder.grown(sizes, index))
    else:
        node.replace_input_with(1, builder.ints(fixed))
        node.attributes.pop("allowzero", None)


def _expand(builder: _RowBuilder, site: Site) -> None:
    flow, node, shape = builder.flow, site.node, site.shape()
    data, target = operand(node, 0), known(flow.new[operand(node, 1)].elements)
    for axis, size in enumerate(shape):
        index = axis - len(shape) + len(target)
        entry = target[index] if index >= 0 else None
        if data in flow.axes and flow.axes[data].index == axis:
            if isinstance(entry, int) and entry != 1:
                node.replace_input_with(1, builder.grown(operand(node, 1), index))
        elif entry == flow.symbol and size == flow.size > 1:
            node.replace_input_with(0, builder.first_row(data, Axis(axis, flow.size)))


def _resize(builder: _RowBuilder, site: Site) -> None:
    flow, rank, sizes = builder.flow, len(site.shape()), known(optional_operand(site.node, 3))
    batch, entries = known(flow.axes.get(operand(site.node, 0))), known(flow.new[sizes].elements)
    for index, axis in enumerate(site.attribute("axes", range(rank))[: len(entries)]):
        if normalize_axis(axis, rank) == batch.index and isinstance(entries[index], int):
            site.node.replace_input_with(3, builder.grown(sizes, index))


def _slice(builder: _RowBuilder, site: Site) -> None:
    flow, node, shape = builder.flow, site.node, site.shape()
    batch, ends = known(flow.axes.get(operand(node, 0))).index, site.ints("ends", 2)
    given = site.ints("axes", 3) if site.has("axes", 3) else range(len(ends))
    axes = [normalize_axis(axis, len(shape)) for axis in given]
    require(batch in axes and known(flow.old[node.outputs[0]].shape)[batch] == shape[batch])
    require(ends[axes.index(batch)] > 0)
    ends[axes.index(batch)] = dims.INT32_MAX
    if "ends" in node.attributes:
        node.attributes["ends"] = ir.AttrInt64s("ends", ends)
    else:
        dtype = known(site.input(2).dtype).numpy()
        node.replace_input_with(2, builder.constant(np.array(ends, dtype)))


def _broadcasting(builder: _RowBuilder, site: Site) -> None:
    flow, node = builder.flow, site.node
    passage = Passage(node, flow.old, site.opset)
    source = next(slot for slot, value in enumerate(node.inputs) if value in flow.axes)
    for slot, value in builder.unbatched(node, range(len(node.inputs))):
        axis = passage.follow(flow.axes[operand(node, source)], source, slot)
        if axis and (node.op_type == "Concat" or site.shape(slot)[axis.index] != 1):
            node.replace_input_with(slot, builder.for_each_row(value, axis))


def _recurrent(builder: _RowBuilder, site: Site) -> None:
    """The lengths and the initial states have a part for each row."""
    for slot, value in builder.unbatched(site.node, [4, 5, 6]):
        index = 0 if slot == 4 or site.attribute("layout", 0) else 1
        inner = known(dims.exact_quotient(site.shape(slot)[index], builder.flow.size))
        axis = Axis(index, builder.flow.size, inner)
        site.node.replace_input_with(slot, builder.for_each_row(value, axis))


def _elementwise_picks(builder: _RowBuilder, site: Site) -> None:
    """The operands have the batch on one axis, and it is not the one that the indices go along."""
    flow, node = builder.flow, site.node
    axis = next(flow.axes[value] for value in operands(node) if value in flow.axes)
    picked = site.attribute("batch_dims", site.attribute("axis", 0))
    require(axis.index != normalize_axis(picked, len(site.shape())))
    for slot, value in builder.unbatched(node, range(len(node.inputs))):
        node.replace_input_with(slot, builder.for_each_row(value, axis))


def _gather(builder: _RowBuilder, site: Site) -> None:
    """Each row picks from its own part of the data."""
    if site.attribute("batch_dims", 0):
        _elementwise_picks(builder, site)
        return
    flow, node, picks = builder.flow, site.node, site.shape(1)
    data, indices = operand(node, 0), operand(node, 1)
    require(flow.picks_among_rows(node) and picks[:1] == (flow.size,))
    axis = flow.axes[data]
    require(site.shape()[axis.index] == flow.size * axis.inner)
    # This has a 1 for the part of an index that goes along the batch.
    along = np.array(1, np.int64)
    if node.op_type == "GatherND":
        require(len(picks) > 1)
        along = (np.arange(known(dims.static_size(picks[-1:]))) == axis.index).astype(np.int64)
    length = dims.static_size((axis.inner,))
    if indices not in flow.axes or flow.size > 1:
        indices = builder.first_row(indices, Axis(0, flow.size), along * (length or 0))
    if length is None:
        stride = builder.op("Div", builder.dim(data, axis.index), builder.rows())
    else:
        stride = builder.ints([length])
    zero, one = (builder.scalar(number, ir.DataType.INT64) for number in (0, 1))
    rows = builder.op("Range", zero, builder.squeeze(builder.rows(), [0]), one)
    rows = builder.reshape(rows, [-1, *[1] * len(picks[1:])])
    stored, indices = constant_array(indices), builder.op("Cast", indices, to=ir.DataType.INT64)
    if stored is None or (stored < 0).any():  # Such an index counts from the end of its own row.
        is_negative = builder.op("Cast", builder.op("Less", indices, zero), to=ir.DataType.INT64)
        rows = builder.op("Add", rows, is_negative)
    offsets = builder.op("Mul", rows, builder.op("Mul", stride, builder.constant(along)))
    node.replace_input_with(1, builder.op("Add", indices, offsets))


_RULES: dict[str, Callable[[_RowBuilder, Site], None]] = {
    "Expand": _expand,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _recurrent),
    **dict.fromkeys(["Gather", "GatherND"], _gather),
    **dict.fromkeys(["GatherElements", "ScatterElements"], _elementwise_picks),
}
