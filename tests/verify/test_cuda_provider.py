"""The check and the timing on CUDA, against a fake of the provider."""

import json
import re
import shlex
from pathlib import Path

import fake_cuda
import numpy as np
import onnx
import pytest
from fake_cuda import failure
from helpers import ROOT, normal, parse
from helpers import run_in_process as run

import graphpass

TANH = "g (float[n,8] x) => (y) { t = Tanh (x) y = Mul (t, x) }"
CUDA = ("--provider", "cuda")
ILLEGAL_ACCESS = failure(700, "an illegal memory access was encountered")


@pytest.fixture
def fake(monkeypatch):
    return lambda **habits: fake_cuda.use(monkeypatch, **habits)


def saved(text, name="model.onnx", **more):
    onnx.save(parse(text, **more), name)
    return name


def test_the_report_says_which_nodes_ran_where(fake):
    calls = fake(devices=3)
    model = saved("g (float[4,4] x) => (y) { t = Tanh (x) [volume] y = Det (t) }")
    done = run("check", model, *CUDA, "--device", 2, "--json", "r.json", "--markdown", "r.md")
    assert done.returncode == 0, done.err
    for text in (done.out, Path("r.md").read_text()):
        assert "model.onnx ran 1 of 2 nodes on the GPU. On the CPU: 1 Det" in text
    report = json.loads(Path("r.json").read_text())
    assert report["placements"][0]["cpu"] == {"Det": ["volume"]}
    assert {run["provider"] for run in report["runs"]} == {"cuda"}
    assert all(call[2] == {"device_id": "2", "use_tf32": "0"} for call in calls("open"))


def test_a_model_with_no_node_on_the_gpu_is_refused(fake):
    fake()
    model = saved("g (float[4,4] x) => (y) { y = Det (x) }")
    for command in ("check", "optimize", "bench"):
        done = run(command, model, *CUDA)
        assert done.returncode == 2 and "ran 0 of 1 nodes on the GPU" in done.err
    assert not Path("model.opt.onnx").exists()


NODE = "Non-zero status code returned while running Tanh node. Name:'' Status Message: "


@pytest.mark.parametrize(
    ("moment", "message", "cause"),
    [
        ("running", NODE + failure(2, "out of memory"), "the GPU is out of memory"),
        (
            "running",
            NODE + "Failed to allocate memory for requested buffer of size 9",
            "the GPU is out of",
        ),
        (
            "running",
            NODE + "cuDNN is unavailable for CUDA Execution Provider: ",
            "cuDNN is missing",
        ),
        ("opening", failure(2, "out of memory"), "the GPU is out of memory"),
        ("opening", failure(35, "CUDA driver version is insufficient"), "driver 580 or later"),
        ("opening", failure(100, "no CUDA-capable device is detected"), "finds no GPU"),
    ],
    ids=range(6),
)
def test_a_fault_of_the_machine_is_no_mismatch(fake, moment, message, cause):
    fake(on="Tanh", **{moment: message})
    for command in ("check", "optimize", "bench"):
        done = run(command, saved(TANH), *CUDA)
        assert done.returncode == 2 and cause in done.err, done.err
        assert "uninstall" not in done.err and "hostname" not in done.err


def test_a_device_that_does_not_exist(fake):
    fake()
    done = run("check", saved(TANH), *CUDA, "--device", 1)
    assert done.returncode == 2 and "there is no such GPU" in done.err


@pytest.mark.parametrize("moment", ["opening", "running"])
def test_an_illegal_access_is_the_fault_of_the_model_and_spoils_no_other(fake, moment):
    calls = fake(on="Sin", **{moment: ILLEGAL_ACCESS})
    text = "g (float[2] x) => (y) { y = Sin (x) }"
    report = graphpass.check(parse(text), provider="cuda", inputs={"x": normal(2)})
    assert report.verdict == "mismatch" and "illegal memory access" in report.summary()
    assert graphpass.check(parse(TANH), provider="cuda").passed
    assert len({call[1] for call in calls("open")}) > 1


def test_a_provider_that_does_not_load_gives_its_reason_and_the_driver(fake):
    reason = "libcublasLt.so.13: cannot open shared object file: No such file or directory"
    fake(
        log="\x1b[1;31m2026-01-01 [E:onnxruntime:Default, provider_bridge_ort.cc:2483 Create] "
        f"[ONNXRuntimeError] : 1 : FAIL : Failed to load library cuda.so with error: {reason}\n"
    )
    done = run("check", saved(TANH), *CUDA)
    assert done.returncode == 2 and reason in done.err and "driver 580 or later" in done.err


def chain_of_matmuls(gain=1.0):
    steps = " ".join(f"x{n + 1} = MatMul (x{n}, w{n})" for n in range(7))
    weights = {f"w{n}": normal(256, 256, seed=n) / 16 for n in range(7)}
    weights["w3"] *= np.float32(gain)
    text = f"g (float[256,256] x0) => (x7, apart) {{ {steps} apart = Tanh (x0) }}"
    return parse(text, **weights)


