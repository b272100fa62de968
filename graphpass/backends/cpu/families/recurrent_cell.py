"""This module lowers one step of a recurrent cell, from the product of its state onwards.

Two steps are equal if their kernels are, whatever the order of their nodes.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.constants import Array, constant_array
from graphpass.graph.order import producers
from graphpass.graph.walk import is_read_only_by, operand, operands
from graphpass.kernels.expressions import Expr, Recorder
from graphpass.kernels.formulas import FORMULAS, compute
from graphpass.kernels.loop import Instruction, Load, Piece, SplitMode
from graphpass.kernels.support import embedded_constant, why_unsupported
from graphpass.kernels.types import FLOAT, UnsupportedError, element_type
from graphpass.ops.standard import standard_op
from graphpass.passes.cuts import cut_of
from graphpass.shapes.analysis import Facts

_MAX_CELL_OPS = 96

PRODUCT = -1
"""A load has this input for the product, until the number of the kernel's inputs is known."""


@dataclass(frozen=True)
class Step:
    product: ir.Node
    nodes: Sequence[ir.Node]
    """The cell's ops, in order."""
    reads: Sequence[ir.Value]
    """The cell reads these beside the product. A load's input is a position among them."""
    states: Sequence[ir.Value]
    """The next step reads these, and multiplies the first."""
    instructions: tuple[Instruction, ...]
    registers: tuple[int, ...]
    """These hold the states."""

    def computes_as(self, other: Step) -> bool:
        return (self.instructions, self.registers) == (other.instructions, other.registers)


@dataclass(frozen=True)
class Cells:
    """What the cells of one graph can be made of, for states of `hidden` columns."""

    facts: Facts
    opset: int
    position: Mapping[ir.Node, int]
    hidden: int

    def can_hold(self, node: ir.Node) -> bool:
        if node not in self.position or standard_op(node) not in (*FORMULAS, "Split", "Slice"):
            return False
        tensors = operands(node) if node.op_type in FORMULAS else [operand(node, 0)]
        if any(self.width(value) is None for value in (*tensors, *node.outputs)):
            return False
        if node.op_type in FORMULAS:
            return why_unsupported(node, self.facts, self.opset) is None
        is_constant = all(constant_array(value) is not None for value in operands(node)[1:])
        is_wide = all((self.width(value) or 0) >= self.hidden for value in node.outputs)
        return is_constant and is_wide and self.first_column(node.outputs[0]) is not None

    def width(self, value: ir.Value) -> int | None:
        """Return the number of columns of a matrix, a vector or a scalar, if it is known."""
        shape = self.facts[value].shape
        if shape is None or len(shape) > 2:
            return None
        width = shape[-1] if shape else 1
        return width if isinstance(width, int) else None

    def first_column(self, piece: ir.Value) -> int | None:
        """Say where the piece of a Split or a Slice starts, if it is a range of columns."""
        cut = cut_of(piece, self.facts)
        return cut.start if cut and cut.axis + 1 == self.facts[piece].rank else None

    def setting(self, node: ir.Node, index: int) -> Array | None:
        """Return an input's value, if it belongs to the op and is no tensor that the cell reads."""
        if node.op_type == "Slice" and index > 0:
            return constant_array(node.inputs[index])
        return embedded_constant(node, index, self.facts)

    def step(
        self,
        product: ir.Node,
        following: Collection[ir.Node],
        states: Sequence[ir.Value],
        earlier_states: Collection[ir.Value],
    ) -> Step:
        """Lower the step that ends in `states`, or raise `UnsupportedError`.

        `following` has the nodes that depend on this product and on no later one.
        """
        nodes = self._nodes(states, following, earlier_states)
        if len(nodes) > _MAX_CELL_OPS:
            raise UnsupportedError(f"its cell has over {_MAX_CELL_OPS} ops")
        inner = (node for node in (product, *nodes) if set(states).isdisjoint(node.outputs))
        if not all(is_read_only_by(node, nodes) for node in inner):
            raise UnsupportedError("values inside the cell are read elsewhere")
        for state in states:
            if self.facts[state].dtype != FLOAT.onnx or self.width(state) != self.hidden:
                raise UnsupportedError("its states differ in their types or widths")
            if (last := state.producer()) is None or last.op_type not in FORMULAS:
                raise UnsupportedError("a state is a piece of a wider tensor")
        lowering = _CellLowering(self, product.outputs[0], set(nodes))
        registers = tuple(lowering.element(state, 0).register for state in states)
        # Every state depends on the product, and so has the rows of the one that is multiplied.
        others = [value for value in lowering.reads if value is not operand(product, 0)]
        self._require_one_batch(nodes, others, states)
        instructions = lowering.recorder.instructions
        return Step(product, nodes, lowering.reads, states, instructions, registers)

    def _nodes(
        self,
        states: Sequence[ir.Value],
        following: Collection[ir.Node],
        earlier_states: Collection[ir.Value],
    ) -> list[ir.Node]:
        """Walk back from the states, and also take the ops that only this step reads."""
        found: dict[ir.Node, None] = {}
        pending = [(-self.position[n], n) for state in states if (n := state.producer())]
        heapq.heapify(pending)
        seen = {node for _, node in pending}
        while pending:
            _, node = heapq.heappop(pending)
            is_earlier = any(value in earlier_states for value in node.outputs)
            if node in following or (
                not is_earlier and self.can_hold(node) and is_read_only_by(node, found)
            ):
                found[node] = None
                for source in set(producers(node)) - seen:
                    seen.add(source)
                    heapq.heappush(pending, (-self.position[source], source))
        return list(reversed(found))

    def _require_one_batch(
        self, nodes: Sequence[ir.Node], reads: Sequence[ir.Value], states: Sequence[ir.Value]
    ) -> None:
        """The kernel gives every state the rows that all of its operands broadcast to."""
        batched = {v for v in reads if (self.facts[v].shape or ())[:-1] not in ((), (1,))}
        sources = {value: {value} for value in batched}
        for node in nodes:
            joined = {source for value in operands(node) for source in sources.get(value, ())}
            sources.update(dict.fromkeys(node.outputs, joined))
        if any(sources[state] != batched for state in states):
            raise UnsupportedError("its states may differ in their numbers of rows")


