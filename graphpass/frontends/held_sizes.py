"""A fixed dim can get another size only if no constant in the model still holds the old one.

The facts are derived as the model stands, and again with a symbol for the dim. A dim then *varies*
if the symbol reaches it. A node holds the old size if

- it needs a varying dim to agree with one that does not vary,
- it loses a varying dim, though that is not what its op is for, or
- a constant tells it where such a dim ends.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from graphpass.graph.constants import Array, constant_array
from graphpass.graph.inline import inline_call
from graphpass.graph.names import Names, node_label
from graphpass.graph.scope import Scope
from graphpass.graph.walk import (
    defined_values,
    dependencies,
    nested_graphs,
    operand,
    operands,
    optional_operand,
    subgraphs,
)
from graphpass.ops.kinds import PRODUCTS, REDUCTIONS
from graphpass.ops.standard import standard_op
from graphpass.shapes import dims
from graphpass.shapes.agreements import agreements
from graphpass.shapes.analysis import Facts
from graphpass.shapes.assumptions import assume
from graphpass.shapes.dims import Dim, Shape
from graphpass.shapes.fact import Fact, Site, UndecidedError, known, normalize_axis

_Facts: TypeAlias = dict[ir.Value, Fact]

_SYMBOL = "the dim that changes"
_GROWTH = 32
"""A dim that grows by this factor shows it behind the strides of a usual network."""
_CONSUMING = (
    REDUCTIONS
    | PRODUCTS
    | set(
        """
        ArgMax ArgMin CastLike Gather GatherElements GatherND GlobalAveragePool GlobalLpPool
        GlobalMaxPool Resize ScatterElements ScatterND Shape Size Slice TopK
        """.split()
    )
)
"""The results of these ops need not show the sizes of their operands."""


def holder_of_size(
    model: ir.Model, axes: Collection[tuple[str, int]], trusts_reshapes: bool = False
) -> ir.Node | None:
    """Return a node that would not follow, if these axes of the inputs changed together.

    With `trusts_reshapes`, a Reshape that keeps the dim may put it on any axis.
    """
    copy = _inlined(model)
    ordinary = assume(copy, Facts(copy)).facts

    def facts_with(size: Callable[[Dim], Dim]) -> _Facts:
        facts = resized_facts(copy, ordinary, axes, size)
        return {v: facts[v] for graph in nested_graphs(copy.graph) for v in defined_values(graph)}

    symbol = dims.symbol(_SYMBOL, is_positive=True)
    before, larger = facts_with(lambda old: old), facts_with(lambda old: old * _GROWTH)
    opset = copy.opset_imports.get("", 0)
    search = _Search(before, facts_with(lambda _: symbol), opset, trusts_reshapes)
    search.find_varying(larger)
    return search.first_holder(copy.graph)


def resized_facts(
    model: ir.Model, facts: Facts, axes: Collection[tuple[str, int]], size: Callable[[Dim], Dim]
) -> Facts:
    """Return the facts that hold if these axes of the inputs have other sizes."""
    assumed = {}
    for value in model.graph.inputs:
        sizes = enumerate((fact := facts[value]).shape or ())
        shape = tuple(size(dim) if (value.name, axis) in axes else dim for axis, dim in sizes)
        assumed[value] = Fact(fact.dtype, fact.shape and shape)
    return Facts(model, assumed)


def _inlined(model: ir.Model) -> ir.Model:
    """Return a copy without calls, in which what a call computes has the call's name."""
    copy = model.clone()
    main = Scope(copy.graph, dict(copy.opset_imports), False, Names(copy))
    for graph in nested_graphs(copy.graph):
        while calls := [node for node in graph if node.op_identifier() in copy.functions]:
            call, name = calls[0], node_label(calls[0])
            for node in inline_call(main.around(call), call, copy.functions[call.op_identifier()]):
                node.name = name
    return copy


