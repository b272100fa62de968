"""The lower pass takes a kernel from each group, and names the group's function after it.

    y = graphpass.group_0 (x, b)    ->    y = graphpass.fused_3f9c0a6e51d2b874 (x, b)

The function gets its compact body back, which runs where there is no library. A group that cannot
be lowered is inlined, with a remark that says why.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from graphpass.graph.edit import remove_uncalled_functions
from graphpass.graph.inline import inline_call
from graphpass.graph.scope import GROUP_DOMAIN, function_scope
from graphpass.graph.state import Key
from graphpass.graph.walk import defined_values, operands
from graphpass.kernels.anchor import ANCHOR, anchor_of
from graphpass.kernels.loop import Kernel
from graphpass.kernels.lowering import lower_group
from graphpass.kernels.types import UnsupportedError
from graphpass.passes.base import Context, Pass
from graphpass.passes.fusion.insert_expands import COMPACT, make_explicit
from graphpass.passes.precision import APPROXIMATE
from graphpass.shapes.annotate import annotate

KERNEL: Key[Kernel] = Key("kernel", lambda kernel: kernel.variant)
"""The kernel of a function that has been lowered."""


@dataclass(frozen=True)
class Lower(Pass):
    """Take a kernel from each group, and leave its body as it runs fastest without one."""

    def run(self, context: Context) -> None:
        functions = context.model.functions
        for function, sites in context.groups().items():
            calls = [call for _, call in sites]
            kernel = _kernel_or_remark(context, function, calls)
            compact = _flattened(context, COMPACT.get(function) or function)
            if kernel is None:
                for scope, call in sites:
                    inline_call(scope, call, compact)
                context.count("groups inlined", len(sites))
                continue
            if APPROXIMATE.get(context.model):
                kernel = kernel.with_primitives(context.target.backend.rough_primitives)
            # The library registers the kernel under the same name, and it wins over the function.
            del functions[function.identifier()]
            compact.name = _name(kernel, compact, context.target.backend.version)
            KERNEL.set(compact, kernel)
            functions.setdefault(compact.identifier(), compact)
            for call in calls:
                call.op_type = compact.name
            context.kernels[compact.name] = kernel
            context.count("groups lowered", len(calls))
        groups = [function for function in functions.values() if function.domain == GROUP_DOMAIN]
        remove_uncalled_functions(context.model, groups)
        # onnxruntime cannot infer a kernel's shapes, and its later fusions depend on them.
        context.facts.refresh()
        annotate(context.model, context.facts)


def _kernel_or_remark(
    context: Context, function: ir.Function, calls: Sequence[ir.Node]
) -> Kernel | None:
    if not context.target.has_kernels:
        return None
    try:
        return _kernel(context, function, calls)
    except UnsupportedError as error:
        for call in calls:
            context.remark(call, f"it is inlined, because kernels do not support {error}")
        return None


def _kernel(context: Context, function: ir.Function, calls: Sequence[ir.Node]) -> Kernel:
    facts = context.facts
    signatures = {tuple((facts[v].dtype, facts[v].rank) for v in operands(call)) for call in calls}
    if len(signatures) != 1:
        raise UnsupportedError("a group whose calls differ in their types or ranks")
    if (anchor := ANCHOR.get(function)) is not None:
        return anchor.lower(function.graph, facts.inside(function, calls[0].inputs))
    if not COMPACT.is_set(function):
        function = make_explicit(context, function, calls)
    inner = facts.inside(function, calls[0].inputs)
    return lower_group(function.graph, inner, partial(anchor_of, context.model))


def _flattened(context: Context, function: ir.Function) -> ir.Function:
    scope = function_scope(function, context.names)
    for node in [node for node in function if node.domain == GROUP_DOMAIN]:
        inline_call(scope, node, context.model.functions[node.op_identifier()])
    function.opset_imports.pop(GROUP_DOMAIN, None)
    return function


def _name(kernel: Kernel, function: ir.Function, version: int | str) -> str:
    """Hash the kernel and the fallback body, so that equal groups share a name.

    The hash covers the layout of the weights and the version of the hand-written half, so a stale
    library has no kernel of this name.
    """
    number = {value: index for index, value in enumerate(defined_values(function.graph))}
    body = [
        (
            node.op_type,
            [None if value is None else number[value] for value in node.inputs],
            [ir.serde.serialize_attribute(a).SerializeToString() for a in node.attributes.values()],
        )
        for node in function
    ]
    stem = "fused" if kernel.anchor is None else kernel.family
    return f"{stem}_{hashlib.sha256(repr((version, kernel, body)).encode()).hexdigest()[:16]}"
