"""The lower pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.inline import inline_call
from graphpass.graph.walk import operands
from graphpass.kernels.loop import Kernel
from graphpass.kernels.lowering import lower_group
from graphpass.kernels.terms import UnsupportedError
from graphpass.passes.base import Context, Pass
from graphpass.passes.insert_expands import COMPACT, make_explicit
from graphpass.shapes.annotate import annotate


@dataclass(frozen=True)
class Lower(Pass):
    """Take a kernel from each group, and leave its body as it runs fastest without one."""

    def run(self, context: Context) -> None:
        functions = context.model.functions
        for function, sites in context.groups().items():
            calls = [call for _, call in sites]
            compact = function.meta.get(COMPACT, function)
            kernel = _kernel(context, function, calls) if context.target.has_kernels else None
            del functions[function.identifier()]
            if kernel is None:
                for scope, call in sites:
                    inline_call(scope, call, compact)
                context.count("groups inlined", len(sites))
                continue
            # The library registers the kernel under the same name, and it wins over the function.
            compact.name = kernel.name
            functions.setdefault(compact.identifier(), compact)
            for call in calls:
                call.op_type = kernel.name
            context.kernels.append(kernel)
            context.count("groups lowered", len(calls))
        # onnxruntime cannot infer a kernel's shapes, and its later fusions depend on them.
        context.facts.refresh()
        annotate(context.model, context.facts)


def _kernel(context: Context, function: ir.Function, calls: Sequence[ir.Node]) -> Kernel | None:
    signatures = {tuple(context.facts[value].dtype for value in operands(call)) for call in calls}
    if len(signatures) != 1:
        return None
    explicit = function if COMPACT in function.meta else make_explicit(context, function, calls)
    try:
        return lower_group(explicit.graph, signatures.pop())
    except UnsupportedError:
        return None
