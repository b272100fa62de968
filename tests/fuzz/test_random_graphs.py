"""Random graphs through random pipelines. GRAPHPASS_FUZZ=20000 runs that many, from a new seed."""

import os
import random

import numpy as np
import pytest
from batches import EAGER, TARGETS, Batch
from helpers import open_session
from hypothesis import HealthCheck, Phase, given, note, settings, strategies
from random_graphs import RandomGraph
from soundness import assert_facts_hold

from graphpass.pipeline.registry import PASSES

LONG = int(os.environ.get("GRAPHPASS_FUZZ", 0))
SHARDS, BATCH = 2, 40
LEAST_SHARE_RUN = 0.9
"""A graph that onnxruntime refuses tests nothing, so most have to run."""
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
    form = chance.choice(("cpu", "shuffled", "cpu", "portable"))
    if form in TARGETS:
        return {"target": form, "options": options}
    names = [chance.choice(ANY_PASSES) for _ in range(chance.randint(1, 8))]
    return {
        "passes": ",".join(names + ["fuse", "lower"] * chance.randint(0, 1)),
        "options": options,
    }


def accepted(graph):
    """The feeds on which the original runs, with its results."""
    try:
        session = open_session(graph.model)
    except Exception:
        return
    for feed in graph.feeds():
        try:
            yield feed, session.run(None, feed)
        except Exception:
            continue


def assert_agrees(graph, session, runs):
    for feed, expected in runs:
        for value, got, want in zip(graph.outputs, session.run(None, feed), expected, strict=True):
            if not value.exact and any(np.isinf(data).any() for data in feed.values()):
                continue  # rounding decides whether Inf meets a zero
            slack = 0 if value.exact else 2e-6 * value.bound
            shapes = {name: data.shape for name, data in feed.items()}
            np.testing.assert_allclose(
                got, want, 1e-5, slack, err_msg=f"{value} {shapes}", strict=True
            )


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
    batch, cases = Batch(), []
    for seed in range(first_seed + shard * BATCH, first_seed + (shard + 1) * BATCH):
        graph = RandomGraph(chance := random.Random(seed))
        options = chance.choice((EAGER, EAGER, None))
        cases.append((seed, graph, batch.optimize(graph.model, options=options)))
    library = batch.library()
    assert library is not None
    ran = 0
    for seed, graph, optimized in cases:
        if runs := list(accepted(graph)):
            ran += 1
            try:
                assert_agrees(graph, open_session(optimized, library), runs)
            except Exception as error:
                raise AssertionError(f"seed {seed}\n{graph.text}") from error
    assert ran >= LEAST_SHARE_RUN * BATCH
