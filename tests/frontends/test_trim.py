"""--slice and --ignore-padding edit the outputs alike for every command."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_same, normal, open_session, parse, run_in_process
from masked_models import ANY_SIZE, exposing, feeds, masked_model

import graphpass

QUICKLY = {"target": "portable", "measure": False}
FEED = feeds("ids", np.random.default_rng(0))["right"]


def projection():
    text = """g (float[b,s,4] x) => (float[b,s,6] y, float[b,s,6] z) {
      y = MatMul (x, w)
      z = Neg (y) }"""
    return parse(text, w=normal(4, 6))


@pytest.mark.parametrize(
    "indices",
    [":, -1:", ":,0", "..., 1:5:2", "1, ..., [4, -6]", ":, ::-1", "-1, 1, 2", ":, :, -2::-2"],
)
def test_a_slice_is_what_numpy_takes(indices):
    x, model = normal(2, 5, 4), projection()
    graphpass.optimize(model, "out.onnx", slices=f"y[{indices}]", check=False, library=False)
    y, z = open_session(model).run(None, {"x": x})
    wanted = y[1][:, [4, -6]] if "[" in indices else np.asarray(eval(f"y[{indices}]"))
    assert_same(open_session("out.onnx").run(["y", "z"], {"x": x}), [wanted, z])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y", "takes an output with indices"),
        ("y[:, n]", "takes an output with indices"),
        ("y[0][0]", "no output 'y\\[0\\]'|takes an output with indices"),
        ("y[::0]", "takes an output with indices"),
        ("y[1.5]", "takes an output with indices"),
        ("q[0]", "there is no output 'q'"),
        ("y[0, 0, 0, 0]", "has 3 axes"),
        ("y[..., 6]", "lies outside axis 2, which has the size 6"),
        ("y[..., 4:2]", "lies outside axis 2"),
    ],
)
def test_a_bad_slice_is_refused(text, message):
    with pytest.raises(graphpass.InputError, match=message):
        graphpass.optimize(projection(), "out.onnx", slices=[text])
    assert not Path("out.onnx").exists()


def test_an_old_opset_is_refused_with_a_way_out():
    model, x = projection(), normal(2, 5, 4)
    model.opset_import[0].version = 10
    with pytest.raises(graphpass.InputError, match="--target portable --opset 11 first"):
        graphpass.optimize(model, "out.onnx", slices="y[:, -1]", opset=11)
    graphpass.optimize(model, "newer.onnx", opset=11, check=False, **QUICKLY)
    graphpass.optimize("newer.onnx", "out.onnx", slices="y[:, -1]", check=False, **QUICKLY)
    whole, last = (open_session(each).run(["y"], {"x": x})[0] for each in (model, "out.onnx"))
    assert_same(last, whole[:, -1])


@pytest.mark.parametrize("dims", ["named", "static"])
def test_padded_positions_are_zeros_and_are_not_computed(dims):
    model, options = masked_model(head="tokens", dims=dims), {"drop-padding": ANY_SIZE}
    graphpass.optimize(
        model, "out.onnx", ignore_padding="mask", target="portable", options=options, check=False
    )
    y, hidden = open_session(exposing("out.onnx", "hidden_0")).run(None, FEED)
    assert_same(y, open_session(model).run(None, FEED)[0] * (FEED["mask"] != 0)[..., None])
    assert hidden.shape[:2] == (1, FEED["mask"].sum())


def test_features_are_not_taken_for_tokens_where_their_numbers_agree():
    text = """g (float[2,4,4] x, int64[2,4] mask) => (float[2,4] pooled, float[2,4] scores) {
      pooled = ReduceSum <keepdims = 0> (x, one)
      scores = ReduceSum <keepdims = 0> (x, two) }"""
    model = parse(text, one=np.array([1]), two=np.array([2]))
    graphpass.optimize(model, "out.onnx", ignore_padding="mask", check=False, library=False)
    feed = {"x": np.ones((2, 4, 4), np.float32), "mask": np.tril(np.ones((2, 4), np.int64))}
    pooled, scores = open_session("out.onnx").run(None, feed)
    assert (pooled == 4).all() and (scores == 4 * feed["mask"]).all()


def test_tokens_of_a_fixed_length_are_followed_from_a_fused_embedding():
    text = """g (int32[2,4] ids, int32[2,4] mask) => (float[2,4,6] y) {
      x, n = com.microsoft.EmbedLayerNormalization (ids, "", table, table, "", gain, gain)
      y = Neg (x) }"""
    model = parse(text, table=normal(8, 6), gain=normal(6))
    graphpass.optimize(model, "out.onnx", ignore_padding="mask", check=False, library=False)
    feed = {"ids": np.ones((2, 4), np.int32), "mask": np.tril(np.ones((2, 4), np.int32))}
    (whole,), (y,) = (open_session(each).run(None, feed) for each in (model, "out.onnx"))
    assert_same(y, whole * feed["mask"][..., None].astype(np.float32))


@pytest.mark.parametrize(
    ("head", "mask", "message"),
    [
        ("tokens", "masks", "no input 'masks'"),
        ("mean", "mask", "no output is known to have a value"),
    ],
)
def test_a_mask_that_marks_nothing_is_refused(head, mask, message):
    with pytest.raises(graphpass.InputError, match=message):
        graphpass.optimize(masked_model(head=head), "out.onnx", ignore_padding=mask)


def test_the_check_needs_the_same_flags_and_names_them():
    onnx.save(masked_model(head="tokens"), "m.onnx")
    flags = {"ignore_padding": "mask", "slices": ["y[..., 2:5]"]}
    assert graphpass.optimize("m.onnx", "out.onnx", **flags, **QUICKLY).check.passed
    assert graphpass.check("m.onnx", "out.onnx", **flags).passed
    report = graphpass.check("m.onnx", "out.onnx")
    assert report.verdict == graphpass.Verdict.MISMATCH
    assert "pass --ignore-padding mask --slice 'y[..., 2:5]'" in report.notes[-1]

    # The written model is not trimmed a second time, and stored outputs are trimmed to fit it.
    graphpass.save_golden("m.onnx", "golden", **flags)
    assert graphpass.check("out.onnx", golden="golden", **flags).passed
    whole = {"y": open_session("m.onnx").run(None, FEED)[0]}
    assert graphpass.check("out.onnx", inputs=FEED, expected=whole, **flags).passed


def test_a_config_file_trims_the_models_of_a_folder_that_fit():
    Path("models").mkdir()
    onnx.save(masked_model(head="tokens"), "models/encoder.onnx")
    onnx.save(masked_model(), "models/pooled.onnx")
    onnx.save(projection(), "models/head.onnx")
    Path("graphpass.toml").write_text('ignore-padding = "mask"\nslices = ["z[:, -1:]"]\n')
    assert run_in_process("optimize", "models", "--no-library", "--no-check").returncode == 0
    (y,) = open_session("models.opt/encoder.onnx").run(None, FEED)
    assert (y.any(-1) == FEED["mask"]).all()
    _, z = open_session("models.opt/head.onnx").run(None, {"x": normal(2, 5, 4)})
    assert z.shape == (2, 1, 6)
    done = run_in_process("optimize", "models", "--slice", "logits[0]")
    assert done.returncode == 2 and "no model in the folder has 'logits'" in done.err


def test_a_slice_is_known_again_however_it_is_spaced():
    graphpass.optimize(projection(), "once.onnx", slices="y[:,-1]", check=False, target="portable")
    graphpass.optimize("once.onnx", "twice.onnx", slices="y[:, -1]", check=False, target="portable")
    assert open_session("twice.onnx").run(["y"], {"x": normal(2, 5, 4)})[0].shape == (2, 6)


@pytest.mark.parametrize("dtype", ["int16", "uint64", "int8", "bool", "float16"])
def test_outputs_of_any_type_get_zeros_and_the_mask_may_be_one(dtype):
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    text = f"""g (int64[b,s] x, int64[b,s] mask) => ({dtype}[b,s] y, mask) {{
      y = Cast <to = {to}> (x) }}"""
    graphpass.optimize(
        parse(text), "out.onnx", ignore_padding="mask", check=False, target="portable"
    )
    y, _ = open_session("out.onnx").run(None, FEED)
    assert_same(y, (FEED["x"] * FEED["mask"]).astype(dtype))
