"""The sweep's cases are sound, and the table of thresholds fits the code. Nothing is timed."""

import functools
import importlib
import re

import numpy as np
import onnx
import pytest
import thresholds
from layer_cases import KINDS, MAX_SECONDS, sweep
from trials import MAX_ERROR, Form, error_of

from graphpass.backends.cpu import build

swept = functools.cache(sweep)


def names_of(cases):
    return [case.name for case in cases]


def test_a_seed_fixes_the_cases():
    assert len(set(names_of(swept(0)))) == len(swept(0)) >= 240
    assert names_of(sweep()) == names_of(swept(0))
    assert set(names_of(sweep(count=50))) < set(names_of(swept(0)))
    assert len(set(names_of(swept(1))) & set(names_of(swept(0)))) < 20
    assert max(case.net.seconds for case in swept(0)) <= MAX_SECONDS


@pytest.mark.parametrize("seed", range(3))
def test_every_sweep_reaches_the_ends_of_the_sizes(seed):
    names = "\n".join(names_of(swept(seed)))
    ends = [
        *(rf"^{kind}-\d+x\d+x{side}x" for kind in ("dense", "depthwise") for side in (1, 640)),
        r"^attention-.*-q4096-",
        r"^decoding-.*-k32768-",
        *(rf"^matmul-(\d+x)?{rows}x\d+-" for rows in (1, 4096)),
        *(rf"^rows-\d+x\d+x{length}-" for length in (2, 5000)),
    ]
    assert [end for end in ends if not re.search(end, names, re.MULTILINE)] == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_gives_valid_and_repeatable_models(kind):
    cases = sorted((c for c in swept(0) if c.kind == kind), key=lambda case: case.net.seconds)
    for case in cases[:2]:
        model, feed = case.net.model(), case.net.feed()
        onnx.checker.check_model(model, full_check=True)
        assert model == case.net.model()
        np.testing.assert_equal(feed, case.net.feed())
        results = Form(model.SerializeToString()).open(threads=1).run(None, feed)
        assert [result.shape for result in results] == case.net.output_shapes
        assert all(np.isfinite(result).all() and result.any() for result in results)


@pytest.mark.parametrize("wrong", [[1.0, 2.01], [1.0, np.nan], [[1.0, 2.0]]])
def test_a_wrong_result_is_noticed(wrong):
    assert error_of([np.array(wrong)], [np.array([1.0, 2.0])]) > MAX_ERROR


def current(threshold):
    if threshold.is_in_c:
        return (build._CSRC / threshold.home).read_text()
    return getattr(importlib.import_module(f"graphpass.{threshold.home}"), threshold.name)


def test_every_threshold_exists_and_has_cases(monkeypatch):
    monkeypatch.setattr(thresholds, "sweep", swept)
    trials = thresholds.all_trials(seed=0)
    for threshold in thresholds.THRESHOLDS:
        before = current(threshold)
        with thresholds.scaled(threshold, 2.0):
            assert current(threshold) != before, threshold.name
        assert current(threshold) == before, threshold.name
        assert thresholds.decided_by(threshold, trials, count=1), threshold.name


def test_every_definition_of_a_constant_is_scaled():
    source = "enum { GP_A = 1 << 4, GP_AB = 2 };\nenum { GP_A = 3 /* why */ };"
    assert thresholds.scaled_source(source, "GP_A", 0.5) == (
        "enum { GP_A = (1 << 4) * 1 / 2, GP_AB = 2 };\nenum { GP_A = (3) * 1 / 2 /* why */ };"
    )
