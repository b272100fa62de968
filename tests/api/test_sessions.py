"""Sessions with any number of libraries, and what is said where the kernels would not run."""

import os
import shutil
import warnings
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
from helpers import assert_same, normal, open_session, parse
from helpers import run_in_process as run
from kernel_runs import kernels_run

import graphpass
from graphpass.backends.cpu import isa, toolchain

FEED = {"x": normal(3, 64)}


def optimized(name, op="Tanh", **options):
    model = parse(
        f"g (float[n,64] x) => (float[n,64] y) {{ a = {op} (x) b = Mul (a, x) y = Sub (b, a) }}"
    )
    onnx.save(model, f"{name}.source.onnx")
    graphpass.optimize(model, f"{name}.onnx", check=False, **options)
    return open_session(model).run(None, FEED)


def test_libraries_share_one_set_of_options_without_graphpass():
    expected = {"a": optimized("a"), "b": optimized("b", "Sigmoid"), "twin": optimized("twin")}
    options = ort.SessionOptions()
    for name in [*expected, "a"]:
        options.register_custom_ops_library(f"./{name}.so")
    for name, results in expected.items():
        assert_same(ort.InferenceSession(f"{name}.onnx", options).run(None, FEED), results)
        assert kernels_run(f"{name}.onnx", options, FEED)


def test_optimizing_to_the_same_path_again_gives_the_new_kernels():
    options = ort.SessionOptions()
    for op in ("Tanh", "Sigmoid", "Tanh"):
        expected = optimized("a", op)
        assert graphpass.session_options("a.onnx", options=options) is options
        assert kernels_run("a.onnx", options, FEED)
        assert_same(graphpass.session("a.onnx", options=options).run(None, FEED), expected)


def make_stale():
    optimized("b", "Sigmoid")
    shutil.copyfile("b.so", "a.so")


def make_foreign():
    with Path("a.so").open("ab") as file:
        file.write(b"\0")


def make_for_another_cpu():
    if toolchain.host_arch() != isa.AVX2:
        pytest.skip("it takes an x86-64 without AVX-512")
    optimized("a", arch="avx512")


LOSSES = {
    "has no library": lambda: Path("a.so").unlink(),
    "is stale": make_stale,
    "not built by this user": make_foreign,
    "no kernels for this CPU": make_for_another_cpu,
    "has libraries for windows-x64": lambda: Path("a.so").rename("a.windows-x64.dll"),
}


@pytest.mark.parametrize("reason", LOSSES)
def test_no_loss_of_the_kernels_is_silent(reason):
    expected = optimized("a")
    LOSSES[reason]()
    for function in (graphpass.session, graphpass.session_options):
        with pytest.raises(graphpass.InputError, match=reason):
            function("a.onnx", require_kernels=True)
    with pytest.warns(UserWarning, match=reason) as caught:
        assert_same(graphpass.session("a.onnx").run(None, FEED), expected)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        graphpass.session("a.onnx", require_kernels=False)
    assert not graphpass.check("a.source.onnx", "a.onnx").passed
    done = run("check", "a.source.onnx", "a.onnx", "--require-kernels")
    assert done.returncode == 2 and reason in " ".join(done.err.split())


def test_a_model_without_groups_loses_nothing():
    optimized("a", target="portable")
    with warnings.catch_warnings(action="error"):
        graphpass.session("a.onnx")
    with pytest.raises(graphpass.InputError, match="has no kernels"):
        graphpass.session("a.onnx", require_kernels=True)


def test_a_library_from_elsewhere_loads_when_it_is_trusted():
    optimized("a")
    make_foreign()
    assert kernels_run("a.onnx", graphpass.session_options("a.onnx", trust_library=True), FEED)


def test_the_cache_drops_what_was_used_least_recently(monkeypatch):
    monkeypatch.setenv("GRAPHPASS_CACHE_DIR", str(Path("cache").absolute()))
    optimized("a")
    folder = Path("cache/kernels-1")
    used = set(folder.iterdir())
    (folder / "unused").write_bytes(bytes(10**6 - 1000))
    for path in folder.iterdir():
        os.utime(path, (1, 1) if path in used else (2, 2))
    monkeypatch.setenv("GRAPHPASS_CACHE_MB", "1")
    optimized("a")
    assert not (folder / "unused").exists()
    assert Path("a.so").read_bytes() in [path.read_bytes() for path in folder.iterdir()]

    monkeypatch.setenv("GRAPHPASS_CACHE_MB", "0")
    optimized("b", "Sigmoid")
    assert sum(path.stat().st_size for path in folder.iterdir()) == 0
    assert kernels_run("a.onnx", graphpass.session_options("a.onnx"), FEED)

    monkeypatch.setenv("GRAPHPASS_CACHE_MB", "1 GB")
    with pytest.raises(graphpass.InputError, match="GRAPHPASS_CACHE_MB"):
        optimized("b")
