"""The recurrence family runs all steps of an unrolled recurrent cell in one call.

The recurrence pass moves a run of equal steps into a group, with the ops that pick their inputs
and stack their results:

    p0 = MatMul (h0, w)    x0 = Gather (x, 0)    h1 = f (p0, x0)
    p1 = MatMul (h1, w)    x1 = Gather (x, 1)    h2 = f (p1, x1)
    y = Concat (h1, h2)

    ->    h2, y = graphpass.recurrence_0 (h0, packed, x)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from graphpass.backends.cpu.families.recurrent_cell import PRODUCT, Cells, Step
from graphpass.backends.cpu.families.recurrent_runs import Run, find_runs
from graphpass.backends.cpu.families.sequences import Indexing, Stacking, as_sequence, find_stacking
from graphpass.backends.cpu.family import AnchorPass
from graphpass.backends.cpu.layouts import Layout
from graphpass.backends.cpu.packing import PackedAnchor, packed_for
from graphpass.graph.builder import Builder
from graphpass.graph.edit import remove_nodes, remove_orphans, supersede
from graphpass.graph.order import sort_nodes
from graphpass.graph.outline import new_function
from graphpass.graph.scope import Scope, function_scope
from graphpass.graph.walk import dependents, operand, users
from graphpass.kernels.anchor import ANCHOR, NO_PARAMETER
from graphpass.kernels.loop import Instruction, Kernel, Load, Output, Store
from graphpass.kernels.types import FLOAT, element_type
from graphpass.ops.purity import is_pure
from graphpass.ops.standard import standard_op
from graphpass.passes.base import Context, option
from graphpass.passes.weights import stored_weight
from graphpass.shapes.dims import static_size
from graphpass.shapes.fact import Fact

_MAX_OPERANDS = 32
_MAX_STATES = 4
_NOT_CARRIED = -1
_OWN_OPERANDS = 2
"""The first state and the weights come before what the cell reads."""


@dataclass(frozen=True, kw_only=True)
class Recurrence(PackedAnchor):
    """The operands are the first state and the packed weights. The generated half is the cell.

    Its results are the states after the last step, and then the stacks of some of them.
    """

    family = "recurrence"
    variant = "tiled"
    takes_epilogue = False

    steps: int
    hidden: int
    gates: int
    states: int
    carried: tuple[int, ...]
    """For each input, the state that takes its place after the first step."""
    inputs: tuple[Indexing, ...]
    outputs: tuple[Indexing, ...]
    cell: Kernel = field(repr=False, metadata=NO_PARAMETER)

    def constants(self) -> dict[str, int]:
        return super().constants() | {
            "GP_MAX_CELL_OPERANDS": _MAX_OPERANDS,
            "GP_MAX_STATES": _MAX_STATES,
            "GP_NOT_CARRIED": _NOT_CARRIED,
        }

    def lower(self, body: ir.Graph, facts: Mapping[ir.Value, Fact]) -> Kernel:
        return replace(self.cell, anchor=self)


def recurrence_layout(hidden: int, gates: int) -> Layout:
    """Pack [hidden, gates * hidden] as [gate, panel, depth, column in the panel]."""
    whole = Layout((hidden, gates * hidden))
    return whole.in_panels((hidden, gates, hidden), axis=2, order=(1, 2, 0, 3))


@dataclass(frozen=True)
class FuseRecurrence(AnchorPass):
    """Make one group of the equal steps of an unrolled recurrent cell, such as an LSTM's."""

    min_steps: int = option(3, "leave shorter runs of steps to pack-matmul and fuse")

    def run_on(self, context: Context, scope: Scope) -> None:
        for weight, readers in _readers_by_weight(context, scope).items():
            # The recurrence of a lower layer may have batched them.
            products = [node for node in readers if node.graph is not None]
            hidden = static_size((context.facts[weight].shape or ())[:1])
            if len(products) < self.min_steps or not hidden:
                continue
            position = {node: index for index, node in enumerate(scope.graph)}
            products.sort(key=position.__getitem__)
            cells = Cells(context.facts, scope.opset, position, hidden)
            for run in find_runs(cells, products, context.remark):
                if (reason := self._why_not(run, scope)) is not None:
                    context.remark(run.steps[0].product, f"its steps stay apart, as {reason}")
                    continue
                _Rewrite(context, scope, cells, run).apply()
                context.count("recurrences")
                context.count("steps fused", len(run.steps))

    def _why_not(self, run: Run, scope: Scope) -> str | None:
        first = run.steps[0]
        if len(run.steps) < self.min_steps:
            return f"fewer than {self.min_steps} are equal"
        if len(first.states) > _MAX_STATES or len(first.reads) + _OWN_OPERANDS > _MAX_OPERANDS:
            return f"the cell has over {_MAX_STATES} states or over {_MAX_OPERANDS} operands"
        if any(value.graph is None for step in run.steps for value in step.reads):
            return "they read the stack of another run of the same cell"
        if _feeds_itself(run, scope):
            return "they also depend on each other through ops outside the cell"
        return None


