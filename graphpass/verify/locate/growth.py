"""How the difference between two models grows through the graph."""

from __future__ import annotations

import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.graph.dataflow import varying_values
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.verify.compare.difference import error_of
from graphpass.verify.compare.results import form_problem
from graphpass.verify.fragments import Cutter
from graphpass.verify.report import LayerError

_VALUES_AT_ONCE = 96
"""Each run keeps this many inner values of both models in memory."""


def error_growth(
    models: tuple[ir.Model, ir.Model], setups: tuple[SessionSetup, SessionSetup], feed: Feed
) -> tuple[LayerError, ...]:
    """Compare the floats that have one name in both models. The largest growth comes first.

    Growth is measured on the reference's operands, so a node that only amplifies an error has none.
    """
    ours, theirs = map(Cutter, models)
    varying = varying_values(models[0].graph)
    names = [n for n in ours.cut_points if n in theirs.cut_points and ours.values[n] in varying]
    layers = []
    for start in range(0, len(names), _VALUES_AT_ONCE):
        batch = names[start : start + _VALUES_AT_ONCE]
        actual = theirs.fragment(batch, ()).run(setups[1], feed)
        steps = theirs.fragment(batch, set(names))
        inner = (name for name in steps.names if name in ours.cut_points)
        expected = ours.fragment(dict.fromkeys(inner), ()).run(setups[0], feed)
        try:
            stepped = steps.run(setups[1], feed | expected)
        except RunError:  # Another tool may give a name to a value of another shape.
            stepped = actual
        for name in batch:
            want, got = expected[name], (actual[name], stepped[name])
            if want.dtype.kind == "f" and not any(form_problem(want, each) for each in got):
                error, growth = (error_of(want, each) for each in got)
                layers.append(LayerError(**ours.place(name), error=error, growth=growth))
    return tuple(sorted(layers, key=lambda layer: -layer.growth))
