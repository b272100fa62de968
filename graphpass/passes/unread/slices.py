"""The move-slices pass computes only the part of a result that a Slice or a Gather picks.

    p = MatMul (x, w)                    last = Slice (x, [-1], [end], [1])
    y = Gather <axis = 1> (p, -1)   ->   p = MatMul (last, w)
                                         y = Gather <axis = 1> (p, -1)

The reader stays, and finds its positions in the smaller value. Where the shapes on the way are only
assumed, each new Slice takes everything if the model's test of the assumptions fails.
"""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from graphpass.graph.constants import constant_array
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, users
from graphpass.ops import versions
from graphpass.ops.slices import slices_of
from graphpass.ops.standard import attribute, from_first, produced_by, standard_op
from graphpass.passes.base import Context, Pass
from graphpass.passes.unread.demand import (
    Demands,
    Part,
    Question,
    Shrinking,
    Window,
    is_product,
    weights_of,
)
from graphpass.passes.unread.emitter import Emitter, Sizes
from graphpass.passes.unread.shrink import Shrinker, new_target, settle
from graphpass.passes.weights import stored_weight
from graphpass.shapes import dims
from graphpass.shapes.analysis import Facts
from graphpass.shapes.assumptions import assume
from graphpass.shapes.dims import Dim
from graphpass.shapes.follow import Axis

_MAX_ROUNDS = 4
"""A round moves one axis of each reader."""
_MAX_SHARE = 0.75
"""A larger window does not repay the copy."""
_WORTH_SAYING = 0.05
_VOCABULARY = 4096
_FAR = 2**24
"""A longer window is likely to hold its whole axis."""

_Moved: TypeAlias = set[tuple[ir.Node | None, int]]
"""Readers that have no more to give on an axis."""


@dataclass(frozen=True)
class MoveSlices(Pass):
    """Compute only the positions that a Slice or a Gather picks from a result.

    Before:  p = MatMul(x, w); y = Gather(p, -1)
    After:   p = MatMul(x[-1:], w); y = Gather(p, -1)
    """

    def alternatives(self) -> list[None]:
        return [None]

    def run(self, context: Context) -> None:
        scope = next(context.scopes())
        if scope.opset < versions.RANGE:
            return
        moved: _Moved = set()
        total, products = sum(map(weights_of, scope.graph)), dict[ir.Node, int]()
        for _ in range(_MAX_ROUNDS):
            plan = _Plan(scope, context.facts, context.facts, moved)
            if not plan.has_windows():
                break
            assumptions = assume(context.model, context.facts)
            assumed = _Plan(scope, assumptions.facts, context.facts, moved)
            switch = None
            if len(assumed.members) > len(plan.members):
                plan, switch = assumed, Emitter(scope, assumed.sizes).test(assumptions)
            if not plan.members:
                break
            plan.explain(context)
            products |= {n: products.get(n) or weights_of(n) for n in plan.members if is_product(n)}
            moved |= plan.apply(switch)
            context.count("ops cut to a slice", len(plan.members))
            settle(context)
        context.count("products cut to a slice", len(products))
        if (share := sum(products.values()) / (total or 1)) >= _WORTH_SAYING:
            context.findings.append(f"positions outside a slice skip {share:.0%} of the weights")
        _advise(context, scope)


def _advise(context: Context, scope: Scope) -> None:
    """Name --slice for an output that has the scores of a whole vocabulary at every position."""
    for output in scope.graph.outputs:
        shape = context.facts[output].shape or ()
        if len(shape) != 3 or (dims.static_size(shape[2:]) or 0) < _VOCABULARY:
            continue
        if produced_by(output, "Slice"):
            continue
        facts = assume(context.model, context.facts).facts
        size = (facts[output].shape or shape)[1]
        last = Window(size - 1, size) if isinstance(size, int) else Window(-1, None)
        plan = _Plan(scope, facts, context.facts, set(), {output: Part((Axis(1, size),), last)})
        share = sum(map(weights_of, plan.members)) / (sum(map(weights_of, scope.graph)) or 1)
        if _WORTH_SAYING <= share < 1:
            flag = shlex.quote(f"{output.name}[:, -1:]")
            context.findings.append(
                f"if only the last position is read, --slice {flag} "
                f"gains up to {1 / (1 - share):.1f}x more on a prompt"
            )


def _window(node: ir.Node, axis: int, size: Dim, rank: int) -> Window | None:
    """Return the window that holds all that a Slice or a Gather reads on an axis."""
    if standard_op(node) == "Gather":
        picks = constant_array(node.inputs[1])
        if picks is None or not picks.size or from_first(attribute(node, "axis", 0), rank) != axis:
            return None
        if isinstance(size, int) and size and -size <= picks.min() and picks.max() < size:
            picks = picks % size
        start, stop = int(picks.min()), int(picks.max()) + 1 or dims.INT64_MAX
    elif (own := (slices_of(node, rank) or {}).get(axis)) and own.step > 0:
        start, stop = own.start, own.end
        if isinstance(size, int):
            start, stop, _ = slice(start, stop).indices(size)
    else:
        return None
    if isinstance(size, int):
        return Window(start, stop) if 0 <= start < stop <= size else None
    if 0 <= start < stop < _FAR:
        return Window(0, stop)
    if -_FAR < start < 0 and (stop < 0 or stop >= dims.INT32_MAX):
        return Window(start, None)
    return None


