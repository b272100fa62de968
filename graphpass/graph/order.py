"""This module sorts one graph topologically, without recursion over its depth.

onnx-ir's sort also goes through every nested graph, and passes sort after many small edits.
"""

from __future__ import annotations

import heapq

import onnx_ir as ir

from graphpass.graph.walk import dependencies


class CycleError(ValueError):
    """The nodes of a graph depend on each other."""


def producers(node: ir.Node) -> list[ir.Node]:
    """Return the nodes of the same graph that must run before `node`."""
    found = (value.producer() for value in dependencies(node))
    return list(dict.fromkeys(p for p in found if p is not None and p.graph is node.graph))


def sort_nodes(graph: ir.Graph) -> None:
    """Put producers before their users. A sorted graph keeps its order."""
    nodes = list(graph)
    position = {node: index for index, node in enumerate(nodes)}
    users: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for producer in producers(node):
            users[position[producer]].append(index)
            waiting[index] += 1

    ready = [index for index, count in enumerate(waiting) if count == 0]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for user in users[index]:
            waiting[user] -= 1
            if waiting[user] == 0:
                heapq.heappush(ready, user)

    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting, strict=True) if count)
        raise CycleError(f"a cycle feeds the {stuck.op_type} node {stuck.name or ''!r}")
    if ordered != nodes:
        graph.remove(nodes)
        graph.extend(ordered)