def test_noise_is_measured_in_tf32(fake):
    fake()
    feed, right, wrong = {"x0": normal(256, 256, seed=9)}, chain_of_matmuls(), chain_of_matmuls(1.1)
    graphpass.save_golden(right, "golden.npz", inputs=feed)
    for truth, arguments in [([right], {"inputs": feed}), ([], {"golden": "golden.npz"})]:
        report = graphpass.check(*truth, right, provider="cuda", tf32=True, **arguments)
        product, apart = report.runs[0].outputs
        assert report.passed and 1e-3 < product.max_rel < product.tolerance
        assert product.noise > product.max_rel / 2 and apart.tolerance < 1e-4
        report = graphpass.check(*truth, wrong, provider="cuda", tf32=True, **arguments)
        assert report.verdict == "mismatch"


DROPOUT = """g (float[n,64] x) => (y, mask) <float ratio = {0.25}, bool training = {1}> {
    y, mask = Dropout (x, ratio, training) }"""


def test_dropout_draws_alike_on_both_providers(fake):
    fake()
    model, feed = parse(DROPOUT), {"x": np.ones((64, 64), "f")}
    assert graphpass.check(model, provider="cuda").passed
    assert not graphpass.check(model, parse(DROPOUT.replace("0.25", "0.3")), provider="cuda").passed
    graphpass.save_golden(model, "golden.npz", inputs=feed)
    assert graphpass.check(model, golden="golden.npz", provider="cuda").passed
    _, _, y, mask = dict(np.load("golden.npz")).values()
    assert 0.72 < mask.mean() < 0.78
    np.testing.assert_allclose(y, mask / 0.75, 1e-6)


def test_a_golden_file_with_the_seeded_dropout_of_version_2(fake):
    fake()
    model, golden = parse(DROPOUT), ROOT / "tests/data/released/golden-2-dropout.npz"
    assert graphpass.check(model, golden=golden).passed
    with pytest.raises(graphpass.InputError, match="Save the golden file again"):
        graphpass.check(model, golden=golden, provider="cuda")


BFLOAT16 = """g (float[4,4] x) => (y) {
    narrow = Cast <to = 16> (x) product = MatMul (narrow, narrow) y = Cast <to = 1> (product) }"""


def test_a_model_that_only_cuda_runs_is_its_own_reference_there(fake):
    fake(bfloat16=True)
    model = saved(BFLOAT16)
    done = run("optimize", model, *CUDA, "--strict")
    assert done.returncode == 0 and "the reference ran on CUDA" in done.err
    other = saved(
        BFLOAT16.replace("(narrow, narrow)", "(narrow, flipped)").replace(
            "product =", "flipped = Transpose (narrow) product ="
        ),
        "other.onnx",
    )
    assert run("check", model, other, *CUDA).returncode == 1
    assert "nothing to compare with" in run("check", model, *CUDA).err
    done = run("check", model, other)
    assert done.returncode == 2 and "--provider cuda" in done.err and "--inputs" not in done.err


def test_the_provider_is_probed_even_if_the_model_never_reaches_it(fake):
    fake(log="")
    done = run("optimize", saved(BFLOAT16), *CUDA)
    assert done.returncode == 2 and "did not start its CUDA provider" in done.err
    assert run("optimize", "model.onnx", *CUDA, "--no-check").returncode == 0


def test_bench_keeps_the_data_on_the_device_and_shows_no_launch_times(fake):
    calls = fake(devices=2)
    np.savez("x.npz", x=normal(2, 8))
    done = run("bench", saved(TANH), *CUDA, "--device", 1, "--seconds", 0, "--inputs", "x.npz")
    assert "data on the GPU" in done.out and "by op" not in done.out and "launches" in done.err
    assert len(calls("run")) == 1  # This is the probe.
    assert {tuple(call) for call in calls("bind")} == {("bind", "cuda", 1)}
    listed = saved("g (float[n,8] x) => (y) { t = Tanh (x) y = SequenceConstruct (t) }")
    assert "with copies from and to the host" in run("bench", listed, *CUDA, "--seconds", 0).out


def test_a_library_for_the_cpu_stays_out_of_cuda_sessions(fake):
    calls = fake()
    result = graphpass.optimize(saved(TANH), target="cpu", provider="cuda")
    modes = {(run.library, run.provider) for run in result.check.runs}
    assert result.check.passed and modes == {(False, "cuda"), (True, "cpu")}
    assert result.latency.with_library is None and "kernels for the CPU only" in result.notes[0]
    assert "CPU only" in graphpass.check("model.onnx", result.output, provider="cuda").notes[0]
    with pytest.warns(UserWarning, match="CPU only"):
        small, large = graphpass.bench([result.output], provider="cuda", seconds=0)
    assert not small.library and not large.library and {call[3] for call in calls("open")} == {0}


def test_a_difference_that_the_original_has_too_is_not_blamed_on_a_pass(fake, monkeypatch):
    fake(wrong={"Tanh": "Sigmoid"}, devices=2)
    done = run("optimize", saved(TANH), *CUDA, "--device", 1, "--reproducer", "small")
    assert done.returncode == 1 and "the original differs on CUDA too" in done.err
    assert "at fault" not in done.err
    monkeypatch.chdir("small")
    _, *command = shlex.split(re.search("`(graphpass check.*)`", done.err)[1])
    again = run(*command)
    assert command[-4:] == ["--provider", "cuda", "--device", "1"]
    assert again.returncode == 1 and "the original differs on CUDA too" in again.err
    right = saved("g (float[2] x) => (y) { y = Sin (x) }")
    wrong = saved("g (float[2] x) => (y) { y = Cos (x) }", "wrong.onnx")
    assert "CUDA too" not in run("check", right, wrong, *CUDA).err
