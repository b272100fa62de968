"""Running a TorchScript graph on symbolic tensors, which leaves the ONNX graph behind."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from graphpass import limits
from graphpass.frontends.torchscript import layout
from graphpass.frontends.torchscript.aliasing import Tensor
from graphpass.frontends.torchscript.emitter import Emitter, list_length
from graphpass.frontends.torchscript.operators import Unbound, apply, items_of, read
from graphpass.frontends.torchscript.parameters import Parameters
from graphpass.frontends.torchscript.scalars import LIST_EDITS
from graphpass.frontends.torchscript.syntax import Block, ConversionError, Statement, TensorLiteral
from graphpass.frontends.torchscript.types import tensor_type
from graphpass.graph.builder import Builder
from graphpass.shapes.dims import symbols
from graphpass.shapes.fact import Fact

_MAX_UNROLLED = 64
_NOT_INLINED = ("prim::CallMethod", "prim::CallFunction")


class Interpreter:
    def __init__(self, emitter: Emitter, parameters: Parameters, graph: Block) -> None:
        self._e = emitter
        self._parameters = parameters
        self._values: dict[str, Any] = {}
        self._unrolled = 0
        self._unpacked = {
            source: len(s.outputs)
            for s in graph.walk()
            if s.kind == "prim::ListUnpack"
            for source in s.inputs
        }

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self._values.update(zip((p.name for p in block.parameters), arguments, strict=True))
        for statement in block.statements:
            try:
                results = self._statement(statement)
                names = (output.name for output in statement.outputs)
                self._values.update(zip(names, results, strict=True))
            except ConversionError as error:
                if error.offset is None:
                    error.args, error.offset = (f"{statement.kind}: {error}",), statement.offset
                raise
            except (
                ArithmeticError,
                AssertionError,
                AttributeError,
                LookupError,
                TypeError,
                ValueError,
            ) as error:
                message = f"{statement.kind}: it is not supported with these arguments"
                raise ConversionError(message, statement.offset) from error
        return [self._values[name] for name in block.results]

    def _statement(self, statement: Statement) -> list[Any]:
        arguments = [self._values[name] for name in statement.inputs]
        kind, outputs = statement.kind, statement.outputs
        if kind in _NOT_INLINED:
            raise ConversionError("the graph is not inlined. Print `.inlined_graph`, not `.graph`")
        if kind == "prim::RaiseException":
            raise ConversionError("the graph raises an exception for such inputs. Check --shape")
        if kind == "prim::If":
            return self._if(statement, arguments[0])
        if kind == "prim::Loop":
            return self._loop(statement, *arguments)
        if kind == "prim::Constant":
            return [self._parameters.constant(outputs[0], statement.attributes)]
        if kind == "prim::GetAttr":
            return [self._parameters.attribute(arguments[0], statement)]
        if kind == "prim::isinstance":
            return [self._is_instance(arguments[0], statement)]
        if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
            return items_of(self._e, arguments[0], len(outputs))

        self._e.pieces = self._unpacked.get(outputs[0].name) if len(outputs) == 1 else len(outputs)
        named = {
            name: value.numbers[0] if isinstance(value, TensorLiteral) and value.numbers else value
            for name, value in statement.attributes.items()
        }
        if kind in ("aten::cat", "aten::stack") and "dim" in named:  # 2018 had no lists.
            arguments = [arguments]
        result = apply(self._e, kind.partition("::")[2], arguments, named)
        for value in (result, *arguments[:1]):  # An edit changes its first argument.
            if isinstance(value, list | tuple | str):
                list_length(len(value))
        if len(outputs) > 1:
            return items_of(self._e, result, len(outputs))
        return [result] if outputs else []

    def _is_instance(self, value: Any, statement: Statement) -> bool:
        if statement.attributes.get("types") != ["Tensor"]:
            raise ConversionError("only a test for Tensor is supported")
        return isinstance(value, Tensor)

    def _subgraph(self, name: str) -> AbstractContextManager[ir.Graph]:
        graph = ir.Graph([], [], nodes=[], name=name)
        return self._e.building_with(Builder(replace(self._e.builder.scope, graph=graph)))

    def _if(self, statement: Statement, condition: Any) -> list[Any]:
        e = self._e
        condition = e.number(condition.read()) if isinstance(condition, Tensor) else condition
        if not isinstance(condition, ir.Value):
            return self.run(statement.blocks[0 if condition else 1], [])
        # A branch that only raises is a check of the inputs, which ONNX has no way to make.
        returning = [block for block in statement.blocks if not _always_raises(block)]
        if len(returning) == 1:
            return self.run(returning[0], [])
        if not statement.outputs and not any(map(_has_effects, statement.blocks)):
            return []
        for block in statement.blocks:
            self._refuse_list_edits(block, allowed=[])

        branches = []
        for name, block in zip(("then", "else"), statement.blocks, strict=True):
            with self._subgraph(name) as graph:
                results = self.run(block, [])
                graph.outputs.extend(self._output(leaf) for leaf in _leaves(results))
            branches.append((graph, results))
        (then, results), (otherwise, others) = branches
        if _structure(results) != _structure(others):
            raise ConversionError("its branches give values of different kinds. Trace the module")
        for leaf in (*_leaves(results), *_leaves(others)):
            if isinstance(leaf, Tensor):
                leaf.is_read_only = True
        test = e.tensor(condition, ir.DataType.BOOL)
        outputs = e.ops("If", len(then.outputs), test, then_branch=then, else_branch=otherwise)
        return _rebuilt(
            results, (self._like(*pair) for pair in zip(_leaves(results), outputs, strict=True))
        )

    def _output(self, leaf: Any) -> ir.Value:
        """A subgraph's result has to be computed in it."""
        return self._e.op("Identity", self._e.tensor(read(leaf)))

    def _like(self, leaf: Any, value: ir.Value) -> Any:
        e = self._e
        return Tensor(e, value, is_read_only=True) if isinstance(leaf, Tensor) else e.number(value)

    def _loop(self, statement: Statement, trips: Any, condition: Any, *carried: Any) -> list[Any]:
        (body,), state = statement.blocks, list(carried)
        if isinstance(trips, int) and (trips <= _MAX_UNROLLED or not _computes_tensors(body)):
            done = 0
            while done < trips and condition is True:
                condition, *state = self.run(body, [done, *state])
                done += 1
                self._unrolled += 1 + len(body.statements)
                if self._unrolled > limits.MAX_UNROLLED_STATEMENTS:
                    raise ConversionError("this loop does not seem to end")
            if done == trips or condition is False:
                return state
            return self._dynamic_loop(body, done, trips - done, condition, state)
        return self._dynamic_loop(body, 0, trips, condition, state)

    def _dynamic_loop(
        self, body: Block, first: int, trips: Any, condition: Any, state: list[Any]
    ) -> list[Any]:
        e, leaves = self._e, list(_leaves(state))
        initial = [e.tensor(read(leaf)) for leaf in leaves]
        growing = self._growing_lists(body, state)
        lengths = [len(items) for items in growing]
        with self._subgraph("body") as graph:
            index = self._parameter(graph, Fact(ir.DataType.INT64, ()))
            self._parameter(graph, Fact(ir.DataType.BOOL, ()))
            inner = []
            for leaf, value in zip(leaves, initial, strict=True):
                fact = Fact(e.dtype(value), symbols(e.rank(value)))
                parameter = self._parameter(graph, fact)
                is_tensor = isinstance(leaf, Tensor)
                inner.append(leaf.view([parameter], None)[0] if is_tensor else e.number(parameter))
            counter = apply(e, "add", [e.number(index), first], {}) if first else e.number(index)
            goes_on, *results = self.run(body, [counter, *_rebuilt(state, iter(inner), growing)])
            added = [items[length:] for items, length in zip(growing, lengths, strict=True)]
            for items, length in zip(growing, lengths, strict=True):
                del items[length:]
            if _structure(results) != _structure(state) or any(len(new) != 1 for new in added):
                raise ConversionError("what it carries changes in kind. Trace the module")
            carried = [goes_on, *_leaves(results), *itertools.chain(*added)]
            graph.outputs.extend(map(self._output, carried))
        facts = [e.facts[value] for value in graph.outputs[1:]]
        bounds = e.index(trips), e.tensor(condition, ir.DataType.BOOL)
        outputs = e.ops("Loop", len(facts), *bounds, *initial, body=graph)
        for number, (value, fact) in enumerate(zip(outputs, facts, strict=True)):
            if fact.dtype is not None and fact.shape is not None:
                rank = len(fact.shape) if number < len(leaves) else len(fact.shape) + 1
                e.facts.assume(value, Fact(fact.dtype, symbols(rank)))
        final = _rebuilt(state, map(self._like, leaves, outputs), growing)
        for items, stacked in zip(growing, outputs[len(leaves) :], strict=True):
            earlier = [layout.stack(e, [item.read() for item in items])] if items else []
            whole = Unbound(Tensor(e, layout.cat(e, [*earlier, stacked]), is_read_only=True), 0)
            final = [whole if value is items else value for value in final]
            self._values.update({n: whole for n, value in self._values.items() if value is items})
        return final

    def _parameter(self, graph: ir.Graph, fact: Fact) -> ir.Value:
        assert fact.dtype is not None and fact.rank is not None
        value = ir.val(self._e.builder.scope.names.fresh("carried"), fact.dtype, [None] * fact.rank)
        graph.inputs.append(value)
        self._e.facts.assume(value, fact)
        return value

    def _growing_lists(self, body: Block, state: list[Any]) -> list[list[Any]]:
        """Finds the outer lists that each iteration appends to. They become stacked results."""
        self._values.update(zip((p.name for p in body.parameters[1:]), state, strict=True))
        local = {output.name for statement in body.walk() for output in statement.outputs}
        appends = [
            s
            for s in body.statements
            if s.kind in ("aten::append", "aten::add_")
            and s.inputs[0] not in local
            and isinstance(self._values[s.inputs[0]], list)
        ]
        self._refuse_list_edits(body, allowed=appends)
        names = {statement.inputs[0] for statement in appends}
        for statement in body.walk():
            if statement not in appends and names.intersection(statement.inputs):
                raise ConversionError("a loop cannot read the list that it grows", statement.offset)
        return [self._values[name] for name in sorted(names)]

    def _refuse_list_edits(self, block: Block, allowed: list[Statement]) -> None:
        local = {output.name for statement in block.walk() for output in statement.outputs}
        for statement in block.walk():
            if statement.kind.removeprefix("aten::") not in LIST_EDITS or statement in allowed:
                continue
            target = statement.inputs[0]
            if target not in local and isinstance(self._values.get(target), list):
                message = "a list cannot be changed here at run time. Trace the module"
                raise ConversionError(message, statement.offset)


