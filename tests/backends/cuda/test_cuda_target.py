"""`--target cuda` as a user meets it, with NVRTC and with no GPU."""

import re
import subprocess
import sys
from pathlib import Path

import cuda_host
import fake_cuda
import onnx
import pytest
from family_cases import cases_of
from helpers import SAMPLES, normal, op_counts, parse
from helpers import run_in_process as run

import graphpass
from graphpass.backends.cuda import nvrtc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")
CELL = SAMPLES / "lstm_cell.onnxtxt"
TANH = parse("g (float[n] x) => (y) { t = Tanh (x) y = Neg (t) }")


def test_one_library_has_code_for_every_gpu_and_runs_on_the_cpu():
    done = run("optimize", CELL, "-o", "out.onnx", "--target", "cuda", "--no-check")
    assert done.returncode == 0 and "CUDAExecutionProvider" in done.out
    assert "warning" not in done.err
    assert op_counts() == {"MatMul": 2, "group": 1}
    library = Path("out.so").read_bytes()
    assert set(re.findall(rb"-arch (sm_\d+)", library)) == {
        b"sm_75",
        b"sm_80",
        b"sm_90",
        b"sm_100",
        b"sm_120",
    }
    assert b".target sm_75" in library
    needs = subprocess.run(["ldd", "./out.so"], capture_output=True, text=True, check=True)
    assert "cuda" not in needs.stdout
    done = run("check", CELL, "out.onnx", "--strict")
    assert done.returncode == 0 and "with and without the library" in done.out


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", ["LSTM cell", "residual and layer norm"])
def test_no_registers_are_spilled(name, dtype):
    (case,) = (case for case in cases_of("cuda") if case.name == name)
    *_, lowered = graphpass.dump(case.model(dtype), target="cuda")
    log = nvrtc.compile_one(lowered.c_source(), "sm_90").log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


def test_the_check_needs_a_gpu(monkeypatch):
    fake_cuda.use(monkeypatch, log="")
    done = run("optimize", CELL, "-o", "out.onnx", "--target", "cuda")
    assert done.returncode == 2 and "onnxruntime-gpu" in done.err and "driver 580" in done.err
    assert not list(Path().glob("out.*"))


def test_what_is_missing_or_unknown_is_named(monkeypatch):
    arguments = {"target": "cuda", "check": False}
    with pytest.raises(graphpass.InputError, match=r"'sm90'\. Did you mean 'sm_90'"):
        graphpass.optimize(TANH, "out.onnx", arch="sm90", **arguments)
    product = parse("g (float[n,128] x) => (y) { y = MatMul (x, w) }", w=normal(128, 128))
    with pytest.raises(graphpass.InputError, match="has no matmul kernels"):
        graphpass.optimize(product, "out.onnx", passes="pack-matmul,fuse,lower", **arguments)
    nvrtc._nvrtc.cache_clear()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(graphpass.InputError, match=r"graphpass\[cuda\]"):
        graphpass.optimize(TANH, "out.onnx", **arguments)


def test_a_library_for_the_cpu_has_none_of_its_names():
    names = set()
    for target in ("cpu", "cuda"):
        graphpass.optimize(TANH, "out.onnx", target=target, library=False, check=False)
        names.add(onnx.load("out.onnx").functions[0].name)
    assert len(names) == 2


@pytest.mark.parametrize("fault", ["", "#define tanhf(x) sinf(x)\n"])
def test_both_halves_of_the_library_are_checked(on_host, monkeypatch, fault):
    if cuda_host.ON_GPU:
        pytest.skip("it is about the stand-in")
    fake_cuda.use(monkeypatch)
    monkeypatch.setattr(
        nvrtc,
        "compile_all",
        lambda sources, names: cuda_host.compile_all([fault + s for s in sources], names),
    )
    if fault:
        with pytest.raises(
            graphpass.MismatchError, match=r"(?s)library, on CUDA.*The kernel fused_"
        ):
            graphpass.optimize(TANH, "out.onnx", target="cuda")
        return
    result = graphpass.optimize(TANH, "out.onnx", target="cuda")
    modes = {(run.library, run.provider) for run in result.check.runs}
    assert result.check.passed and modes == {(False, "cuda"), (True, "cuda"), (True, "cpu")}
    assert list(result.check.placements[-1].gpu) == [onnx.load("out.onnx").functions[0].name]
    assert result.latency.provider == "cuda" and result.latency.with_library


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_cuda_session_leaves_out_a_library_for_the_cpu():
    result = graphpass.optimize(TANH, "out.onnx", check=False)
    with pytest.warns(UserWarning, match="out.so has kernels for the CPU only"):
        session = graphpass.session(result.output, providers=["CUDAExecutionProvider"])
    assert session.run(None, {"x": normal(3)})[0].shape == (3,)
