"""The sweep walks a graph backwards, and sums the gradients that reach each value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

import onnx_ir as ir

from graphpass.autodiff.rules import layout, linear, pointwise, reductions, windows
from graphpass.autodiff.tape import (
    Backward,
    Broadcast,
    Gradient,
    GradientRule,
    NoRuleError,
    OneRow,
    Tape,
    Traced,
)
from graphpass.errors import InputError
from graphpass.graph.names import node_label
from graphpass.graph.walk import dependencies, operand
from graphpass.ops.standard import attribute, standard_op
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Shape

RULES: dict[str, GradientRule] = {
    **pointwise.RULES,
    **linear.RULES,
    **layout.RULES,
    **reductions.RULES,
    **windows.RULES,
}
_READS_ONLY_SHAPES = frozenset({"EyeLike", "RandomNormalLike", "RandomUniformLike"})


def needing_gradients(graph: ir.Graph, sources: Iterable[ir.Value], facts: Facts) -> set[ir.Value]:
    """Return the sources, and the values that vary with them and are not known to be integers."""
    found = set(sources)
    for node in graph:
        if standard_op(node) not in _READS_ONLY_SHAPES and not found.isdisjoint(dependencies(node)):
            dtypes = {value: facts[value].dtype for value in node.outputs}
            found.update(
                v for v, dtype in dtypes.items() if dtype is None or dtype.is_floating_point()
            )
    return found


def no_rule(node: ir.Node, form: str = "") -> InputError:
    op = ".".join(filter(None, (node.domain, node.op_type)))
    label = f"{op} (the node {node_label(node)!r})"
    lack = f"no rule for {form}" if form else "no rule"
    return InputError(f"a gradient has to pass through {label}, which has {lack}")


class Sweep:
    """A broadcast that may or may not happen at run time is undone as late as possible.

    Pointwise rules work as well at the wider shape, and so stay free of sums, and fuse.
    """

    def __init__(self, tape: Tape, needed: Container[ir.Value]) -> None:
        self._tape, self._needed = tape, needed
        self._parts: dict[ir.Value, list[Gradient]] = defaultdict(list)

    def add(self, value: ir.Value, gradient: Gradient) -> None:
        if isinstance(gradient, Broadcast):
            gradient = self._without_certain_broadcasts(gradient, self._tape.shape(value))
        self._parts[value].append(gradient)

    def run(self, nodes: Sequence[ir.Node]) -> None:
        for node in reversed(nodes):
            if any(value in self._parts for value in node.outputs):
                try:
                    self._visit(node)
                except NoRuleError as error:
                    raise no_rule(node, str(error)) from error

    def total(self, value: ir.Value) -> Traced | None:
        """Return the gradient at the value's own shape. None is a zero."""
        parts = self._parts.pop(value, [])
        wide: dict[Shape, list[Traced]] = defaultdict(list)
        for part in parts:
            if isinstance(part, Broadcast):
                wide[part.shape].append(part.traced)
        terms = [part for part in parts if isinstance(part, Traced)]
        terms += [
            self._narrowed(Broadcast(_sum(group), shape), value) for shape, group in wide.items()
        ]
        terms += self._stacked([part for part in parts if isinstance(part, OneRow)], value)
        return _sum(terms) if terms else None

    def _visit(self, node: ir.Node) -> None:
        op_type = standard_op(node) or ""
        if op_type not in RULES:
            raise no_rule(node)
        is_pointwise = op_type in pointwise.RULES
        shape = self._common_wide_shape(node) if is_pointwise or op_type == "Split" else None
        if shape is None:
            gradients = [self.total(value) for value in node.outputs]
        else:
            lists = (self._parts.pop(value) for value in node.outputs)
            gradients = [
                _sum([p.traced for p in parts if isinstance(p, Broadcast)]) for parts in lists
            ]
        if is_pointwise and shape is None and len(node.inputs) > 1:
            shape = self._tape.shape(node.outputs[0])
        elif op_type == "Split" and shape is not None:
            axis = attribute(node, "axis", 0) % len(shape)
            shape = (*shape[:axis], self._tape.shape(operand(node, 0))[axis], *shape[axis + 1 :])

        backward = Backward(self._tape, node, gradients)
        for index, value in enumerate(node.inputs):
            if value is None or value not in self._needed:
                continue
            result = RULES[op_type](backward, index)
            if isinstance(result, Traced) and shape is not None:
                self.add(value, Broadcast(result, shape))
            elif result is not None:
                self.add(value, result)

    def _common_wide_shape(self, node: ir.Node) -> Shape | None:
        """Return the shape of all that has reached the results, if it is one and is wider."""
        if not all(value in self._parts for value in node.outputs):
            return None
        parts = [part for value in node.outputs for part in self._parts[value]]
        shapes = {part.shape if isinstance(part, Broadcast) else None for part in parts}
        shape = shapes.pop() if len(shapes) == 1 else None
        if shape is not None and node.op_type == "Split":
            axis = attribute(node, "axis", 0)
            if any(self._tape.shape(piece)[axis] != shape[axis] for piece in node.outputs):
                return None
        return shape

    def _without_certain_broadcasts(self, wide: Broadcast, own: Shape) -> Traced | Broadcast:
        added = len(wide.shape) - len(own)
        traced, shape = wide.traced.sum(range(added), keepdims=0), wide.shape[added:]
        traced = traced.sum([axis for axis, size in enumerate(own) if size == 1 != shape[axis]])
        shape = tuple(
            size if isinstance(size, int) else other for size, other in zip(own, shape, strict=True)
        )
        return traced if shape == own else Broadcast(traced, shape)

    def _narrowed(self, wide: Broadcast, value: ir.Value) -> Traced:
        forward, own = self._tape.forward, self._tape.shape(value)
        sizes = self._tape.sizes(value)
        doubtful = forward.ints([axis for axis, size in enumerate(own) if size != wide.shape[axis]])
        is_one = forward.op("Equal", forward.op("Gather", sizes.value, doubtful), forward.ints([1]))
        axes = self._tape(forward.op("Compress", doubtful, is_one, axis=0))
        # The Reshape moves nothing. It tells shape analysis what the sum leaves.
        return wide.traced.op("ReduceSum", axes, noop_with_empty_axes=1).reshaped(sizes)

    def _stacked(self, rows: Sequence[OneRow], value: ir.Value) -> list[Traced]:
        """Rows that make up the whole value are stacked. Any others each get their zeros."""
        if not rows:
            return []
        axis, ordered = rows[0].axis, sorted(rows, key=lambda row: row.index)
        places = [(row.axis, row.index) for row in ordered]
        is_whole = self._tape.shape(value)[axis] == len(rows)
        if is_whole and places == [(axis, index) for index in range(len(rows))]:
            first, *others = (row.traced.op("Unsqueeze", [axis]) for row in ordered)
            return [first.join(*others, axis=axis)]
        return [
            layout.gathered_back(
                self._tape, value, self._tape.ints([row.index]), row.axis, row.traced
            )
            for row in rows
        ]


def _sum(terms: Sequence[Traced]) -> Traced:
    return sum(terms[1:], terms[0])
