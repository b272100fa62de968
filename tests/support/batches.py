"""Optimizing many small models with one kernel library, as compiling is what takes the time."""

import random
from pathlib import Path

from helpers import open_session
from random_graphs import RandomGraph, accepted, assert_agrees

from graphpass.formats.load import model_from_proto
from graphpass.formats.save import to_proto
from graphpass.passes.base import Context
from graphpass.pipeline.manager import run_pipeline
from graphpass.pipeline.spec import Catalog
from graphpass.pipeline.targets import target_for

EAGER = {
    "batchmm": {"min_side": 2, "min_tree": 2},
    "pack-matmul": {"min_weights": 0},
    "pack-conv": {"images": True},
    "fuse": {"single_ops": True},
}
"""Options under which every pass takes all that it can, whether or not that pays."""
LEAST_SHARE_RUN = 0.9
"""A graph that onnxruntime refuses tests nothing, so most have to run."""
TARGETS = {name: target_for(name) for name in ("cpu", "cuda", "portable")}


class Batch:
    def __init__(self):
        self.kernels, self._catalog = {}, Catalog()

    def optimize(self, proto, target="cpu", passes=None, options=None):
        loaded = model_from_proto(type(proto).FromString(proto.SerializeToString()), None, "model")
        context = Context(loaded, TARGETS[target])
        text = context.target.pipeline if passes is None else passes
        run_pipeline(context, self._catalog.pipeline(text, options=options))
        self.kernels |= context.kernels
        return to_proto(context.model)

    def library(self, target="cpu"):
        """Each has a name of its own, because a process never loads one path twice."""
        if not self.kernels:
            return None
        path = Path(f"batch-{len(list(Path().glob('batch-*.so')))}.so")
        TARGETS[target].backend.build(self.kernels, path, (), None)
        return path


def assert_kernels_agree(seeds, target="cpu", to_register=lambda library: library):
    """Run a random graph from each seed with its kernels, and return their library."""
    batch, cases = Batch(), []
    for seed in seeds:
        graph = RandomGraph(chance := random.Random(seed))
        options = chance.choice((EAGER, EAGER, None))
        cases.append((seed, graph, batch.optimize(graph.model, target, options=options)))
    library = batch.library(target)
    assert library is not None
    ran = 0
    for seed, graph, optimized in cases:
        if runs := list(accepted(graph)):
            ran += 1
            try:
                assert_agrees(graph, open_session(optimized, to_register(library)), runs)
            except Exception as error:
                raise AssertionError(f"seed {seed}\n{graph.text}") from error
    assert ran >= LEAST_SHARE_RUN * len(seeds)
    return library
