"""This module merges nodes into clusters without creating a cycle between clusters.

Clusters keep a topological rank, repaired locally after each merge (Pearce and Kelly's dynamic
ordering), so a search for a cycle only visits the clusters between the two being merged.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from graphpass.graph.order import producers
from graphpass.graph.walk import reachable


@dataclass(eq=False)
class Cluster:
    nodes: list[ir.Node]
    rank: int
    users: dict[Cluster, bool] = field(default_factory=dict)
    """Each cluster that reads this one, and whether the edge is a barrier."""
    sources: dict[Cluster, None] = field(default_factory=dict)


class Partition:
    """A partition starts with a cluster for each node of a sorted graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self._position = {node: index for index, node in enumerate(graph)}
        self._cluster = {node: Cluster([node], index) for node, index in self._position.items()}
        for node, cluster in self._cluster.items():
            for producer in producers(node):
                self._cluster[producer].users[cluster] = False
                cluster.sources[self._cluster[producer]] = None

    def __getitem__(self, node: ir.Node) -> Cluster:
        return self._cluster[node]

    def regions(self, smallest: int = 2) -> list[list[ir.Node]]:
        """Return the clusters of at least this many nodes, each in the graph's order."""
        clusters = dict.fromkeys(self._cluster.values())
        return [
            sorted(cluster.nodes, key=self._position.__getitem__)
            for cluster in clusters
            if len(cluster.nodes) >= smallest
        ]

    def seal_inputs(self, cluster: Cluster) -> None:
        """Keep what the cluster reads today out of it for good."""
        for source in cluster.sources:
            source.users[cluster] = True

    def seal_outputs(self, cluster: Cluster) -> None:
        """Keep what reads the cluster today out of it for good."""
        cluster.users = dict.fromkeys(cluster.users, True)

    def merge(self, source: Cluster, user: Cluster) -> Cluster | None:
        """Join two clusters along the edge between them, unless a barrier or a cycle forbids it."""
        if source.users.get(user, True):
            return None
        below = _reach(source.users, lambda c: c.users, lambda c: c.rank < user.rank)
        if any(user in cluster.users for cluster in below):
            return None
        above = _reach(user.sources, lambda c: c.sources, lambda c: c.rank > source.rank)

        ranks = sorted(cluster.rank for cluster in (*above, source, user, *below))
        merged = self._contract(source, user)
        # Clusters above may only move up and those below only down, so the spare rank is between.
        del ranks[len(above) + 1]
        for cluster, rank in zip((*above, merged, *below), ranks, strict=True):
            cluster.rank = rank
        return merged

    def _contract(self, source: Cluster, user: Cluster) -> Cluster:
        del source.users[user], user.sources[source]
        kept, gone = (user, source) if len(user.nodes) >= len(source.nodes) else (source, user)
        for reader, barrier in gone.users.items():
            del reader.sources[gone]
            reader.sources[kept] = None
            kept.users[reader] = barrier or kept.users.get(reader, False)
        for writer in gone.sources:
            writer.users[kept] = writer.users.pop(gone) or writer.users.get(kept, False)
            kept.sources[writer] = None
        kept.nodes += gone.nodes
        self._cluster.update(dict.fromkeys(gone.nodes, kept))
        return kept


def _reach(
    start: Iterable[Cluster],
    neighbours: Callable[[Cluster], Iterable[Cluster]],
    within: Callable[[Cluster], bool],
) -> list[Cluster]:
    """Return the clusters reachable through those that are `within` bounds, in rank order."""
    found = reachable(filter(within, start), lambda cluster: filter(within, neighbours(cluster)))
    return sorted(found, key=lambda cluster: cluster.rank)
