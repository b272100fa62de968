"""Random transformers keep their results on every batch, and skip what they can."""

from dataclasses import asdict

import numpy as np
import pytest
from helpers import assert_same, open_session
from masked_models import ANY_SIZE, STATIC, draw_form, exposing, feeds, masked_model
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import graphpass

REFUSALS = (errors.Fail, errors.InvalidArgument, errors.RuntimeException)


def rows_to_compute(form, mask):
    """Return how many rows of a batch the first layer needs, which is padded on one side."""
    is_left = not mask[:, 0].all()
    if form.fill == "mild" or form.mixer not in ("none", "masked conv"):
        return mask.size
    if form.head in ("raw mean", "tokens", "first" if is_left else "last"):
        return mask.size
    # An unguarded query that sees no key gives NaN, which reaches all of its sequence.
    has_blind_queries = form.pattern == "window" or (form.pattern == "causal" and is_left)
    gives_nan = form.fill == "inf" and form.attention != "guarded"
    return mask.size if has_blind_queries and gives_nan else mask.sum()


@pytest.mark.parametrize(
    "seed", [*range(40), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(40, 400))]
)
def test_the_results_stay_and_the_work_goes(seed):
    random = np.random.default_rng(seed)
    form = draw_form(random)
    model = masked_model(**asdict(form))
    options = {"drop-padding": ANY_SIZE}
    graphpass.optimize(
        model, "out.onnx", check=False, target="portable", drop_padding=True, options=options
    )
    original, optimized = open_session(model), open_session(exposing("out.onnx", "hidden_0"))
    for name, feed in feeds(form.source, random).items():
        if form.dims == "static" and {feed["x"].shape[:2], feed["mask"].shape} != {STATIC}:
            continue
        try:
            wanted = original.run(None, feed)
        except REFUSALS:
            assert name.startswith(("no ", "one ")), name
            continue
        *results, hidden = optimized.run(None, feed)
        assert_same(results, wanted)
        if name in ("right", "left"):
            assert hidden.size // hidden.shape[-1] == rows_to_compute(form, feed["mask"])
