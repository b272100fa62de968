"""`check --expected` compares a model with outputs that another framework saved."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import normal, parse
from helpers import run_in_process as run

import graphpass

X, W = normal(5, 8), normal(8, 3)
LOGITS = X.astype(np.float64) @ W
LABELS = LOGITS.argmax(1)


@pytest.fixture(autouse=True)
def files(in_own_folder):
    text = """g (float[n,8] x) => (logits, labels) {
        m = MatMul (x, w) logits = Identity (m) labels = ArgMax <axis = 1, keepdims = 0> (m) }"""
    onnx.save(parse(text, w=W), "m.onnx")
    np.savez("x.npz", x=X)


def check(*expected, inputs="x.npz"):
    flags = [flag for source in expected for flag in ("--expected", source)]
    return run("check", "m.onnx", *(["--inputs", inputs] if inputs else []), *flags, "--strict")


def save_test_data(folder, logits):
    Path(folder).mkdir(parents=True)
    for name, data in {"input_0": X, "output_0": logits.astype("f"), "output_1": LABELS}.items():
        onnx.save_tensor(onnx.numpy_helper.from_array(data), f"{folder}/{name}.pb")


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (1.001, 1)])
def test_every_form(factor, status):
    logits = LOGITS * factor
    np.savez("named.npz", labels=LABELS.astype(np.int32), logits=logits)
    np.savez("ordered.npz", logits, LABELS)
    np.savez("both.npz", x=X, logits=logits, labels=LABELS)
    Path("arrays").mkdir()
    for name, data in {"a": logits, "b": LABELS, "logits": logits, "labels": LABELS}.items():
        np.save(f"{name}.npy", data)
    for name, data in {"x": X, "logits": logits, "output_1": LABELS}.items():
        np.save(f"arrays/{name}.npy", data)
    save_test_data("data/test_data_set_0", LOGITS)
    save_test_data("data/test_data_set_1", logits)
    forms = [
        ["named.npz"],
        ["ordered.npz"],
        ["a.npy", "b.npy"],
        ["labels.npy", "logits.npy"],
        ["labels=b.npy", "logits=a.npy"],
        ["arrays"],
        ["data/test_data_set_1"],
        ["data/test_data_set_1/output_1.pb", "data/test_data_set_1/output_0.pb"],
    ]
    assert [check(*form).returncode for form in forms] == [status] * len(forms)
    for source in ("data", "arrays", "both.npz"):
        assert check(source, inputs=source).returncode == status
    assert check("data", inputs=None).returncode == status


def test_some_of_the_outputs():
    report = graphpass.check("m.onnx", inputs={"x": X}, expected={"logits": LOGITS})
    assert report.passed and "'labels' was not compared" in report.notes[0]


def test_the_kernels_are_compared_too():
    onnx.save(parse("g (float[n,8] x) => (y) { t = Tanh (x) y = Neg (t) }"), "t.onnx")
    output = graphpass.optimize("t.onnx", check=False).output
    np.savez("y.npz", any_name=-np.tanh(X))
    report = graphpass.check(output, inputs="x.npz", expected="y.npz")
    assert report.passed and {run.library for run in report.runs} == {False, True}


def test_another_shape_is_a_mismatch():
    np.savez("y.npz", logits=LOGITS.T)
    done = check("y.npz")
    assert done.returncode == 1 and "float32[5, 3] in place of float32[3, 5]" in done.out


def test_clear_errors():
    np.savez("typo.npz", logit=LOGITS, labels=LABELS)
    np.savez("y.npz", logits=LOGITS)
    for done, message in [
        (check("typo.npz"), "no output 'logit'. Did you mean 'logits'?"),
        (check("y.npz", "y.npz"), "--inputs holds 1 set and --expected 2"),
        (check("y.npz", inputs=None), "add --inputs"),
        (check("missing.npz"), "missing.npz: No such file"),
        (run("check", "m.onnx", "m.onnx", "--expected", "y.npz"), "give one model"),
    ]:
        assert done.returncode == 2 and message in done.err


def verdict_for(model="m.onnx", x=X, **expected):
    return graphpass.check(model, inputs={"x": x}, expected=expected).verdict


def test_outputs_that_were_saved_as_float16():
    expected = {"logits": LOGITS.astype(np.float16), "labels": LABELS}
    report = graphpass.check("m.onnx", inputs={"x": X}, expected=expected)
    assert report.verdict == "match"
    assert report.notes == ("'logits' was saved as float16, so a relative error of 0.004 passes",)
    assert verdict_for(logits=(LOGITS * 1.02).astype(np.float16)) == "mismatch"
    assert verdict_for(logits=LOGITS.astype(np.float16).astype(np.float32)) == "mismatch"


@pytest.mark.parametrize("narrow", [np.float16, np.float32])
def test_a_narrow_output_does_not_excuse_another(narrow):
    model = parse("g (double[n,8] x) => (y, z) { y = Mul (x, x) z = Neg (x) }")
    x = X.astype(np.float64)
    assert verdict_for(model, x, y=(x * x).astype(narrow), z=-x) == "match"
    assert verdict_for(model, x, y=(x * x).astype(narrow), z=-x * (1 + 1e-7)) == "mismatch"


def test_bfloat16_is_refused():
    bfloat16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    np.savez("y.npz", logits=LOGITS.astype(bfloat16))
    done = check("y.npz")
    assert done.returncode == 2 and "such as bfloat16. Convert it to float32" in done.err


def test_a_sequence_that_numpy_has_stacked():
    model = parse("g (float[n,8] x) => (seq(float) y) { t = Neg (x) y = SequenceConstruct (x, t) }")
    assert verdict_for(model, y=np.stack([X, -X])) == "match"
    assert verdict_for(model, y=np.stack([-X, X])) == "mismatch"
