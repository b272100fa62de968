"""The lower pass."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from graphpass.graph.inline import inline_call
from graphpass.graph.scope import GROUP_DOMAIN, function_scope
from graphpass.graph.walk import all_nodes, defined_values, operands
from graphpass.kernels.attention import lower_attention
from graphpass.kernels.loop import Kernel
from graphpass.kernels.lowering import lower_group
from graphpass.kernels.products import PRODUCT, Attention, product_of
from graphpass.kernels.terms import UnsupportedError
from graphpass.passes.base import Context, Pass
from graphpass.passes.fusion.insert_expands import COMPACT, make_explicit
from graphpass.shapes.annotate import annotate


@dataclass(frozen=True)
class Lower(Pass):
    """Take a kernel from each group, and leave its body as it runs fastest without one."""

    def run(self, context: Context) -> None:
        functions = context.model.functions
        for function, sites in context.groups().items():
            calls = [call for _, call in sites]
            kernel = _kernel(context, function, calls) if context.target.has_kernels else None
            compact = _flattened(context, function.meta.get(COMPACT, function))
            if kernel is None:
                for scope, call in sites:
                    inline_call(scope, call, compact)
                context.count("groups inlined", len(sites))
                continue
            # The library registers the kernel under the same name, and it wins over the function.
            del functions[function.identifier()]
            compact.name = _name(kernel, compact)
            functions.setdefault(compact.identifier(), compact)
            for call in calls:
                call.op_type = compact.name
            context.kernels[compact.name] = kernel
            context.count("groups lowered", len(calls))
        called = {node.op_identifier() for node in all_nodes(context.model)}
        for identifier in [i for i in functions if i[0] == GROUP_DOMAIN and i not in called]:
            del functions[identifier]
        # onnxruntime cannot infer a kernel's shapes, and its later fusions depend on them.
        context.facts.refresh()
        annotate(context.model, context.facts)


def _kernel(context: Context, function: ir.Function, calls: Sequence[ir.Node]) -> Kernel | None:
    facts, product = context.facts, function.meta.get(PRODUCT)
    signatures = {tuple((facts[v].dtype, facts[v].rank) for v in operands(call)) for call in calls}
    if len(signatures) != 1:
        return None
    if COMPACT not in function.meta and product is None:
        function = make_explicit(context, function, calls)
    inner = facts.inside(function, calls[0].inputs)
    try:
        if isinstance(product, Attention):
            return lower_attention(function.graph, inner, product)
        return lower_group(function.graph, inner, partial(product_of, context.model))
    except UnsupportedError:
        return None


def _flattened(context: Context, function: ir.Function) -> ir.Function:
    scope = function_scope(function, context.names)
    for node in [node for node in function if node.domain == GROUP_DOMAIN]:
        inline_call(scope, node, context.model.functions[node.op_identifier()])
    function.opset_imports.pop(GROUP_DOMAIN, None)
    return function


def _name(kernel: Kernel, function: ir.Function) -> str:
    """A hash of both meanings: equal groups share a name, and a stale library has none of them."""
    number = {value: index for index, value in enumerate(defined_values(function.graph))}
    body = [
        (
            node.op_type,
            [None if value is None else number[value] for value in node.inputs],
            [ir.serde.serialize_attribute(a).SerializeToString() for a in node.attributes.values()],
        )
        for node in function
    ]
    kind = "fused" if kernel.product is None else type(kernel.product).__name__.lower()
    return f"{kind}_{hashlib.sha256(repr((kernel, body)).encode()).hexdigest()[:16]}"
