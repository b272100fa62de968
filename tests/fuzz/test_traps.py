"""Small models on which optimizers go wrong. Each .json file says why, and holds the feeds."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import assert_same, open_session, optimize_and_compare
from packaging.version import Version
from soundness import assert_facts_hold

import graphpass

TRAPS = sorted((Path(__file__).parent.parent / "data" / "traps").glob("*.onnxtxt"))
# Older versions refuse such a MatMul in the original too.
REFUSES_EMPTY_BATCHES = Version(onnxruntime.__version__) < Version("1.32")
pytestmark = pytest.mark.parametrize("path", TRAPS, ids=lambda path: path.stem)


def load(path):
    feeds = json.loads(path.with_suffix(".json").read_text("utf-8"))["feeds"]
    model = onnx.parser.parse_model(path.read_text("utf-8"))
    arrays = [
        {name: np.array(t["data"], t["dtype"]).reshape(t["shape"]) for name, t in feed.items()}
        for feed in feeds
    ]
    if path.stem == "mm_shared_mixed_ranks" and REFUSES_EMPTY_BATCHES:
        arrays = [feed for feed in arrays if all(data.size for data in feed.values())]
    return model, arrays


def interface(model, has_weights_as_inputs):
    weights = {t.name for t in model.graph.initializer} if has_weights_as_inputs else set()
    values = [value for value in model.graph.input if value.name not in weights]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return [(v.name, v.type) for v in (*values, *model.graph.output)], metadata


@pytest.mark.parametrize(
    "options",
    [{}, {"target": "portable"}, {"options": {"batchmm": {"min_side": 2, "min_tree": 2}}}],
    ids=["cpu", "portable", "eager-batchmm"],
)
def test_holds(path, options):
    model, feeds = load(path)
    result = optimize_and_compare(model, feeds, **options)
    optimized = onnx.load("out.onnx")
    onnx.checker.check_model(optimized)
    assert interface(optimized, False) == interface(model, model.ir_version < 4)
    assert result.bytes_after <= max(4 * model.ByteSize(), model.ByteSize() + 2**20)


def test_the_explicit_form_runs(path):
    model, feeds = load(path)
    optimize_and_compare(model, feeds, passes="decompose,batchmm,fuse,insert-expands")


def test_shape_facts_hold(path):
    assert_facts_hold(*load(path))


def test_survives_text(path):
    model, feeds = load(path)
    graphpass.optimize(model, "direct.onnx", passes="", check=False)
    graphpass.optimize(model, "model.onnxtxt", passes="", check=False)
    graphpass.optimize("model.onnxtxt", "back.onnx", passes="", check=False)
    for feed in feeds:
        assert_same(open_session("back.onnx").run(None, feed), open_session(model).run(None, feed))
    back, direct = onnx.load("back.onnx"), onnx.load("direct.onnx")
    for loaded in (back, direct):
        loaded.graph.initializer.sort(key=lambda tensor: tensor.name)
    assert onnx.printer.to_text(back) == onnx.printer.to_text(direct)
