"""This module refuses a model that is too large or too deep, before any time goes into it."""

from __future__ import annotations

import graphlib
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

import onnx

from graphpass import limits
from graphpass.errors import InputError
from graphpass.formats.protos import bodies

_Op: TypeAlias = tuple[str, str, str]


def check_size(model: onnx.ModelProto) -> None:
    functions = {(f.domain, f.name, f.overload): _ops(f.node) for f in model.functions if f.domain}
    sizes: dict[_Op, tuple[int, int]] = {}

    def inlined(ops: Counter[tuple[_Op, int]]) -> tuple[int, int]:
        """Return how many nodes there are, and how deep they are nested, once calls are inlined."""
        nodes = sum(count * sizes.get(op, (1, 0))[0] for (op, _), count in ops.items())
        return nodes, max((depth + sizes.get(op, (1, 0))[1] for op, depth in ops), default=0)

    callees = {name: {op for op, _ in ops if op in functions} for name, ops in functions.items()}
    try:
        for name in graphlib.TopologicalSorter(callees).static_order():
            nodes, depth = inlined(functions[name])
            sizes[name] = min(nodes, limits.MAX_NODES) + 1, depth + 1
    except graphlib.CycleError as error:
        culprit = error.args[1][0][1]
        raise InputError(f"malformed model: the function {culprit!r} calls itself") from error
    nodes, depth = inlined(_ops(model.graph.node))
    if nodes > limits.MAX_NODES:
        raise InputError(f"it has over {limits.MAX_NODES:,} nodes, counting those of each call")
    if depth > limits.MAX_NESTING:
        raise InputError(f"its bodies and calls are nested over {limits.MAX_NESTING} deep")


def _ops(nodes: Sequence[onnx.NodeProto]) -> Counter[tuple[_Op, int]]:
    """Return how often each op occurs at each depth of nesting."""
    found: Counter[tuple[_Op, int]] = Counter()
    pending = [(nodes, 0)]
    while pending:
        nodes, depth = pending.pop()
        for node in nodes:
            found[(node.domain, node.op_type, node.overload), depth] += 1
            pending.extend((graph.node, depth + 1) for graph in bodies(node))
    return found
