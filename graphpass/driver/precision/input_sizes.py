"""How large each feature of a layer's input is on real data.

A feature that is an outlier multiplies the error of its weights. Rounding to bytes leaves less
error if some of that feature's scale moves to them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from graphpass.driver.compilation import Compilation
from graphpass.driver.precision.gauges import Gauge, read_gauges
from graphpass.graph.builder import Builder
from graphpass.graph.constants import Array
from graphpass.graph.walk import operand
from graphpass.ops.standard import attribute
from graphpass.passes.base import Context
from graphpass.passes.precision import MarkLayers
from graphpass.pipeline.manager import run_pipeline
from graphpass.verify.feeds import Case


def measure_input_sizes(
    job: Compilation, marker: MarkLayers, cases: Sequence[Case]
) -> dict[str, Array]:
    """Return the Euclidean length of each feature, by the key of each layer that has run."""
    job.settings.progress("measuring the inputs of each layer")
    context, actions = Context(job.source.load(), job.target), [e.action for e in job.pipeline]
    run_pipeline(context, job.pipeline[: actions.index(marker)])
    gauges, keys = {}, {}
    for key, layer in marker.layers(context, job.settings.precision).items():
        for _, (node, *_) in layer.sites if layer.forms and layer.channels else ():
            rank = context.facts[operand(node, 0)].rank or 0
            if node.op_type != "Gather" and rank > 1:
                gauge = Gauge(layer.channels, partial(_lengths, node, rank))
                gauges[node], keys[gauge] = [gauge], key
    readings = read_gauges(job, context.model, gauges, cases)
    return {keys[gauge]: own for gauge, own in readings.items() if np.isfinite(own).all()}


def _lengths(node: ir.Node, rank: int, builder: Builder) -> ir.Value:
    features = 1 if node.op_type.startswith("Conv") else rank - 1 - attribute(node, "transA", 0)
    others = [axis for axis in range(rank) if axis != features]
    return builder.reduce("L2", operand(node, 0), others)
