"""Matmuls of one weight with rows selected from one tensor become a matmul of that tensor.

On the input side of an unrolled recurrent layer, x[t] @ w for each t is (x @ w)[t].
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand
from graphpass.ops.axes import own_axes
from graphpass.ops.quantization import is_dequantized
from graphpass.ops.standard import standard_op
from graphpass.passes.linear.batchmm.operands import is_matrix_product, shape_of
from graphpass.passes.linear.batchmm.policy import Policy
from graphpass.passes.rewrite import replace_and_prune
from graphpass.shapes import dims
from graphpass.shapes.analysis import Facts


@dataclass(frozen=True)
class _Member:
    matmul: ir.Node
    path: tuple[ir.Value, ...]
    """The results of the selecting ops, from the source down to the left operand."""


def batch_selected_rows(scope: Scope, facts: Facts, policy: Policy) -> int:
    """Return the number of matmuls that were batched."""
    sharing: dict[tuple[ir.Value, ir.Value], list[_Member]] = defaultdict(list)
    for node in scope.graph:
        if is_matrix_product(node, facts) and facts[operand(node, 1)].rank == 2:
            source, path = _trace_selection(operand(node, 0), facts, scope.opset)
            if path and not is_dequantized(source):
                sharing[source, operand(node, 1)].append(_Member(node, path))
    batched = 0
    for members in sharing.values():
        # An earlier batch may have replaced the source.
        source = operand(_producer(members[0].path[0]), 0)
        matmuls = [member.matmul for member in members]
        if _mostly_covers(members, source, facts) and policy.batches_selected(matmuls):
            _batch(scope, source, members)
            batched += len(members)
    return batched


def _trace_selection(
    value: ir.Value, facts: Facts, opset: int
) -> tuple[ir.Value, tuple[ir.Value, ...]]:
    """Return the tensor that `value` is picked from, by one selecting op and perhaps a Squeeze."""
    path: list[ir.Value] = []
    for op_types in (("Squeeze",), ("Gather", "Slice", "Split")):
        node = value.producer()
        if node is not None and standard_op(node) in op_types and _keeps_rows(node, facts, opset):
            path.insert(0, value)
            value = operand(node, 0)
    return value, tuple(path)


def _keeps_rows(node: ir.Node, facts: Facts, opset: int) -> bool:
    """Tell whether the op provably leaves the last axis alone."""
    rank = facts[operand(node, 0)].rank or 0
    axes = own_axes(node, rank or None, opset)
    return axes is not None and rank - 1 not in axes


def _mostly_covers(members: list[_Member], source: ir.Value, facts: Facts) -> bool:
    """Tell whether the rows that would be computed in vain are provably few."""
    selected = sum((dims.product(shape_of(m.path[-1], facts)) for m in members), start=0)
    return dims.is_nonnegative(selected * 4 - dims.product(shape_of(source, facts)) * 3)


def _batch(scope: Scope, source: ir.Value, members: list[_Member]) -> None:
    first = members[0].matmul
    copies = {source: Builder(scope, before=first).op("MatMul", source, first.inputs[1])}
    for member in members:
        builder = Builder(scope, before=member.matmul)
        for value in member.path:
            if value not in copies:
                node = _producer(value)
                copy = builder.like(node, [copies[operand(node, 0)], *node.inputs[1:]])
                copies.update(zip(node.outputs, copy.outputs, strict=True))
        replace_and_prune(scope, member.matmul, [copies[member.path[-1]]])


def _producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node
