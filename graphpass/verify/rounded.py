"""A model of float16 as a GPU or a phone runs it, with every value rounded.

onnxruntime's CPU provider carries float32 from op to op, which hides an overflow between them.
It keeps two casts of the model's own, so each node gets those:

    s = Mul (x, x)    ->    wide = Cast <to = FLOAT> (x)
                            product = Mul (wide, wide)
                            s = Cast <to = FLOAT16> (product)
"""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from graphpass.formats.load import load_model
from graphpass.formats.save import save_model
from graphpass.graph.builder import Builder
from graphpass.graph.edit import replace_node
from graphpass.graph.names import Names
from graphpass.graph.scope import Scope, scopes
from graphpass.graph.walk import all_graphs, all_nodes, defined_values, operands
from graphpass.ops.float16 import lacks_float16_kernel
from graphpass.passes.simplify.inline import inline_calls
from graphpass.runtime.setup import SessionSetup
from graphpass.shapes.analysis import Facts
from graphpass.verify.model_under_test import ModelUnderTest

_HALF = ir.DataType.FLOAT16


def _mentions_float16(model: ir.Model) -> bool:
    values = (value for graph in all_graphs(model) for value in defined_values(graph))
    attributes = (each for node in all_nodes(model) for each in node.attributes.values())
    return any(value.dtype == _HALF for value in values) or any(
        getattr(each.value, "dtype", each.value) == _HALF for each in attributes
    )


def _carried_nodes(model: ir.Model, facts: Facts) -> list[tuple[Scope, ir.Node]]:
    return [
        (scope, node)
        for scope in scopes(model, Names(model))
        for node in scope.graph
        if lacks_float16_kernel(node, scope.opset)
        if any(facts[value].dtype == _HALF for value in operands(node))
        if all(facts[value].dtype for value in node.outputs if value.name)
    ]


def with_every_value_rounded(subject: ModelUnderTest) -> SessionSetup | None:
    """Say how to run it so, unless no value is carried."""
    if not _mentions_float16(subject.model):
        return None
    model = load_model(subject.path)
    for scope in scopes(model, Names(model)):
        if not scope.in_function:  # The types inside a function depend on its call.
            inline_calls(model, scope)
    if not (carried := _carried_nodes(model, facts := Facts(model))):
        return None
    halves = {v for _, n in carried for v in (*operands(n), *n.outputs) if facts[v].dtype == _HALF}
    for scope, node in carried:
        builder = Builder(scope, before=node)
        inputs = [
            builder.op("Cast", value, to=ir.DataType.FLOAT) if value in halves else value
            for value in node.inputs
        ]
        results = []
        for old, wide in zip(node.outputs, builder.like(node, inputs).outputs, strict=True):
            wide.name = wide.name if old.name else ""
            results.append(builder.op("Cast", wide, to=_HALF) if old in halves else wide)
            if old in halves:
                halves.add(results[-1])
        replace_node(scope, node, results)
    path = subject.scratch / "rounded.onnx"
    save_model(model, path, external=True)
    return replace(subject.setup, model=path, optimized=False)
