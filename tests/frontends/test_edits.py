"""The options that change a model's interface, and the ways of storing its weights."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import (
    SAMPLES,
    assert_same,
    normal,
    op_counts,
    open_session,
    optimize_and_compare,
    parse,
)

import graphpass

MLP = SAMPLES / "mlp.onnx"


def portable(model, **options):
    result = graphpass.optimize(model, "out.onnx", target="portable", measure=False, **options)
    assert result.check.passed
    return onnx.load("out.onnx")


def declared(values):
    return {
        value.name: [d.dim_param or d.dim_value or None for d in value.type.tensor_type.shape.dim]
        for value in values
    }


def test_pinned_dims_reach_the_outputs():
    assert declared(portable(MLP, dims={"batch": 3}).graph.output) == {"probabilities": [3, 10]}


@pytest.mark.parametrize("rows", [5, "n"])
def test_a_fixed_size_can_be_overridden(rows):
    model = parse("g (float[1,4] x) => (float[1,4] y) <float[1,4] t> { t = Neg (x) y = Exp (t) }")
    graph = portable(model, shapes={"x": [rows, 4]}).graph
    assert declared(graph.input) == {"x": [rows, 4]}
    assert declared(graph.output)["y"][0] != 1
    assert_same(open_session("out.onnx").run(None, {"x": normal(5, 4)}), [np.exp(-normal(5, 4))])


def test_cutting_at_both_ends():
    graph = portable(MLP, start_at="active", outputs=["logits,normal"]).graph
    assert declared(graph.input) == {"active": ["batch", 128]}
    assert list(declared(graph.output)) == ["logits", "normal"]
    assert "w1" not in [tensor.name for tensor in graph.initializer]
    with pytest.raises(graphpass.InputError, match="no output depends on 'logits'"):
        portable(MLP, start_at="logits", outputs="wide")


def test_defaults_are_constants_only_on_request():
    model = parse("g (float[2] x, float[2] w) => (y) { n = Neg (w) y = Add (x, n) }", w=normal(2))
    assert list(declared(portable(model).graph.input)) == ["x", "w"] and op_counts()["Neg"] == 1
    assert list(declared(portable(model, freeze_initializers=True).graph.input)) == ["x"]
    assert op_counts() == {"Add": 1}


@pytest.mark.parametrize(
    ("body", "options", "has_note"),
    [
        ("y = MatMul (x, w)", {}, True),
        ("t = Neg (w) y = Add (x, t)", {}, True),
        ("y = MatMul (x, w)", {"freeze_initializers": True}, False),
        ("y = Add (x, w)", {}, False),
    ],
)
def test_a_note_says_where_freezing_would_help(body, options, has_note):
    model = parse(f"g (float[2,2] x, float[2,2] w) => (y) {{ {body} }}", w=normal(2, 2))
    notes = graphpass.optimize(model, "out.onnx", check=False, library=False, **options).notes
    assert any("--freeze-initializers" in note for note in notes) == has_note


def test_dim_names_are_trusted_only_on_request():
    model = parse(
        "g (float[n] x, float[n] z) => (y) { s = Shape (z) e = Expand (x, s) y = Neg (e) }"
    )
    portable(model)
    assert op_counts()["Expand"] == 1
    portable(model, trust_dim_names=True)
    assert op_counts() == {"Neg": 1}


@pytest.mark.parametrize(("old", "new"), [(11, 21), (18, 17)])
def test_converting_the_opset(old, new):
    text = (
        "g (float[n,2,300] x) => (float[n,2,300] y) { a = Mul (x, w) y = Softmax <axis = 1> (a) }"
    )
    model = parse(text, opset=old, w=normal(2, 300))
    model.metadata_props.add(key="author", value="us")
    converted = portable(model, opset=new)
    assert (
        converted.opset_import[0].version == new
        and converted.metadata_props == model.metadata_props
    )
    assert declared(converted.graph.output) == declared(model.graph.output)


def test_a_transposed_copy_of_a_weight_is_tied():
    text = "g (int64[n] ids) => (y) { rows = Gather (table, ids) y = MatMul (rows, head) }"
    table, feeds = normal(700, 64), [{"ids": np.array([3, 699, -1, 16, -700])}]
    for target in ("portable", "cpu"):
        result = optimize_and_compare(parse(text, table=table, head=table.T), feeds, target=target)
        assert result.bytes_after < 0.6 * result.bytes_before
    almost = table.T.copy()
    almost[-1, -1] += 1
    result = optimize_and_compare(parse(text, table=table, head=almost), feeds, target="portable")
    assert result.bytes_after > 0.99 * result.bytes_before


def layers(count, width):
    body = " ".join(f"t{n} = Transpose (w{n}) x{n + 1} = MatMul (x{n}, t{n})" for n in range(count))
    weights = {f"w{n}": normal(width, width, seed=n) / width**0.5 for n in range(count)}
    return parse(f"g (float[b,{width}] x0) => (x{count}) {{ {body} }}", **weights)


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize("external", [False, True])
def test_weights_pass_through_memory_one_at_a_time(external, target):
    onnx.save(layers(24, 512), "model.onnx", save_as_external_data=external, location="data")
    graphpass.optimize(MLP, "warm.onnx", check=False)
    tracemalloc.start()
    result = graphpass.optimize("model.onnx", target=target, check=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.bytes_before / 3
    assert Path("model.opt.onnx.data").exists() == external
    assert graphpass.check("model.onnx", "model.opt.onnx").passed


def test_external_data_by_choice_and_by_need(monkeypatch):
    onnx.save(layers(2, 256), "model.onnx")
    split = graphpass.optimize("model.onnx", "split.onnx", external_data=True, passes="")
    whole = graphpass.optimize("split.onnx", "whole.onnx", external_data=False, passes="")
    assert (split.data, whole.data) == (Path("split.onnx.data"), None)
    assert onnx.load("whole.onnx").graph.initializer == onnx.load("model.onnx").graph.initializer
    assert Path("split.onnx").stat().st_size < 2000 and not Path("whole.onnx.data").exists()
    monkeypatch.setattr("graphpass.formats.save._MAX_INLINE_BYTES", 1000)
    assert graphpass.optimize("model.onnx", "large.onnx", measure=False).check.passed
    assert Path("large.onnx.data").exists()
    with pytest.raises(graphpass.InputError, match="as one file"):
        graphpass.optimize("model.onnx", "large.onnx", external_data=False)


def test_a_hugging_face_cache_loads():
    snapshot, blobs = Path("snapshots/abc/onnx"), Path("blobs")
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    onnx.save(layers(2, 256), "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for name, blob in (("model.onnx", "1f"), ("model.onnx_data", "2e")):
        Path(name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert graphpass.optimize(snapshot / "model.onnx", "out.onnx", measure=False).check.passed
    assert sorted(os.listdir(blobs)) == ["1f", "2e"]
