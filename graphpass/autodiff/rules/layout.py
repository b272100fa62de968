"""The gradients of the ops that select and rearrange elements."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphpass.autodiff.tape import (
    Backward,
    Gradient,
    GradientRule,
    NoRuleError,
    OneRow,
    Tape,
    Traced,
)


def scattered(tape: Tape, like: ir.Value, positions: Traced, g: Traced) -> Traced:
    """Return zeros of the shape of `like`, with each element of `g` added at its flat position."""
    zeros = tape.filled(tape.sizes(like), 0, like).reshaped([-1])
    flat = zeros.op("ScatterElements", positions.reshaped([-1]), g.reshaped([-1]), reduction="add")
    return flat.reshaped(tape.sizes(like))


def _by_positions(s: Backward, index: int) -> Traced:
    """An op that only moves elements, when run on their positions, tells where each came from."""
    count = s.sizes().op("ReduceProd", keepdims=0)
    positions = count.like(0).op("Range", count, 1).reshaped(s.sizes())
    others = [s.optional(i) for i in range(1, len(s.node.inputs))]
    if s.node.op_type == "Pad" and len(others) > 1:
        others[1] = None  # the fill has another type, and is not read
    return scattered(
        s.tape, s.x.value, positions.op(s.node.op_type, *others, **s.attributes()), s.g
    )


def _transpose(s: Backward, index: int) -> Traced:
    order = s.attribute("perm")
    return s.g.op("Transpose", perm=None if order is None else np.argsort(order).tolist())


def _concat(s: Backward, index: int) -> Traced:
    axis, count = s.attribute("axis"), len(s.node.inputs)
    if not s.pieces:  # One Split serves every input.
        first, *others = (s.sizes(i).pick([axis]) for i in range(count))
        s.pieces.extend(s.tape.backward.split_by(s.g.value, axis, first.join(*others).value, count))
    return s.tape(s.pieces[index])


def _split(s: Backward, index: int) -> Traced:
    first, *others = (
        g or s.tape.filled(s.tape.sizes(piece), 0, piece)
        for g, piece in zip(s.gradients, s.node.outputs, strict=True)
    )
    return first.join(*others, axis=s.attribute("axis", 0))


def _slice(s: Backward, index: int) -> Traced:
    facts = s.tape.facts
    if (steps := s.optional(4)) is not None and set(facts[steps.value].ints or [0]) != {1}:
        return _by_positions(s, index)
    count = facts[s.input(1).value].elements
    axes = s.constant_ints(3) if s.optional(3) else list(range(len(count or ())))
    if not axes:
        return _by_positions(s, index)
    whole, kept = s.sizes().pick(axes), s.tape.sizes(s.y.value).pick(axes)
    starts = s.input(1).cast_like(whole)
    before = (starts + whole).where(starts < 0, starts).op("Max", 0).op("Min", whole)
    pads = before.join(whole - kept - before)
    return s.g.op("Pad", pads, None, axes)


def _pad(s: Backward, index: int) -> Traced:
    if index:
        raise NoRuleError("the value that it pads with")
    if s.attribute("mode", "constant") != "constant":
        return _by_positions(s, index)
    if (axes := s.optional(3)) is not None:
        return s.g.op("Pad", -s.input(1), None, axes)
    return s.g.op("Pad", -s.input(1))


def gathered_back(tape: Tape, table: ir.Value, indices: Traced, axis: int, g: Traced) -> Traced:
    rank, sizes = len(tape.shape(table)), tape.sizes(table)
    flat = indices.reshaped([-1 if i == axis else 1 for i in range(rank)])
    rows = sizes.pick(range(axis)).join(
        flat.op("Shape").pick([axis]), sizes.pick(range(axis + 1, rank))
    )
    # ScatterND would do, but onnxruntime's threads race on its repeated indices.
    updates = flat.op("Expand", rows), g.reshaped(rows)
    return tape.filled(sizes, 0, table).op("ScatterElements", *updates, axis=axis, reduction="add")


def _gather(s: Backward, index: int) -> Gradient:
    shape, picks = s.shape(), s.tape.facts[s.input(1).value]
    axis = s.attribute("axis", 0) % len(shape)
    if picks.rank == 0 and picks.ints is not None:
        return OneRow(s.g, axis, picks.ints[0])
    return gathered_back(s.tape, s.x.value, s.input(1), axis, s.g)


def _scatter_elements(s: Backward, index: int) -> Traced:
    if s.attribute("reduction") != "add":
        raise NoRuleError("reductions other than add")
    return s.g.op("GatherElements", s.input(1), **s.attributes("axis")) if index else s.g


def _cumulative_sum(s: Backward, index: int) -> Traced:
    reverse = int(not s.attribute("reverse"))
    return s.g.op("CumSum", s.input(1), reverse=reverse, **s.attributes("exclusive"))


RULES: dict[str, GradientRule] = {
    **dict.fromkeys(["Flatten", "Reshape"], lambda s, i: s.g.reshaped(s.sizes())),
    **dict.fromkeys(["GatherElements", "GatherND", "Tile"], _by_positions),
    "Concat": _concat,
    "CumSum": _cumulative_sum,
    "Expand": lambda s, i: s.broadcast(s.g),
    "Gather": _gather,
    "Pad": _pad,
    "ScatterElements": _scatter_elements,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda s, i: (
        s.g.op("Unsqueeze", a) if (a := s.optional(1)) else s.g.reshaped(s.sizes())
    ),
    "Transpose": _transpose,
    "Trilu": lambda s, i: s.g.op("Trilu", *filter(None, [s.optional(1)]), **s.attributes()),
    "Unsqueeze": lambda s, i: s.g.op("Squeeze", s.input(1)),
}