class _Search:
    def __init__(self, before: _Facts, after: _Facts, opset: int, trusts_reshapes: bool) -> None:
        self._before, self._after, self._opset = before, after, opset
        self._trusts_reshapes = trusts_reshapes
        self._varying: set[Dim] = set()

    def find_varying(self, larger: _Facts) -> None:
        """A dim that the symbol merely hides is the same at a larger size, and does not count."""
        for value, fact in self._after.items():
            others = _sizes(larger[value])
            for index, new in _sizes(fact).items():
                old = _sizes(self._before[value]).get(index)
                if _varies(old, new) and not (isinstance(old, int) and old == others.get(index)):
                    self._varying.add(new)

    def first_holder(self, main: ir.Graph) -> ir.Node | None:
        pending = [main]
        while pending:
            graph = pending.pop()
            for node in graph:
                if self._holds(node):
                    return node
                if not self._decides_by_size(node):
                    pending.extend(subgraphs(node))
        return None

    def _decides_by_size(self, node: ir.Node) -> bool:
        """A model that tests a size has provided for others."""
        if standard_op(node) != "If":
            return False
        test = operand(node, 0)
        return self._before[test].ints is not None and self._after[test].ints is None

    def _holds(self, node: ir.Node) -> bool:
        site = Site.of(node, self._after.__getitem__, self._opset)
        for first, second, _ in agreements(site):
            pair = {first, second}
            if pair & self._varying and any(isinstance(dim, int) for dim in pair):
                return True
        try:
            return self._loses_dim(node) or self._marks_end(site)
        except UndecidedError:
            return False

    def _loses_dim(self, node: ir.Node) -> bool:
        op_type = standard_op(node)
        if op_type is None or op_type in _CONSUMING or subgraphs(node):
            return False
        shapes = (self._after[value].shape or () for value in operands(node))
        if not any(self._varying.intersection(shape) for shape in shapes):
            return False
        if op_type == "Squeeze" and self._after[node.outputs[0]].shape is None:
            return any(old == 1 for _, old in self._varying_axes(operand(node, 0)))
        sizes = (dim for value in node.outputs for dim in known(self._after[value].shape))
        return all(isinstance(dim, int) for dim in sizes)

    def _varying_axes(self, value: ir.Value) -> Iterator[tuple[int, Dim]]:
        """Yield each with its old size."""
        pairs = zip(self._before[value].shape or (), self._after[value].shape or (), strict=False)
        return ((axis, old) for axis, (old, new) in enumerate(pairs) if new in self._varying)

    def _marks_end(self, site: Site) -> bool:
        node, op_type = site.node, standard_op(site.node)
        if op_type == "Loop":
            olds = [old for value in dependencies(node) for _, old in self._varying_axes(value)]
            picks = any(n.op_type in ("Gather", "Slice") for body in subgraphs(node) for n in body)
            return picks and any(site.input(0).ints == [old] for old in olds)
        if not node.inputs or node.inputs[0] is None:
            return False
        axes = self._varying_axes(operand(node, 0))
        if op_type == "Reshape":
            return not self._trusts_reshapes and any(
                self._displaces(node, axis) for axis, _ in axes
            )
        return any(isinstance(old, int) and _ends_at(site, axis, old) for axis, old in axes)

    def _displaces(self, reshape: ir.Node, axis: int) -> bool:
        """Tell whether the result varies on another axis than the one where this one went."""
        source, result = operand(reshape, 0), reshape.outputs[0]
        old, new = known(self._before[source].shape), known(self._before[result].shape)
        size = known(self._after[source].shape)[axis]
        places = _places(old, axis, new, is_merged=isinstance(size, int) or size.atom is None)
        shape = known(self._after[result].shape)
        return bool(places) and all(isinstance(shape[place], int) for place in places)


def _sizes(fact: Fact) -> dict[tuple[str, int], Dim]:
    """Return the sizes of a value's axes, and those among its contents, by their places."""
    parts = {"shape": fact.shape or (), "contents": fact.contents or ()}
    return {
        (k, i): dim for k, part in parts.items() for i, dim in enumerate(part) if dim is not None
    }


