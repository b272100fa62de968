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
from graphpass.ops.axes import permutation
from graphpass.ops.standard import attribute, produced_by, standard_op
from graphpass.passes.base import Context
from graphpass.passes.cuts import Cut, cut_of
from graphpass.passes.patterns import Match, NoMatchError, Op, Pattern
from graphpass.shapes.analysis import Facts

_X, _COS, _SIN = Pattern(), Pattern(), Pattern()
_FIRST, _SECOND = (Op("Slice|Split", _X, ..., shared=True) for _ in range(2))
_TURNED = Op("Concat", Op("Neg", _SECOND), _FIRST)
_ROTARY = _X * _COS + _TURNED * _SIN


@dataclass(frozen=True, kw_only=True)
class Rotary(SlottedAnchor):
    """The slots are the heads, the cosines, the sines and perhaps the past."""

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
        for turn in [node for node in position if standard_op(node) == "Concat"]:
            if turn.graph is not scope.graph or not produced_by(turn.inputs[0], "Neg"):
                continue
            try:
                anchor, nodes, by_slot = _find_rotary(turn, context.facts)
            except NoMatchError as error:
                context.remark(turn, f"it is no rotary embedding that a kernel takes: {error}")
                continue
            if nodes <= position.keys():
                region = sorted(nodes, key=position.__getitem__)
                outline_anchor(context.model, scope, region, anchor, by_slot)
                context.count("rotary embeddings")
        if context.counts:
            sort_nodes(scope.graph)


def _find_rotary(turn: ir.Node, facts: Facts) -> tuple[Rotary, set[ir.Node], list[ir.Value | None]]:
    """Return the anchor around a Concat, with its nodes and the operand in each slot."""
    match = _formula_around(turn)
    heads, new, nodes = match[_X], match[_ROTARY], set(match.nodes)
    half, rank = _half_width(match, facts), facts[heads].rank or 0
    if not all(is_read_only_by(match.node(cut), nodes) for cut in (_FIRST, _SECOND)):
        raise NoMatchError(f"the halves of {heads.name} are read elsewhere too")

    transpose = heads.producer()
    order = permutation(transpose) or ()
    if transpose and order[-1:] == (rank - 1,) and is_read_only_by(transpose, nodes):
        nodes.add(transpose)
        heads = operand(transpose, 0)
    else:
        order = ()

    past, append = None, sole_user(new)
    if append and standard_op(append) == "Concat" and _joins(append, -2, facts):
        first, *others = operands(append)
        if others == [new] and facts[first].dtype is not None:
            nodes.add(append)
            past = first

    by_slot = [heads, match[_COS], match[_SIN], past]
    if any(value and value.producer() in nodes for value in by_slot):
        raise NoMatchError("one of its own values is an operand too")
    return Rotary(half=half, order=order), nodes, by_slot


def _formula_around(turn: ir.Node) -> Match:
    by_sin = sole_user(turn.outputs[0])
    total = by_sin and by_sin.outputs and sole_user(by_sin.outputs[0])
    if not total or standard_op(total) != "Add":
        raise NoMatchError("its result goes elsewhere than into one product and one sum")
    # A sum of two turned tensors can match in two ways, and only one is about this Concat.
    own = (match for match in _ROTARY.matches(total.outputs[0]) if turn in match.nodes)
    return next(own, None) or _ROTARY.require(total.outputs[0])


def _half_width(match: Match, facts: Facts) -> int:
    """Return half the channels, if the formula is proven to swap the halves of the last axis."""
    x, fact = match[_X], facts[match[_X]]
    shape = fact.shape or ()
    if not 2 <= len(shape) <= MAX_RANK or fact.dtype != ir.DataType.FLOAT:
        raise NoMatchError(f"{x.name} is not known to be float32 with 2 to {MAX_RANK} axes")
    if not isinstance(width := shape[-1], int) or width < 2 or width % 2:
        raise NoMatchError(f"{x.name} is not known to have an even number of channels")
    halves = [Cut(x, len(shape) - 1, start, width // 2) for start in (0, width // 2)]
    is_halved = [cut_of(match[half], facts) for half in (_FIRST, _SECOND)] == halves
    if not is_halved or not _joins(match.node(_TURNED), -1, facts):
        raise NoMatchError(f"it does not swap the halves of the last axis of {x.name}")
    for table in (match[_COS], match[_SIN]):
        own = facts[table].shape or ()
        if len(own) > len(shape) or own[-1:] != (width,):
            raise NoMatchError(f"{table.name} is not known to be a table of {width} channels")
    return width // 2


def _joins(concat: ir.Node, axis: int, facts: Facts) -> bool:
    rank = facts[concat.outputs[0]].rank
    return rank is not None and attribute(concat, "axis") in (axis, rank + axis)
