"""A gauge measures an inner value while the model runs, also inside branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphpass.driver import resolve
from graphpass.driver.compilation import Compilation
from graphpass.driver.scratch import new_folder
from graphpass.errors import InternalError, RunError
from graphpass.formats.load import load_model
from graphpass.formats.save import save_model
from graphpass.graph.builder import Builder
from graphpass.graph.constants import Array
from graphpass.graph.names import Names
from graphpass.graph.scope import Scope
from graphpass.graph.walk import subgraphs
from graphpass.ops.standard import standard_op
from graphpass.verify.feeds import Case
from graphpass.verify.model_under_test import ModelUnderTest

_NOT_RUN = -1.0
_VECTOR = ir.TensorType(ir.DataType.FLOAT)


@dataclass(frozen=True, eq=False)
class Gauge:
    length: int
    build: Callable[[Builder], ir.Value]
    """Builds a vector of so many floats, of which none is negative."""


Gauges = Mapping[ir.Node, Sequence[Gauge]]
"""Each is built right after its node, so that a value is freed as early as it would have been."""


def read_gauges(
    job: Compilation, model: ir.Model, gauges: Gauges, cases: Sequence[Case]
) -> dict[Gauge, Array]:
    """Return the largest readings of each gauge that has run. The model is changed."""
    order, readings = _add(Scope(model.graph, model.opset_imports, False, Names(model)), gauges)
    model.graph.outputs.append(readings)
    with on_cpu(job, "the model with gauges", saved(job, model)) as subject:
        try:
            runs = [subject.run(case.feed)[readings.name or ""] for case in cases]
        except RunError as error:
            raise InternalError(f"the model that measures inner values fails: {error}") from error
    parts = np.split(np.max(runs, axis=0), np.cumsum([gauge.length for gauge in order], dtype=int))
    return {gauge: own for gauge, own in zip(order, parts, strict=False) if own[0] != _NOT_RUN}


def saved(job: Compilation, model: ir.Model) -> Path:
    return save_model(model, new_folder(job.scratch) / "probe.onnx", external=True)[-1]


def on_cpu(job: Compilation, label: str, path: Path) -> ModelUnderTest:
    setup = resolve.reference_setup(job.settings, path)
    return ModelUnderTest(label, setup, load_model(path), job.scratch)


def build_after(scope: Scope, node: ir.Node, build: Callable[[Builder], ir.Value]) -> ir.Value:
    builder = Builder(scope)
    result = build(builder)
    scope.graph.remove(builder.created)
    scope.graph.insert_after(node, builder.created)
    return result


def _add(scope: Scope, gauges: Gauges) -> tuple[list[Gauge], ir.Value]:
    """Return the gauges in a graph, and one vector with all their readings."""
    builder, order = Builder(scope), list[Gauge]()
    pieces = [_not_run(builder, 0)]
    for node in list(scope.graph):
        for gauge in gauges.get(node, ()):
            order.append(gauge)
            pieces.append(build_after(scope, node, gauge.build))
        if standard_op(node) in ("If", "Loop"):
            inner, readings = _add_to_bodies(scope, node, gauges)
            order += inner
            pieces.append(readings)
    readings = builder.concat(pieces, 0)
    readings.type = _VECTOR
    return order, readings


def _add_to_bodies(scope: Scope, node: ir.Node, gauges: Gauges) -> tuple[list[Gauge], ir.Value]:
    """Each body gives a vector for them all, which is never empty. A loop stacks its turns."""
    scopes = [replace(scope, graph=body) for body in subgraphs(node)]
    found = [_add(inner, gauges) for inner in scopes]
    lengths = [sum(gauge.length for gauge in own) for own, _ in found]
    for index, inner in enumerate(scopes):
        builder = Builder(inner)
        before, after = sum(lengths[:index]), sum(lengths[index + 1 :]) + 1
        pieces = [_not_run(builder, before), found[index][1], _not_run(builder, after)]
        inner.graph.outputs.append(builder.concat(pieces, 0))
        inner.graph.outputs[-1].type = _VECTOR
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name = scope.names.fresh("gauges")
    builder, total = Builder(scope), sum(lengths)
    flat = [builder.reshape(node.outputs[-1], [-1]), _not_run(builder, total + 1)]
    turns = builder.reshape(builder.concat(flat, 0), [-1, total + 1])
    largest = builder.slice(builder.reduce("Max", turns, [0]), 0, 0, total)
    return [gauge for own, _ in found for gauge in own], largest


def _not_run(builder: Builder, count: int) -> ir.Value:
    return builder.constant(np.full(count, _NOT_RUN, np.float32))
