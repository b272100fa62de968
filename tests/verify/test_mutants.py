"""A mutation test of the check. GRAPHPASS_MUTANTS=1000 tries that many; -s prints the counts."""

import itertools
import os
import random
from collections import Counter

import pytest
from mutants import Graph, differing_input, mutate

import graphpass

COUNT = int(os.environ.get("GRAPHPASS_MUTANTS", 50))
FIRST_SEED = int(os.environ.get("GRAPHPASS_MUTANTS_SEED", 0))
LIBRARY_EVERY = 20


def mutants():
    for seed in itertools.count(FIRST_SEED):
        graph = Graph(chance := random.Random(seed))
        for _ in range(3):
            mutant = mutate(graph.model, chance)
            if mutant and differing_input(graph, mutant[0], seed) is not None:
                yield seed, graph, *mutant
                break


@pytest.fixture(scope="module")
def chosen():
    return list(itertools.islice(mutants(), COUNT))


def test_changed_graphs_do_not_match(chosen):
    verdicts, missed = Counter(), []
    for seed, graph, mutant, change in chosen:
        verdicts[verdict := graphpass.check(graph.model, mutant).verdict.value] += 1
        if verdict != "mismatch":
            missed.append(f"{verdict} for seed {seed}, {change}")
    print(dict(verdicts), *missed, sep="\n")
    assert verdicts["match"] <= COUNT // 100, missed
    assert verdicts["mismatch"] >= 0.95 * COUNT, missed


def test_unchanged_graphs_do_not_mismatch(chosen):
    """Each graph is held against its optimized form, some with their kernels."""
    verdicts, alarms = Counter(), []
    for number, (seed, graph, *_) in enumerate(chosen):
        try:
            result = graphpass.optimize(
                graph.model, "out.onnx", library=number % LIBRARY_EVERY == 0, measure=False
            )
        except graphpass.MismatchError as error:
            alarms.append(f"seed {seed}: {error}\n{graph.text}")
            continue
        verdicts["no evidence" if result.check.no_evidence else result.check.verdict.value] += 1
    print(dict(verdicts), *alarms, sep="\n")
    assert not alarms
    # Random thresholds leave about one graph in seven with an output that is constant or NaN.
    assert verdicts["match"] >= 0.75 * COUNT
    assert verdicts["match"] + verdicts["no evidence"] >= 0.97 * COUNT
