"""Optimizing many small models with one kernel library, as compiling is what takes the time."""

from pathlib import Path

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
TARGETS = {name: target_for(name) for name in ("cpu", "portable")}


class Batch:
    def __init__(self):
        self.kernels = {}

    def optimize(self, proto, target="cpu", passes=None, options=None):
        loaded = model_from_proto(type(proto).FromString(proto.SerializeToString()), None, "model")
        context = Context(loaded, TARGETS[target])
        text = context.target.pipeline if passes is None else passes
        run_pipeline(context, Catalog().pipeline(text, options=options))
        self.kernels |= context.kernels
        return to_proto(context.model)

    def library(self):
        """Each has a name of its own, because a process never loads one path twice."""
        if not self.kernels:
            return None
        path = Path(f"batch-{len(list(Path().glob('batch-*.so')))}.so")
        TARGETS["cpu"].backend.build(self.kernels, path)
        return path
