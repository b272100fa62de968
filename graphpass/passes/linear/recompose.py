"""This pass settles the bets that decompose made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_derived
from graphpass.graph.edit import take_identity
from graphpass.graph.scope import Scope
from graphpass.kernels.rows import ROW_FORMULAS
from graphpass.passes.base import Context, Pass
from graphpass.passes.fusion.grouping import plan_groups
from graphpass.passes.linear.decompose import ORIGIN, Decomposition
from graphpass.passes.rewrite import replace_and_prune


@dataclass(frozen=True)
class Recompose(Pass):
    """Undo each decomposition that batchmm did not use and that fuse would gain nothing from.

    Before:  p = MatMul(x, w); y = Add(p, bias), as decompose left it
    After:   y = Gemm(x, w, bias)
    """

    def run(self, context: Context) -> None:
        for scope in context.scopes():
            decompositions = [found for node in scope.graph if (found := ORIGIN.pop(node))]
            if not decompositions:
                continue
            planned = plan_groups(context, scope) if context.target.has_kernels else []
            group_of = {node: group for group in planned for node in group}
            precomputed = constant_derived(scope.graph)
            for decomposition in decompositions:
                is_intact = _is_intact(decomposition, scope.graph)
                if is_intact and not _pays(decomposition, group_of, precomputed):
                    _restore(scope, decomposition)
                    context.count(f"{decomposition.original.op_type} restored")
        if context.counts:
            context.drop_unread_constants()


def _is_intact(decomposition: Decomposition, graph: ir.Graph) -> bool:
    # A Gemm that ignores its bias has lost it, and old opsets require one.
    has_inputs = all(decomposition.inputs)
    return has_inputs and all(part.graph is graph for part in decomposition.parts)


def _pays(
    decomposition: Decomposition,
    group_of: Mapping[ir.Node, Sequence[ir.Node]],
    precomputed: set[ir.Node],
) -> bool:
    """Tell whether some parts ride along with other ops, and the rest are at most one step."""
    if decomposition.original.op_type in ROW_FORMULAS:  # it can join a group whole
        return False
    parts = set(decomposition.parts)
    # onnxruntime folds a Transpose into the MatMul that reads it.
    running = [p for p in parts if p not in precomputed and p.op_type != "Transpose"]
    steps = {frozenset(group_of.get(part, [part])) for part in running}
    if decomposition.original.op_type == "BatchNormalization":
        # Without the library its parts are one more pass, which only a product makes negligible.
        return any(node.domain for step in steps for node in step)
    own_steps = [step for step in steps if step <= parts]
    return len(own_steps) < len(steps) and len(own_steps) <= 1


def _restore(scope: Scope, decomposition: Decomposition) -> None:
    original, last = decomposition.original, decomposition.parts[-1]
    inputs = [read and read[0].inputs[read[1]] for read in decomposition.inputs]
    restored = Builder(scope, before=last).like(original, inputs)
    take_identity(original, restored)
    replace_and_prune(scope, last, restored.outputs)
