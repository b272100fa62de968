"""Random graphs through random pipelines. GRAPHPASS_FUZZ=20000 runs that many, from a new seed."""

import os

import pytest
from batches import EAGER, LEAST_SHARE_RUN, TARGETS, Batch, assert_kernels_agree
from helpers import open_session
from hypothesis import HealthCheck, Phase, given, note, settings, strategies
from random_graphs import RandomGraph, accepted, assert_agrees
from soundness import assert_facts_hold

from graphpass.pipeline.registry import PASSES

LONG = int(os.environ.get("GRAPHPASS_FUZZ", 0))
SHARDS, BATCH = 2, 40
ANY_PASSES = sorted(set(PASSES) - {"convert-opset"})
pytestmark = pytest.mark.parametrize("shard", range(SHARDS))


def examples(count, **more):
    quiet = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
    return settings(
        max_examples=max(count // SHARDS, 1), derandomize=not LONG, print_blob=True, **quiet, **more
    )


def any_pipeline(chance):
    """Mostly the default ones. Otherwise any passes in any order, and perhaps a lowering."""
    options = chance.choice((EAGER, None))
    form = chance.choice(("cpu", "shuffled", "cpu", "portable", "cuda"))
    if form in TARGETS:
        return {"target": form, "options": options}
    names = [chance.choice(ANY_PASSES) for _ in range(chance.randint(1, 8))]
    return {
        "passes": ",".join(names + ["fuse", "lower"] * chance.randint(0, 1)),
        "options": options,
    }


def node_count(model):
    return len(model.graph.node)


def test_passes(shard):
    ran = []

    @examples(LONG or 300)
    @given(strategies.randoms(use_true_random=True))
    def try_one(chance):
        chance.seed(chance.getrandbits(64) + shard)
        graph, pipeline = RandomGraph(chance), any_pipeline(chance)
        note(f"{pipeline}\n{graph.text}")
        runs, once = list(accepted(graph)), Batch().optimize(graph.model, **pipeline)
        ran.append(bool(runs))
        if runs:
            assert_optimized_well(graph, pipeline, runs, once, chance)

    try_one()
    assert sum(ran) >= LEAST_SHARE_RUN * ((LONG or 300) // SHARDS)


def assert_optimized_well(graph, pipeline, runs, once, chance):
    assert_agrees(graph, open_session(once), runs)
    extra = chance.randrange(4)
    if extra == 0:
        assert_facts_hold(graph.model, [feed for feed, _ in runs])
    elif extra == 1:
        assert (
            Batch().optimize(graph.model, **pipeline).SerializeToString()
            == once.SerializeToString()
        )
    elif extra == 2:
        twice = Batch().optimize(once, **pipeline)
        assert_agrees(graph, open_session(twice), runs)
        assert "passes" in pipeline or node_count(twice) <= node_count(once)


@examples((LONG // 4 or 160) // BATCH, phases=[Phase.generate])
@given(strategies.integers(0, 2**40))
def test_kernels(shard, first_seed):
    assert_kernels_agree(range(first_seed + shard * BATCH, first_seed + (shard + 1) * BATCH))