def _always_raises(block: Block) -> bool:
    return any(
        s.kind == "prim::RaiseException"
        or (s.kind == "prim::If" and all(map(_always_raises, s.blocks)))
        for s in block.statements
    )


def _has_effects(block: Block) -> bool:
    kinds = (statement.kind.partition("::")[2] for statement in block.walk())
    return any(kind in LIST_EDITS or (kind.endswith("_") and kind[0] != "_") for kind in kinds)


def _computes_tensors(block: Block) -> bool:
    return any(tensor_type(output.type) for s in block.walk() for output in s.outputs)


def _is_leaf(value: Any) -> bool:
    return isinstance(value, Tensor | ir.Value | int | float)


def _leaves(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _leaves(value)
        elif _is_leaf(value):
            yield value


def _structure(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_structure(item) for item in value]
    return isinstance(value, Tensor) if _is_leaf(value) else ("other", value)


def _rebuilt(
    template: Sequence[Any], leaves: Iterator[Any], kept: Sequence[list[Any]] = ()
) -> list[Any]:
    """Gives the template other leaves. The `kept` lists stay the objects that they are."""

    def rebuilt(item: Any) -> Any:
        if not isinstance(item, list | tuple):
            return next(leaves) if _is_leaf(item) else item
        items = type(item)(_rebuilt(item, leaves, kept))
        return item if any(item is other for other in kept) else items

    return [rebuilt(item) for item in template]