class _CellLowering:
    """Follows a range of `hidden` columns back through the cell. A Split only moves that range."""

    def __init__(self, cells: Cells, product: ir.Value, nodes: Collection[ir.Node]) -> None:
        self.recorder = Recorder()
        self.reads: list[ir.Value] = []
        self._cells, self._product, self._nodes = cells, product, nodes
        self._elements: dict[tuple[ir.Value, int], Expr] = {}

    def element(self, value: ir.Value, column: int) -> Expr:
        if self._cells.width(value) == 1:
            column = 0
        if (value, column) not in self._elements:
            self._elements[value, column] = self._lower(value, column)
        return self._elements[value, column]

    def _lower(self, value: ir.Value, column: int) -> Expr:
        node = value.producer()
        if value is self._product:
            return self.recorder.record(self._gate(column))
        if node is None or node not in self._nodes:
            return self.recorder.record(self._load(value, column))
        if node.op_type in FORMULAS:
            return compute(node, [self._operand(node, i, column) for i in range(len(node.inputs))])
        start = self._cells.first_column(value) or 0
        return self.element(operand(node, 0), start + column)

    def _operand(self, node: ir.Node, index: int, column: int) -> Expr | None:
        if (value := node.inputs[index]) is None:
            return None
        if (scalar := self._cells.setting(node, index)) is None:
            return self.element(value, column)
        storage = element_type(self._cells.facts[value].dtype)
        return self.recorder.immediate(scalar, storage.arithmetic)

    def _gate(self, column: int) -> Load:
        hidden, width = self._cells.hidden, self._cells.width(self._product) or 0
        if column % hidden or width % hidden:
            raise UnsupportedError("its product is not cut into gates as wide as the state")
        sizes = (hidden,) * (width // hidden)
        return Load(FLOAT, PRODUCT, Piece((), -1, SplitMode.GIVEN, sizes, column // hidden))

    def _load(self, value: ir.Value, column: int) -> Load:
        if value not in self.reads:
            self.reads.append(value)
        hidden, width = self._cells.hidden, self._cells.width(value) or 0
        sizes = column, hidden, width - column - hidden
        piece = Piece((), -1, SplitMode.GIVEN, sizes, 1) if width > hidden else None
        return Load(element_type(self._cells.facts[value].dtype), self.reads.index(value), piece)
