"""Clusters merge unless that would make a cycle, or a barrier forbids it."""

import itertools
import random

import onnx_ir as ir
import pytest
from helpers import parse

from graphpass.graph.partition import Partition


def partition_of(body):
    graph = ir.serde.deserialize_model(parse(f"g (float x) => (x) {{ {body} }}")).graph
    return Partition(graph), {node.outputs[0].name: node for node in graph}


def test_a_diamond_closes_only_once_a_side_has_joined():
    partition, nodes = partition_of("a = Neg (x) b = Neg (a) c = Add (a, b)")
    a, b, c = nodes.values()
    assert partition.merge(partition[a], partition[c]) is None
    assert partition.merge(partition[b], partition[c]) is not None
    assert partition.regions() == [[b, c]]
    assert partition.merge(partition[a], partition[c]) is not None
    assert partition.regions() == [[a, b, c]]


def test_a_barrier_outlives_a_merge():
    partition, nodes = partition_of("a = Neg (x) b = Neg (a) c = Add (a, b)")
    a, b, c = nodes.values()
    partition.seal_inputs(partition[b])
    partition.merge(partition[b], partition[c])
    assert partition.merge(partition[a], partition[c]) is None


def reaches(start, goal):
    return start is goal or any(reaches(user, goal) for user in start.users)


@pytest.mark.parametrize("seed", range(20))
def test_random_merges_agree_with_a_plain_search_and_keep_the_ranks_in_order(seed):
    chance, names, body = random.Random(seed), ["x"], []
    for index in range(14):
        body.append(f"v{index} = Add ({chance.choice(names)}, {chance.choice(names)})")
        names.append(f"v{index}")
    partition, nodes = partition_of(" ".join(body))
    pairs = list(itertools.combinations(nodes.values(), 2))
    chance.shuffle(pairs)
    for first, second in pairs:
        source, user = partition[first], partition[second]
        has_detour = any(reaches(other, user) for other in source.users if other is not user)
        may_merge = user in source.users and not has_detour
        assert (partition.merge(source, user) is not None) == may_merge
        clusters = {partition[node] for node in nodes.values()}
        assert all(one.rank < other.rank for one in clusters for other in one.users)