def _readers_by_weight(context: Context, scope: Scope) -> dict[ir.Value, list[ir.Node]]:
    readers = defaultdict(list)
    for node in scope.graph:
        if standard_op(node) == "MatMul" and stored_weight(operand(node, 1)) is not None:
            left, right = (context.facts[operand(node, index)] for index in (0, 1))
            if left.rank == right.rank == 2 and left.dtype == FLOAT.onnx:
                readers[operand(node, 1)].append(node)
    return readers


def _feeds_itself(run: Run, scope: Scope) -> bool:
    """Tell whether something that the group would take as an input depends on one of its steps."""
    dependent = dependents(scope.graph, (value for node in run.nodes for value in node.outputs))
    inputs = list(run.steps[0].reads)
    for step in run.steps[1:]:
        inputs += [v for v, role in zip(step.reads, run.roles, strict=True) if role == "sequence"]
    return not dependent.isdisjoint(inputs)


class _Rewrite:
    """The replacement of one run by a call."""

    def __init__(self, context: Context, scope: Scope, cells: Cells, run: Run) -> None:
        self._context, self._scope, self._cells, self._run = context, scope, cells, run
        self._first = run.steps[0]
        self._builder = Builder(scope, before=self._first.product, origins=run.nodes)
        self._histories = list(zip(*(step.states for step in run.steps), strict=True))
        self._stackings: list[Stacking | None] = []
        for history in self._histories:
            found = find_stacking(history)
            is_taken = any(s and found and s.concat is found.concat for s in self._stackings)
            self._stackings.append(None if is_taken else found)
        nodes = set(run.nodes)
        self._is_picked = [
            _is_read_outside(history[:-1], nodes | (stacking.nodes if stacking else set()))
            for history, stacking in zip(self._histories, self._stackings, strict=True)
        ]
        """For each state, whether anything needs it from one of the steps before the last."""
        self._stacks = {
            state: stacking.indexing if stacking else Indexing(stride=1)
            for state, stacking in enumerate(self._stackings)
            if stacking or self._is_picked[state]
        }

    def apply(self) -> None:
        run, weight = self._run, operand(self._first.product, 1)
        hidden = self._cells.hidden
        gates = (self._cells.width(weight) or 0) // hidden
        layout = recurrence_layout(hidden, gates)
        packed = packed_for([step.product for step in run.steps], self._builder, weight, layout)
        own = operand(self._first.product, 0), packed
        arguments = [(value, Indexing()) for value in own]
        arguments += [self._argument(position) for position in range(len(run.roles))]
        carried = (role if isinstance(role, int) else _NOT_CARRIED for role in run.roles)
        anchor = Recurrence(
            layout=layout,
            steps=len(run.steps),
            hidden=hidden,
            gates=gates,
            states=len(self._histories),
            carried=(0, _NOT_CARRIED, *carried),
            inputs=tuple(indexing for _, indexing in arguments),
            outputs=(*(Indexing() for _ in self._histories), *self._stacks.values()),
            cell=self._kernel(),
        )
        function = new_function(self._context.model, self._scope, "recurrence")
        ANCHOR.set(function, anchor)
        body = Builder(function_scope(function, self._scope.names))
        _build_body(body, anchor, self._cells, self._first, list(self._stacks))
        inputs = [value for value, _ in arguments]
        call = ir.Node(function.domain, function.name, inputs, num_outputs=len(anchor.outputs))
        self._replace_steps(self._builder.insert(call).outputs)
        remove_orphans([weight, *(value for step in run.steps for value in step.reads)], is_pure)
        sort_nodes(self._scope.graph)

    def _argument(self, position: int) -> tuple[ir.Value, Indexing]:
        values = [step.reads[position] for step in self._run.steps]
        if self._run.roles[position] == "sequence":
            return as_sequence(self._builder, values, self._context.facts)
        return values[0], Indexing()

    def _kernel(self) -> Kernel:
        step = self._first
        read = (element_type(self._context.facts[value].dtype) for value in step.reads)
        inputs = (FLOAT, FLOAT, *read)

        def renumbered(item: Instruction) -> Instruction:
            if not isinstance(item, Load):
                return item
            position = len(inputs) if item.input == PRODUCT else _OWN_OPERANDS + item.input
            return replace(item, input=position)

        loads = tuple(r for r, item in enumerate(step.instructions) if isinstance(item, Load))
        stored = (*step.registers, *(step.registers[state] for state in self._stacks))
        outputs = tuple(Output(FLOAT, (Store(register, loads),)) for register in stored)
        return Kernel(inputs, tuple(map(renumbered, step.instructions)), outputs, operands=(0, 1))

    def _replace_steps(self, results: Sequence[ir.Value]) -> None:
        scope, facts = self._scope, self._context.facts
        stacks = dict(zip(self._stacks, results[len(self._histories) :], strict=True))
        replacements = {}
        for state, history in enumerate(self._histories):
            replacements[history[-1]] = results[state]
            if self._is_picked[state]:
                for step, old in enumerate(history):
                    replacements[old] = self._stacks[state].pick(self._builder, stacks[state], step)
        for old, new in replacements.items():
            facts.assume(new, facts[old])
            supersede(scope, old, new)
        former = []
        for state, stacking in enumerate(self._stackings):
            if stacking is not None:
                former += stacking.read_from(scope, stacks[state], self._cells.hidden)
        remove_nodes(scope.graph, self._run.nodes)
        remove_orphans([*former, *replacements.values()], is_pure)


