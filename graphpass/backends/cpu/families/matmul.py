"""The pack-matmul pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.backends.cpu.packing import OPSET_SINCE, Plan, into_panels, pack
from graphpass.graph.builder import Builder
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operands
from graphpass.kernels.loop import MAX_RANK
from graphpass.kernels.products import PANEL, MatMul
from graphpass.ops.standard import standard_op
from graphpass.passes.base import Context, Pass, option
from graphpass.passes.weights import stored_weight
from graphpass.shapes.dims import static_size

_CACHED_WEIGHTS = 2**16


@dataclass(frozen=True)
class PackMatMul(Pass):
    """Give each matmul with constant weights a kernel, and store the weights as it reads them."""

    min_weights: int = option(4096, "leave smaller matrices to onnxruntime")

    def alternatives(self) -> list[None]:
        return [None]

    def run(self, context: Context) -> None:
        for scope in context.scopes():
            if scope.opset >= OPSET_SINCE and context.target.has_kernels:
                plans = list(self._plans(context, scope))
                context.count("matmuls packed", pack(context.model, scope, plans, _as_it_was))

    def _plans(self, context: Context, scope: Scope) -> Iterator[tuple[ir.Node, Plan]]:
        earlier_readers: Counter[ir.Value] = Counter()
        for node in scope.graph:
            if standard_op(node) != "MatMul":
                continue
            left, right = operands(node)
            fact = context.facts[left]
            if stored_weight(right) is None or context.facts[right].rank != 2:
                context.remark(node, "its right operand is not a constant matrix")
            elif fact.dtype != ir.DataType.FLOAT or not 0 < (fact.rank or 0) <= MAX_RANK:
                context.remark(node, "its left operand is not known to be a float32 tensor")
            elif stored_weight(left) is None:
                depth, columns = (
                    static_size((dim,)) or 0 for dim in context.facts[right].shape or ()
                )
                if depth * columns < max(self.min_weights, 1) or columns < PANEL:
                    context.remark(node, "it is too small to gain from a kernel")
                else:
                    steps = tuple(into_panels((depth,), columns, ()))
                    # A recurrent layer reads one matrix again and again, and may not cache it all.
                    turns = depth * columns > _CACHED_WEIGHTS and earlier_readers[right] % 2 == 1
                    earlier_readers[right] += 1
                    yield node, Plan(MatMul(depth, columns, turns), (depth, columns), steps)


def _as_it_was(builder: Builder, node: ir.Node, inputs: list[ir.Value]) -> ir.Value:
    return builder.like(node, inputs).outputs[0]
