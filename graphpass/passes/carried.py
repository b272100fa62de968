"""This analysis finds the nodes of float16 that onnxruntime's CPU provider runs in float32.

Those are the ops that lack a kernel for float16, and an op that has one but lies between such ops:

    s = Mul (x, x)          s = Mul (x, x)
    c = Clip (s, low)       c = Clip (s, low)
    y = Sqrt (c)            y = Transpose (c)

On the left, `s` and `c` stay in float32. On the right, `s` is rounded, and may overflow.
"""

from __future__ import annotations

import onnx_ir as ir

from graphpass.graph.constants import constant_tensor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operands, subgraphs, users
from graphpass.ops.contrib import CONTRIB_DOMAIN
from graphpass.ops.float16 import CARRIED, CASTS, MOVING, lacks_float16_kernel
from graphpass.ops.standard import standard_op
from graphpass.shapes.analysis import Facts

HALF = ir.DataType.FLOAT16


def run_in_float32(scope: Scope, facts: Facts) -> set[ir.Node]:
    halves = {
        node: found
        for node in scope.graph
        if (found := [value for value in operands(node) if facts[value].dtype == HALF])
    }
    lacking = {node for node in halves if lacks_float16_kernel(node, scope.opset)}

    def is_enclosed(node: ir.Node) -> bool:
        if node.domain not in ("", CONTRIB_DOMAIN) or node.op_type in CASTS or subgraphs(node):
            return False
        computed = (value for value in halves[node] if constant_tensor(value) is None)
        sources = {value.producer() for value in computed if value.graph is scope.graph} - {None}
        results = [value for value in node.outputs if facts[value].dtype == HALF]
        return (
            bool(results)
            and bool(sources or node.op_type not in MOVING)  # Moving stored values rounds nothing.
            and not any(value.is_graph_output() for value in node.outputs)
            and lacking.issuperset([*sources, *(user for v in results for user in users(v))])
        )

    return lacking | set(filter(is_enclosed, halves))


def mark_carried(scope: Scope, facts: Facts) -> None:
    """Mark those nodes, and the casts beside them, which onnxruntime merges with its own."""
    carried = run_in_float32(scope, facts)
    neighbours: set[ir.Node | None] = set()
    for node in carried:
        neighbours.update(v.producer() for v in operands(node) if facts[v].dtype == HALF)
        neighbours.update(u for v in node.outputs if facts[v].dtype == HALF for u in users(v))
    for node in scope.graph:
        if node in carried or (node in neighbours and standard_op(node) in CASTS):
            CARRIED.set(node, True)
        elif CARRIED.is_set(node):
            CARRIED.pop(node)
