"""This probe computes in float32, and has a switch for each node and weight that rounds it.

y = Exp (x)    ->    e = Exp (Where (switch, rounded x, x))
                     y = Where (switch, rounded e, e)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import onnx_ir as ir

from graphpass.driver.precision.gauges import build_after
from graphpass.graph.builder import Builder
from graphpass.graph.edit import take_name
from graphpass.graph.names import Names
from graphpass.graph.scope import Scope
from graphpass.passes.float16_limits import narrow_slots
from graphpass.passes.to_float16 import HALF, SINGLE, parts_of
from graphpass.shapes.analysis import Facts

SWITCHES = "graphpass.switches"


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
    uses = list(value.uses())
    new = build_after(scope, node, build)
    for use in uses:
        use.node.replace_input_with(use.idx, new)
    if value.is_graph_output():
        take_name(scope, value, new)
        new.type, new.shape = value.type, value.shape
        scope.graph.outputs[:] = [new if each is value else each for each in scope.graph.outputs]


def largest_size(value: ir.Value, builder: Builder) -> ir.Value:
    """Build a vector with the largest finite size in a value, or else 0."""
    zero, infinity = (builder.constant(np.array([n], np.float32)) for n in (0, np.inf))
    sizes = builder.concat([builder.op("Abs", builder.reshape(value, [-1])), zero], 0)
    finite = builder.op("Where", builder.op("Less", sizes, infinity), sizes, zero)
    return builder.op("ReduceMax", finite)
