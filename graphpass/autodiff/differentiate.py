"""This pass builds the backward function of each region, and chains their calls."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.autodiff.sweep import RULES, Sweep, needing_gradients, no_rule
from graphpass.autodiff.tape import OPSET, Tape
from graphpass.errors import InputError
from graphpass.frontends.edits import wrt_inputs
from graphpass.frontends.pins import declare
from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_tensor
from graphpass.graph.edit import remove_dead_code
from graphpass.graph.outline import new_function
from graphpass.graph.scope import REGION_DOMAIN, function_scope
from graphpass.graph.state import Key
from graphpass.graph.walk import operand
from graphpass.ops.purity import is_pure
from graphpass.passes.base import Context, Pass
from graphpass.shapes.analysis import GRADIENT_OF
from graphpass.shapes.fact import Fact

BACKWARD: Key[ir.Function] = Key("backward")
"""The forward function of a region holds its backward function."""


@dataclass(frozen=True)
class Differentiate(Pass):
    """Give each differentiable subgraph a backward half, and the model its gradients as outputs.

    Before:  y = region_0(x)
    After:   y, saved = region_0(x); x.grad = region_0_backward(y.grad, saved)
    """

    def run(self, context: Context) -> None:
        if not wrt_inputs(context.model):
            return
        if context.model.opset_imports.get("", 0) < OPSET:
            raise InputError(f"differentiate needs opset {OPSET}. Run convert-opset before it")
        _Differentiator(context).run()
        context.facts.refresh()


class _Differentiator:
    def __init__(self, context: Context) -> None:
        self._context, self._facts = context, context.facts
        self._scope = next(context.scopes())
        self._builder, self._wrt = Builder(self._scope), wrt_inputs(context.model)
        self._needed = needing_gradients(self._scope.graph, self._wrt, self._facts)
        self._parts: dict[ir.Value, list[ir.Value]] = defaultdict(list)

    def run(self) -> None:
        graph, nodes = self._scope.graph, list(self._scope.graph)
        for index, output in enumerate(graph.outputs):
            dtype = self._facts[output].dtype
            if dtype is not None and dtype.is_floating_point():
                self._parts[output].append(self._seed(output, index, dtype))
        for node in reversed(nodes):
            if any(value in self._needed and self._parts[value] for value in node.outputs):
                if is_pure(node) and node.op_type in RULES:
                    raise InputError("differentiate needs cut-regions before it")
                if node.domain != REGION_DOMAIN:
                    raise no_rule(node)
                self._add_backward(node)
                self._context.count("subgraphs differentiated")
        tape = Tape(self._builder, self._builder, self._facts)
        for value in self._wrt:
            total = self._total(value) or tape.filled(tape.sizes(value), 0, value).value
            result = self._builder.op("Identity", total)
            result.name = self._scope.names.unique(f"{value.name}.grad")
            result.type, result.shape = value.type, value.shape
            graph.outputs.append(result)
        self._context.count("gradients", len(self._wrt))

    def _seed(self, output: ir.Value, index: int, dtype: ir.DataType) -> ir.Value:
        fact = Fact(dtype, self._facts[output].shape)
        seed = ir.Value(name=self._scope.names.unique(f"{output.name}.grad"), shape=output.shape)
        declare(seed, fact)
        GRADIENT_OF.set(seed, index)
        self._scope.graph.inputs.append(seed)
        self._facts.assume(seed, fact)
        return seed

    def _total(self, value: ir.Value) -> ir.Value | None:
        parts = self._parts[value]
        return self._builder.op("Sum", *parts) if len(parts) > 1 else next(iter(parts), None)

    def _add_backward(self, call: ir.Node) -> None:
        model, names = self._context.model, self._scope.names
        forward = model.functions[call.op_identifier()]
        backward = new_function(model, self._scope, f"{forward.name}_backward", REGION_DOMAIN)
        BACKWARD.set(forward, backward)
        early, late = (Builder(function_scope(half, names)) for half in (forward, backward))
        tape = Tape(early, late, self._facts)
        sources = {
            inner: outer
            for inner, outer in zip(forward.inputs, call.inputs, strict=True)
            if outer is not None and outer in self._needed
        }
        needed = needing_gradients(forward.graph, sources, self._facts)
        sweep, arguments = Sweep(tape, needed), []
        for inner, outer in zip(forward.outputs, call.outputs, strict=True):
            if inner in needed and (seed := self._total(outer)) is not None:
                arguments.append(seed)
                sweep.add(inner, tape(self._parameter(backward, inner, "grad")))
        sweep.run(list(forward))

        totals = {outer: total for inner, outer in sources.items() if (total := sweep.total(inner))}
        backward.outputs.extend(total.op("Identity").value for total in totals.values())
        remove_dead_code(backward.graph, is_pure)
        arguments += self._bind(tape.backward, backward, forward, call)
        remove_dead_code(forward.graph, is_pure)
        if not totals:
            del model.functions[backward.identifier()]
            BACKWARD.pop(forward)
            return
        node = ir.Node(REGION_DOMAIN, backward.name, arguments, num_outputs=len(totals))
        for outer, result in zip(totals, self._builder.insert(node).outputs, strict=True):
            self._parts[outer].append(result)

    def _parameter(self, function: ir.Function, like: ir.Value, stem: str) -> ir.Value:
        parameter = ir.Value(name=self._scope.names.fresh(stem))
        function.inputs.append(parameter)
        self._facts.assume(parameter, self._facts[like])
        return parameter

    def _bind(
        self, builder: Builder, backward: ir.Function, forward: ir.Function, call: ir.Node
    ) -> list[ir.Value]:
        """Make a parameter of each forward value that the backward reads. Return the arguments."""
        outside = dict(zip(forward.outputs, call.outputs, strict=True))
        outside |= {inner: operand(call, index) for index, inner in enumerate(forward.inputs)}
        bound: dict[ir.Value, ir.Value] = {}
        arguments = []
        for node in list(backward):
            for index, value in enumerate(node.inputs):
                if value is None or value.graph is backward.graph:
                    continue
                if value not in bound and (tensor := constant_tensor(value)) is not None:
                    bound[value] = Builder(builder.scope, before=node).constant(tensor)
                elif value not in bound:
                    bound[value] = self._parameter(backward, value, "saved")
                    arguments.append(outside.get(value) or self._save(value, forward, call))
                node.replace_input_with(index, bound[value])
        return arguments

    def _save(self, value: ir.Value, forward: ir.Function, call: ir.Node) -> ir.Value:
        forward.outputs.append(value)
        call.resize_outputs(len(call.outputs) + 1)
        call.outputs[-1].name = self._scope.names.fresh("saved")
        self._facts.assume(call.outputs[-1], self._facts[value])
        return call.outputs[-1]
