"""Matmuls of one weight with rows selected from one tensor become a matmul of that tensor.

On the input side of an unrolled recurrent layer, x[t] @ w for each t is (x @ w)[t].
"""

from __future__ import annotations

from collections import defaultdict
from typing import TypeAlias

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

_Paths: TypeAlias = dict[ir.Node, list[ir.Node]]
"""For each matmul, the selecting ops from the source down to its left operand."""


def batch_selected_rows(scope: Scope, facts: Facts, policy: Policy) -> int:
    """Return the number of matmuls that were batched."""
    sharing: dict[tuple[ir.Value, ir.Value], _Paths] = defaultdict(dict)
    for node in scope.graph:
        if is_matrix_product(node, facts) and facts[operand(node, 1)].rank == 2:
            path = _trace_selection(operand(node, 0), facts, scope.opset)
            if path and not is_dequantized(source := operand(path[0], 0)):
                sharing[source, operand(node, 1)][node] = path
    batched = 0
    for paths in sharing.values():
        matmuls = list(paths)
        source = operand(paths[matmuls[0]][0], 0)  # An earlier batch may have replaced it.
        if _mostly_covers(matmuls, source, facts) and policy.batches_selected(matmuls):
            _batch(scope, source, paths)
            batched += len(paths)
    return batched


def _trace_selection(value: ir.Value, facts: Facts, opset: int) -> list[ir.Node]:
    """Return the ops that pick `value` from a tensor: one that selects, and perhaps a Squeeze."""
    path: list[ir.Node] = []
    for op_types in (("Squeeze",), ("Gather", "Slice", "Split")):
        node = value.producer()
        if node is not None and standard_op(node) in op_types and _keeps_rows(node, facts, opset):
            path.insert(0, node)
            value = operand(node, 0)
    return path


def _keeps_rows(node: ir.Node, facts: Facts, opset: int) -> bool:
    """Tell whether the op provably leaves the last axis alone."""
    rank = facts[operand(node, 0)].rank or 0
    axes = own_axes(node, rank or None, opset)
    return axes is not None and rank - 1 not in axes


def _mostly_covers(matmuls: list[ir.Node], source: ir.Value, facts: Facts) -> bool:
    """Tell whether the rows that would be computed in vain are provably few."""
    selected = sum((dims.product(shape_of(operand(node, 0), facts)) for node in matmuls), start=0)
    return dims.is_nonnegative(selected * 4 - dims.product(shape_of(source, facts)) * 3)


def _batch(scope: Scope, source: ir.Value, paths: _Paths) -> None:
    first = next(iter(paths))
    copies = {source: Builder(scope, before=first).op("MatMul", source, first.inputs[1])}
    for matmul, path in paths.items():
        builder = Builder(scope, before=matmul)
        for node in path:
            if node.outputs[0] not in copies:
                copy = builder.like(node, [copies[operand(node, 0)], *node.inputs[1:]])
                copies.update(zip(node.outputs, copy.outputs, strict=True))
        replace_and_prune(scope, matmul, [copies[operand(matmul, 0)]])
