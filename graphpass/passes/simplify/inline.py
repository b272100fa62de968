"""The inline pass."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.inline import inline_call
from graphpass.graph.scope import Scope
from graphpass.graph.walk import all_nodes
from graphpass.passes.base import Context, Pass

# onnxruntime prefers a kernel of its own to a function of the same name.
_RUNTIME_DOMAINS = ("ai.onnx", "com.microsoft", "com.ms.")


@dataclass(frozen=True)
class Inline(Pass):
    """Replace calls to local functions with their bodies, where shapes and constants are known."""

    def run(self, context: Context) -> None:
        model = context.model
        inlined: set[ir.Function] = set()
        for scope in context.scopes():
            while calls := [(n, f) for n in scope.graph if (f := _callee(model, scope, n))]:
                for call, function in calls:
                    inline_call(scope, call, function)
                    inlined.add(function)
                context.count("calls inlined", len(calls))
        called = {node.op_identifier() for node in all_nodes(model)}
        for function in inlined:
            if function.identifier() not in called:
                del model.functions[function.identifier()]


def _callee(model: ir.Model, scope: Scope, call: ir.Node) -> ir.Function | None:
    function = model.functions.get(call.op_identifier())
    if function is None or not call.domain or call.domain.startswith(_RUNTIME_DOMAINS):
        return None
    imports = function.opset_imports.items()
    same_opsets = all(scope.opset_imports.get(name, opset) == opset for name, opset in imports)
    return function if same_opsets and len(function) else None
