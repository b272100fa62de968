"""Inlining lets every other pass see through the calls of a model's own functions."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.edit import remove_uncalled_functions
from graphpass.graph.inline import inline_call
from graphpass.graph.scope import Scope
from graphpass.graph.walk import nested_nodes
from graphpass.ops.versions import means_the_same
from graphpass.passes.base import Context, Pass

# onnxruntime prefers a kernel of its own to a function of the same name.
_RUNTIME_DOMAINS = ("ai.onnx", "com.microsoft", "com.ms.")


@dataclass(frozen=True)
class Inline(Pass):
    """Replace calls to local functions with their bodies, where shapes and constants are known.

    Before:  y = local.swish(x)
    After:   s = Sigmoid(x); y = Mul(x, s)
    """

    def run(self, context: Context) -> None:
        inlined: dict[ir.Function, None] = {}
        for scope in context.scopes():
            functions = inline_calls(context.model, scope)
            inlined |= dict.fromkeys(functions)
            context.count("calls inlined", len(functions))
            for call, function in _calls(context.model, scope).items():
                misfit = _misfit(context.model, scope, function)
                context.remark(call, f"its ops mean something else in the caller: {misfit}")
        remove_uncalled_functions(context.model, inlined)
        if inlined:
            context.mark_carried()  # A body has no types until it is in its caller.


def inline_calls(model: ir.Model, scope: Scope) -> list[ir.Function]:
    """Inline every call in a scope that can be, and return the function of each."""
    inlined: list[ir.Function] = []
    while ready := {n: f for n, f in _calls(model, scope).items() if not _misfit(model, scope, f)}:
        for call, function in ready.items():
            inline_call(scope, call, function)
        inlined += ready.values()
    return inlined


def _calls(model: ir.Model, scope: Scope) -> dict[ir.Node, ir.Function]:
    found = {}
    for node in scope.graph:
        function = model.functions.get(node.op_identifier())
        is_local = node.domain and not node.domain.startswith(_RUNTIME_DOMAINS)
        if function is not None and is_local and len(function):
            found[node] = function
    return found


def _misfit(model: ir.Model, scope: Scope, function: ir.Function) -> str | None:
    """Name an op of the function that means something else in the opsets that the scope imports."""
    for node in nested_nodes(function.graph):
        own, callers = function.opset_imports.get(node.domain), scope.opset_imports.get(node.domain)
        if own is None or callers in (None, own) or node.op_identifier() in model.functions:
            continue
        if not means_the_same(node, own, scope.opset_imports[node.domain]):
            return f"{node.op_type} differs between the opsets {own} and {callers}"
    return None