def _pays(part: Part) -> bool:
    size, window = part.axes[0].size, part.window
    if not isinstance(size, int) or window is None or window.stop is None:
        return True
    return window.stop - window.start <= _MAX_SHARE * size


class _Plan(Question):
    """The nodes that can run on a window, by one set of facts."""

    def __init__(
        self,
        scope: Scope,
        facts: Facts,
        proven: Facts,
        moved: _Moved,
        outputs: Mapping[ir.Value, Part] | None = None,
    ) -> None:
        self.scope, self.facts, self.outputs = scope, facts, outputs or {}
        self._moved, self._is_proven = moved, facts is proven
        self.sizes = Sizes(scope.graph, facts, proven)
        self._demands = self.answer(self.sizes.fixed)
        self.members = self._demands.members

    def has_windows(self) -> bool:
        """Tell whether any computed numbers are read in part, so that better facts may help."""
        return any(
            (part := self._demands[source := operand(node, 0)])
            and _pays(part)
            and source.producer()
            and (dtype := self.facts[source].dtype)
            and dtype.is_floating_point()
            for node in self._demands.starts
        )

    def reads(self, node: ir.Node, demands: Demands) -> dict[int, Part]:
        if standard_op(node) not in ("Gather", "Slice"):
            return {}
        shape = self.facts[operand(node, 0)].shape or ()
        for axis, size in enumerate(shape):
            window = _window(node, axis, size, len(shape))
            if window and (node, axis) not in self._moved:
                return {0: Part((Axis(axis, size),), window)}
        return {}

    def fits(self, node: ir.Node, shrinking: Shrinking, demands: Demands) -> bool:
        # In a Reshape's target, a 0 would copy a dim, and would leave the -1 open.
        target = new_target(node, shrinking, self.facts) or []
        if not _pays(shrinking.part) or not all(d == -1 or dims.is_positive(d) for d in target):
            return False
        for index, part in shrinking.operands.items():
            value = operand(node, index)
            if not self._is_proven and is_product(node) and stored_weight(value):
                return False  # Behind a switch, a weight would no longer be constant.
            is_ready = value.producer() in demands.members and demands[value] == part
            if not is_ready and not part.axes[0].is_whole_dim(self.facts[value].shape or ()):
                return False
        return True

    def explain(self, context: Context) -> None:
        """Remark on the nodes that keep a window from moving further."""
        seen = set()
        for node, shrinking in self.members.items():
            for value in (operand(node, index) for index in shrinking.operands):
                producer = value.producer()
                if producer is None or producer in self._demands.shrinking or value in seen:
                    continue
                seen.add(value)
                reason = "it needs its operands whole"
                if self._demands[value] is None:
                    reason = f"all of {value.name} is read"
                context.remark(producer, f"a slice moves no further up than this node: {reason}")

    def apply(self, switch: ir.Value | None) -> _Moved:
        cutter = _Cutter(Emitter(self.scope, self.sizes), self.facts, switch)
        readers = [
            (reader, part)
            for shrinking in self.members.values()
            for value, part in shrinking.results.items()
            for reader in users(value)
            if reader in self._demands.starts
        ]
        cutter.shrink(self.members)
        for reader, part in readers:
            cutter.renumber(reader, part)
        return {(reader, part.axes[0].index) for reader, part in [*readers, *cutter.cuts]}


class _Cutter(Shrinker):
    def __init__(self, emitter: Emitter, facts: Facts, switch: ir.Value | None) -> None:
        super().__init__(emitter, facts, switch)
        self.cuts: list[tuple[ir.Node | None, Part]] = []

    def cut(self, value: ir.Value, part: Part, like: ir.Value) -> ir.Value:
        assert part.window is not None
        start, stop = part.window
        if (own := self.shrunk.get(value)) and own.window and stop is not None:
            start, stop = start - own.window.start, stop - own.window.start
        emitter = self.emitter
        end = dims.INT64_MAX if stop is None else stop
        bounds = [
            emitter.ints([bound])
            if bound == widest
            else emitter.choose(self.switch, emitter.ints([bound]), emitter.ints([widest]))
            for bound, widest in [(start, 0), (end, dims.INT64_MAX)]
        ]
        result = emitter.op("Slice", value, *bounds, emitter.ints([part.axes[0].index]))
        self.cuts.append((result.producer(), part))
        return result

    def renumber(self, reader: ir.Node, part: Part) -> None:
        """Count a reader's positions from the start of the window, on an axis of a known size."""
        (axis,), rank = part.axes, self.facts[operand(reader, 0)].rank
        if not isinstance(axis.size, int) or part.window is None:
            return
        old = [constant_array(value) for value in reader.inputs[1:3]]
        new = [np.array(array) for array in old]
        if reader.op_type == "Gather":
            new[0] %= axis.size
            new[0] -= part.window.start
        else:
            slices = slices_of(reader, rank) or {}
            place = list(slices).index(axis.index)
            bounds = slice(*slices[axis.index]).indices(axis.size)
            for array, bound in zip(new, bounds, strict=False):
                array[place] = bound - part.window.start
        for index, (before, after) in enumerate(zip(old, new, strict=True), 1):
            if before is None or not np.array_equal(before, after):
                self.switch_operand(reader, index, self.emitter.constant(after))
