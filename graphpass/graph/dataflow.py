"""Which values of a model depend on which, where reading a shape does not count."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from graphpass.graph.walk import dependencies, nested_nodes, optional_operand, reachable, subgraphs

_READS_ONLY_SIZES = frozenset({"Shape", "Size"})
_SIZE_OPERANDS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0, 1),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Tile": (1,),
    "Upsample": (1,),
}


def downstream(root: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """The sources, and the values that are computed from the elements of one."""
    found = set(sources)
    for node in nested_nodes(root):
        inner = (value for each in nested_nodes(*subgraphs(node)) for value in each.outputs)
        is_reached = not found.isdisjoint(dependencies(node)) or not found.isdisjoint(inner)
        if is_reached and node.op_type not in _READS_ONLY_SIZES:
            found.update(node.outputs)
            found.update(value for body in subgraphs(node) for value in body.inputs)
    return found


def varying_values(root: ir.Graph) -> set[ir.Value]:
    """The values that depend on more of the graph's inputs than their shapes."""
    return downstream(root, root.inputs)


def varying_outputs(model: ir.Model) -> list[str]:
    varying = varying_values(model.graph)
    return [value.name or "" for value in model.graph.outputs if value in varying]


def size_sources(model: ir.Model) -> set[ir.Value]:
    """The values whose elements set how large an inner value is, or how long a loop runs."""

    def sources(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return [] if node is None or node.op_type in _READS_ONLY_SIZES else dependencies(node)

    nodes = nested_nodes(model.graph)
    sizes = (optional_operand(n, i) for n in nodes for i in _SIZE_OPERANDS.get(n.op_type, ()))
    return set(reachable(filter(None, sizes), sources))