def _is_read_outside(values: Sequence[ir.Value], nodes: set[ir.Node]) -> bool:
    return any(value.is_graph_output() or not nodes.issuperset(users(value)) for value in values)


def _build_body(
    builder: Builder, anchor: Recurrence, cells: Cells, cell: Step, stacked: Sequence[int]
) -> None:
    """Repeat the ops of one step for all of them."""
    body = builder.scope.graph
    body.inputs.extend(ir.Value(name=f"in{index}") for index in range(len(anchor.inputs)))
    weights = anchor.layout.build_unpack(builder, body.inputs[1])
    settings = {
        (node, index): builder.constant(array)
        for node in cell.nodes
        for index in range(len(node.inputs))
        if node.inputs[index] is not None and (array := cells.setting(node, index)) is not None
    }
    history: list[list[ir.Value]] = []
    for step in range(anchor.steps):
        arguments = []
        for value, state, indexing in zip(body.inputs, anchor.carried, anchor.inputs, strict=True):
            is_carried = step > 0 and state != _NOT_CARRIED
            arguments.append(
                history[-1][state] if is_carried else indexing.pick(builder, value, step)
            )
        copies = dict(zip(cell.reads, arguments[_OWN_OPERANDS:], strict=True))
        copies[cell.product.outputs[0]] = builder.op("MatMul", arguments[0], weights)
        for node in cell.nodes:
            inputs = [
                v and (settings.get((node, i)) or copies[v]) for i, v in enumerate(node.inputs)
            ]
            copies.update(zip(node.outputs, builder.like(node, inputs).outputs, strict=True))
        history.append([copies[state] for state in cell.states])
    body.outputs.extend(history[-1])
    for state, indexing in zip(stacked, anchor.outputs[anchor.states :], strict=True):
        parts = [states[state] for states in history[:: indexing.stride]]
        shape = [-1, anchor.hidden]
        shape.insert(indexing.axis, anchor.steps)
        joined = builder.concat(parts, indexing.axis)
        body.outputs.append(builder.op("Reshape", joined, builder.ints(shape)))
