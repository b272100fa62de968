"""Many ops have optional inputs, and a call passes each value only once.

So a family's C knows its operands by slots, and the anchor says where each slot's operand is.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from graphpass.backends.cpu.layouts import Layout
from graphpass.backends.cpu.packing import pack_argument
from graphpass.graph.constants import constant_array
from graphpass.graph.outline import outline
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operands, optional_operand
from graphpass.kernels.anchor import ANCHOR, NO_PARAMETER, Anchor
from graphpass.kernels.loop import Kernel, Output
from graphpass.kernels.types import element_type
from graphpass.shapes.fact import Fact

ABSENT = -1


@dataclass(frozen=True, kw_only=True)
class SlottedAnchor(Anchor):
    slots: tuple[int, ...] = field(default=(), metadata=NO_PARAMETER)
    """For each slot, a position among the operands of the call, or `ABSENT`."""

    def by_slot(self, operands: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(ABSENT if slot == ABSENT else operands[slot] for slot in self.slots)

    def lower(self, body: ir.Graph, facts: Mapping[ir.Value, Fact]) -> Kernel:
        if self.takes_epilogue:
            return super().lower(body, facts)
        inputs = tuple(element_type(facts[value].dtype) for value in body.inputs)
        outputs = tuple(Output(element_type(facts[v].dtype), stores=()) for v in body.outputs)
        return Kernel(inputs, (), outputs, anchor=self, operands=tuple(range(len(inputs))))


def inputs_by_slot(node: ir.Node, count: int) -> list[ir.Value | None]:
    return [optional_operand(node, index) for index in range(count)]


def outline_anchor(
    model: ir.Model,
    scope: Scope,
    nodes: Sequence[ir.Node],
    anchor: SlottedAnchor,
    by_slot: Sequence[ir.Value | None],
    layout: Layout | None = None,
) -> None:
    """Move the nodes into a function. Operands that have no slot have to be constants.

    With a layout, the function takes the weights in the second slot packed.
    """
    embedded = {
        (node, index): constant_array(value)
        for node in nodes
        for index, value in enumerate(node.inputs)
        if value is not None and value not in by_slot
    }
    call = outline(model, scope, nodes, embedded, stem=anchor.family)
    call.name = nodes[0].name or call.name
    slots = tuple(ABSENT if value is None else operands(call).index(value) for value in by_slot)
    function = model.functions[call.op_identifier()]
    ANCHOR.set(function, replace(anchor, slots=slots))
    if layout is not None:
        pack_argument(scope, call, function, function.inputs[slots[1]], layout)
