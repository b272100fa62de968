"""The rotary family turns each pair of a head's channels by the angle of the token's position.

Exporters spell that out, and often append the result to a cache:

    x = Transpose (heads)
    turned = Concat (Neg (second half of x), first half of x)
    new = Add (Mul (x, cos), Mul (turned, sin))
    y = Concat <axis = -2> (past, new)    ->    y = graphpass.rotary_0 (heads, cos, sin, past)
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.backends.cpu.family import AnchorPass
from graphpass.backends.cpu.slots import SlottedAnchor, outline_anchor
from graphpass.graph.order import sort_nodes
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_read_only_by, operand, operands, sole_user
from graphpass.kernels.loop import MAX_RANK
from graphpass.kernels.lowering import split_mode_of
from graphpass.kernels.types import UnsupportedError
from graphpass.ops.slices import slices_of
from graphpass.ops.standard import attribute, from_first, produced_by, standard_op
from graphpass.passes.base import Context
from graphpass.passes.rewrite import either_way, single_use_producer
from graphpass.shapes.analysis import Facts


@dataclass(frozen=True, kw_only=True)
class Rotary(SlottedAnchor):
    """Its slots are the heads, the cosines, the sines and perhaps the past."""

    family = "rotary"
    takes_epilogue = False

    half: int
    order: tuple[int, ...]
    """The heads are transposed so. It is empty if they are not."""

    @property
    def variant(self) -> str:
        return "plain" if self.slots[-1] < 0 else "appended"

    def parameters(self) -> dict[str, object]:
        return super().parameters() | {"order": list(self.order)}


@dataclass(frozen=True)
class FuseRotary(AnchorPass):
    """Make one group of a spelled-out rotary embedding, with the append to a cache after it."""

    def run_on(self, context: Context, scope: Scope) -> None:
        position = {node: index for index, node in enumerate(scope.graph)}
        for concat in [node for node in position if standard_op(node) == "Concat"]:
            match = _Match(context.facts)
            anchor = match.grow_from(concat) if concat.graph is scope.graph else None
            if anchor is not None and all(node in position for node in match.nodes):
                nodes = sorted(set(match.nodes), key=position.__getitem__)
                outline_anchor(context.model, scope, nodes, anchor, match.by_slot)
                context.count("rotary embeddings")
        if context.counts:
            sort_nodes(scope.graph)


class _Match:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.nodes: list[ir.Node] = []
        self.by_slot: list[ir.Value | None] = []

    def grow_from(self, turn: ir.Node) -> Rotary | None:
        negation = single_use_producer(turn.inputs[0], "Neg")
        if negation is None or len(turn.inputs) != 2 or not self._joins(turn, -1):
            return None
        x = self._halved(operand(turn, 1), operand(negation, 0))
        by_sin = sole_user(turn.outputs[0])
        if x is None or by_sin is None or standard_op(by_sin) != "Mul":
            return None
        total = sole_user(by_sin.outputs[0])
        if total is None or standard_op(total) != "Add":
            return None
        by_cos = single_use_producer(_other(total, by_sin.outputs[0]), "Mul")
        cos, sin = _other(by_cos, x), _other(by_sin, turn.outputs[0])
        if by_cos is None or by_cos is by_sin or cos is None or sin is None:
            return None
        self.nodes += [negation, turn, by_sin, by_cos, total]
        *_, width = self._facts[x].shape or ()
        fits = all(self._is_table(table, x) for table in (cos, sin))
        inner = (node for node in self.nodes if node is not total)
        if not fits or not all(is_read_only_by(node, self.nodes) for node in inner):
            return None
        assert isinstance(width, int)
        heads, order = self._absorb_transpose(x)
        self.by_slot = [heads, cos, sin, self._absorb_append(total.outputs[0])]
        if any(value and value.producer() in self.nodes for value in self.by_slot):
            return None
        return Rotary(half=width // 2, order=order)

    def _joins(self, concat: ir.Node, axis: int) -> bool:
        rank = self._facts[concat.outputs[0]].rank
        return rank is not None and from_first(attribute(concat, "axis"), rank) == rank + axis

    def _is_table(self, table: ir.Value, x: ir.Value) -> bool:
        shape, wanted = self._facts[table].shape or (), self._facts[x].shape or ()
        return len(shape) <= len(wanted) and shape[-1:] == wanted[-1:]

    def _halved(self, first: ir.Value, second: ir.Value) -> ir.Value | None:
        """Return the float32 tensor of which these are the two halves, along its last axis."""
        cuts = [first.producer(), second.producer()]
        if cuts[0] is None or cuts[1] is None or not cuts[0].inputs or not cuts[1].inputs:
            return None
        x = operand(cuts[0], 0)
        shape, rank = self._facts[x].shape or (), self._facts[x].rank or 0
        if not 2 <= rank <= MAX_RANK or self._facts[x].dtype != ir.DataType.FLOAT:
            return None
        width = shape[-1]
        if not isinstance(width, int) or width < 2 or width % 2 or cuts[1].inputs[0] is not x:
            return None
        spans = [self._span(value, rank, width) for value in (first, second)]
        self.nodes += filter(None, cuts)
        return x if spans == [range(width // 2), range(width // 2, width)] else None

    def _span(self, value: ir.Value, rank: int, width: int) -> range | None:
        """Return the channels that a Slice or a Split takes for the value."""
        if (cut := produced_by(value, "Slice")) is not None:
            slices = slices_of(cut, rank) or {}
            return range(width)[slice(*slices[rank - 1])] if set(slices) == {rank - 1} else None
        split = produced_by(value, "Split")
        if split is None or from_first(attribute(split, "axis", 0), rank) != rank - 1:
            return None
        try:
            _, sizes = split_mode_of(split)
        except UnsupportedError:
            return None
        start = (value.index() or 0) * width // 2
        return (
            range(start, start + width // 2) if len(sizes) == 2 == sizes.count(sizes[0]) else None
        )

    def _absorb_transpose(self, x: ir.Value) -> tuple[ir.Value, tuple[int, ...]]:
        transpose = produced_by(x, "Transpose")
        order = tuple(attribute(transpose, "perm", ())) if transpose else ()
        keeps_rows = bool(order) and order[-1] == len(order) - 1
        if transpose is None or not keeps_rows or not is_read_only_by(transpose, self.nodes):
            return x, ()
        self.nodes.append(transpose)
        return operand(transpose, 0), order

    def _absorb_append(self, new: ir.Value) -> ir.Value | None:
        append = sole_user(new)
        if append is None or standard_op(append) != "Concat" or not self._joins(append, -2):
            return None
        past, *others = operands(append)
        if others != [new] or past is new or self._facts[past].dtype is None:
            return None
        self.nodes.append(append)
        return past


def _other(node: ir.Node | None, value: ir.Value) -> ir.Value | None:
    """Return what a binary op combines the value with."""
    return next((other for own, other in either_way(node) if own is value), None)
