"""How the difference between two models grows through the graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphpass.graph.walk import dependencies
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.verify.compare.difference import error_of
from graphpass.verify.compare.results import form_problem
from graphpass.verify.dataflow import varying_values
from graphpass.verify.fragments import Cutter
from graphpass.verify.report import LayerError

_VALUES_AT_ONCE = 96
"""Each run keeps this many inner values of both models in memory."""


def error_growth(
    models: tuple[ir.Model, ir.Model], setups: tuple[SessionSetup, SessionSetup], feed: Feed
) -> tuple[LayerError, ...]:
    """Compare the floats that have one name in both models. The largest growth comes first."""
    cutters = [Cutter(model) for model in models]
    errors = _errors(cutters, varying_values(models[0].graph), setups, feed)
    inherited: dict[ir.Value, float] = {}
    layers = []
    for node in models[0].graph:
        before = max((inherited.get(value, 0.0) for value in dependencies(node)), default=0.0)
        for value in node.outputs:
            name = value.name or ""
            inherited[value] = error = errors.get(name, before)
            if name in errors:
                growth = error - before if error != before else 0.0  # Both may be infinite.
                layers.append(LayerError(**cutters[0].place(name), error=error, growth=growth))
    return tuple(sorted(layers, key=lambda layer: -layer.growth))


def _errors(
    cutters: list[Cutter], varying: set[ir.Value], setups: Sequence[SessionSetup], feed: Feed
) -> dict[str, float]:
    ours, theirs = cutters
    names = [
        name
        for name, value in ours.values.items()
        if name and value in varying and value.producer() is not None
        if name in theirs.values and theirs.values[name].producer() is not None
    ]
    errors = {}
    for start in range(0, len(names), _VALUES_AT_ONCE):
        batch = names[start : start + _VALUES_AT_ONCE]
        expected, actual = (
            cutter.fragment(batch, ()).run(setup, feed)
            for cutter, setup in zip(cutters, setups, strict=True)
        )
        for name, want in expected.items():
            is_float = isinstance(want, np.ndarray) and want.dtype.kind == "f"
            if is_float and form_problem(want, actual[name]) is None:
                errors[name] = error_of(want, actual[name])
    return errors
