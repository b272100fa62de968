"""This probe computes in float32, and has a switch for each node and weight that rounds it.

    y = Exp (x)    ->    e = Exp (Where (switch, rounded x, x))
                         y = Where (switch, rounded e, e)

A second model, which rounds nothing, tells the largest size of every value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.edit import take_name
from graphpass.graph.names import Names
from graphpass.graph.scope import Scope
from graphpass.graph.walk import subgraphs
from graphpass.passes.float16_limits import narrow_slots
from graphpass.passes.to_float16 import HALF, SINGLE, parts_of
from graphpass.shapes.analysis import Facts

SWITCHES, PEAKS = "graphpass.switches", "graphpass.peaks"
NOT_RUN = -1.0


def add_switches(model: ir.Model, candidates: Iterable[int]) -> None:
    """The new input has a flag for each of the model's parts, of which these get a switch."""
    parts, facts = parts_of(model), Facts(model)
    root = Scope(model.graph, model.opset_imports, False, Names(model))
    chosen = {parts[index]: index for index in candidates}
    slots = {p: narrow_slots(p, facts, root.opset) for p in chosen if isinstance(p, ir.Node)}
    switches = ir.val(SWITCHES, ir.DataType.BOOL, (len(parts),))
    model.graph.inputs.append(switches)

    def switched(builder: Builder, value: ir.Value, part: ir.Node | ir.Value) -> ir.Value:
        is_on = builder.op("Gather", switches, builder.scalar(chosen[part], ir.DataType.INT64))
        rounded = builder.op("Cast", builder.op("Cast", value, to=HALF), to=SINGLE)
        return builder.op("Where", is_on, rounded, value)

    for node in [part for part in parts if isinstance(part, ir.Node)]:
        scope = root.around(node)
        builder, (inputs, outputs) = Builder(scope, before=node), slots.get(node, ((), ()))
        for index, value in enumerate(node.inputs):
            if value in chosen:
                node.replace_input_with(index, switched(builder, value, value))
            elif value is not None and index in inputs:
                node.replace_input_with(index, switched(builder, value, node))
        for value in (node.outputs[index] for index in outputs if node.outputs[index].name):
            _follow(scope, node, value, partial(switched, value=value, part=node))


def _follow(
    scope: Scope, node: ir.Node, value: ir.Value, build: Callable[[Builder], ir.Value]
) -> None:
    """Have the readers of a result read what is built of it instead."""
    uses, builder = list(value.uses()), Builder(scope)
    new = build(builder)
    scope.graph.remove(builder.created)
    scope.graph.insert_after(node, builder.created)
    for use in uses:
        use.node.replace_input_with(use.idx, new)
    if value.is_graph_output():
        take_name(scope, value, new)
        new.type, new.shape = value.type, value.shape
        scope.graph.outputs[:] = [new if each is value else each for each in scope.graph.outputs]


def add_peaks(
    model: ir.Model, wanted: Mapping[ir.Node, Sequence[ir.Value]]
) -> list[tuple[ir.Node, ir.Value]]:
    """Add an output with a vector of the largest finite sizes. Return what its elements are for."""
    order, peaks = _peaks_in(Scope(model.graph, model.opset_imports, False, Names(model)), wanted)
    peaks.name = PEAKS
    model.graph.outputs.append(peaks)
    return order


def _peaks_in(
    scope: Scope, wanted: Mapping[ir.Node, Sequence[ir.Value]]
) -> tuple[list[tuple[ir.Node, ir.Value]], ir.Value]:
    builder, order = Builder(scope), list[tuple[ir.Node, ir.Value]]()
    zero, infinity = (builder.constant(np.array([n], np.float32)) for n in (0, np.inf))
    pieces, known = [builder.constant(np.zeros(0, np.float32))], dict[ir.Value, ir.Value]()
    for node in list(scope.graph):
        for value in wanted.get(node, ()):
            if value not in known:
                # Beside its node, a value is freed as early as it would have been.
                own = Builder(scope)
                sizes = own.concat([own.op("Abs", own.reshape(value, [-1])), zero], 0)
                finite = own.op("Where", own.op("Less", sizes, infinity), sizes, zero)
                known[value] = own.op("ReduceMax", finite)
                scope.graph.remove(own.created)
                scope.graph.insert_after(node, own.created)
            order.append((node, value))
            pieces.append(known[value])
        if node.op_type in ("If", "Loop") and node.domain == "":
            inner, peaks = _peaks_of_bodies(scope, node, wanted)
            order += inner
            pieces.append(peaks)
    peaks = builder.concat(pieces, 0)
    peaks.type = ir.TensorType(SINGLE)
    return order, peaks


def _peaks_of_bodies(
    scope: Scope, node: ir.Node, wanted: Mapping[ir.Node, Sequence[ir.Value]]
) -> tuple[list[tuple[ir.Node, ir.Value]], ir.Value]:
    """Each body gives a vector for them all. A loop stacks those of its turns."""
    scopes = [Scope(body, scope.opset_imports, False, scope.names) for body in subgraphs(node)]
    found = [_peaks_in(inner, wanted) for inner in scopes]
    order = [entry for own, _ in found for entry in own]
    for inner, (_, peaks) in zip(scopes, found, strict=True):
        builder = Builder(inner)
        pieces = [p if p is peaks else _not_run(builder, len(own)) for own, p in found]
        inner.graph.outputs.append(builder.concat([*pieces, _not_run(builder, 1)], 0))
        inner.graph.outputs[-1].type = ir.TensorType(SINGLE)
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name, builder = scope.names.fresh("peaks"), Builder(scope)
    flat = [builder.reshape(node.outputs[-1], [-1]), _not_run(builder, len(order) + 1)]
    turns = builder.reshape(builder.concat(flat, 0), [-1, len(order) + 1])
    return order, builder.slice(builder.reduce("Max", turns, [0]), 0, 0, len(order))


def _not_run(builder: Builder, count: int) -> ir.Value:
    return builder.constant(np.full(count, NOT_RUN, np.float32))