def _varies(old: Dim | None, new: Dim) -> bool:
    if isinstance(old, int):
        return not isinstance(new, int)
    return any(atom.name == _SYMBOL for atom in dims.atoms(new))


def _places(source: Shape, axis: int, result: Shape, is_merged: bool) -> list[int]:
    """Return the axes of a Reshape's result that hold one axis of its source.

    That axis may itself be merged from several, of which any can be the one that varies.
    """

    def starts(shape: Shape) -> list[Dim]:
        return [dims.product(shape[:index]) for index in range(len(shape) + 1)]

    def divides(a: Dim, b: Dim) -> bool:
        return dims.exact_quotient(b, a) is not None

    def is_below(a: Dim, b: Dim) -> bool:
        return a < b if isinstance(a, int) and isinstance(b, int) else a != b and divides(a, b)

    olds, news = starts(source), starts(result)
    span = olds[axis], olds[axis + 1]
    spans = list(itertools.pairwise(news))
    same = [index for index, each in enumerate(spans) if each == span]
    if same and not is_merged:
        # Several axes of size 1 have the same span, and keep their order.
        earlier = list(itertools.pairwise(olds[: axis + 1])).count(span)
        return same[earlier : earlier + 1] or same
    if source[axis] == 1:
        return [i for i, (a, b) in enumerate(spans) if divides(a, span[0]) and divides(span[0], b)]
    return [
        index
        for index, (a, b) in enumerate(spans)
        if (is_below(a, span[1]) and is_below(span[0], b)) or (is_merged and a == b and a in span)
    ]


def _ends_at(site: Site, axis: int, size: int) -> bool:
    """Tell whether a constant makes the node stop where an axis of its first operand used to."""
    op_type, rank = standard_op(site.node), len(site.shape())
    if op_type == "Slice":
        starts, ends = site.elements("starts", 1), site.elements("ends", 2)
        axes = site.ints("axes", 3) if site.has("axes", 3) else range(len(starts))
        steps = site.elements("steps", 4) if site.has("steps", 4) else (1,) * len(starts)
        return any(
            normalize_axis(each, rank) == axis
            and (
                (start == size - 1 or end == -size - 1)
                if isinstance(step, int) and step < 0
                else (end == size or start == -size != -1)
            )
            for each, start, end, step in zip(axes, starts, ends, steps, strict=False)
        )
    if op_type == "Resize":
        sizes = site.elements("sizes", 3)
        axes = [normalize_axis(each, rank) for each in site.attribute("axes", range(rank))]
        wanted = dict(zip(axes, sizes, strict=False)).get(axis)
        # Any other size is that of a picture which the model makes of whatever it is given.
        is_input = operand(site.node, 0).is_graph_input()
        return isinstance(wanted, int) and (wanted == size or not is_input)
    if op_type == "TopK":
        is_along = normalize_axis(site.attribute("axis", -1), rank) == axis
        return is_along and site.input(1).ints == [size]
    if op_type in ("AveragePool", "MaxPool") and axis >= 2:
        is_whole = list(site.attribute("kernel_shape")[axis - 2 : axis - 1]) == [size]
        return is_whole and size > 1 and not any(site.attribute("pads", ()))
    if op_type in ("Gather", "GatherElements", "ScatterElements"):
        is_along = normalize_axis(site.attribute("axis", 0), rank) == axis
        if op_type != "Gather" and not is_along:
            return site.shape(1)[axis : axis + 1] == (size,)
        return is_along and size - 1 in _indices(site)
    if op_type in ("GatherND", "ScatterND"):
        column = axis - site.attribute("batch_dims", 0)
        indices = _indices(site)
        return 0 <= column < indices.shape[-1] and size - 1 in indices[..., column]
    return False


def _indices(site: Site) -> Array:
    stored = constant_array(optional_operand(site.node, 1))
    return np.array(known(site.input(1).ints)) if stored is None else np.atleast_1d(stored)
