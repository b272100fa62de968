import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import SAMPLES, assert_same, normal, op_counts, open_session, parse, run_cli
from helpers import run_in_process as run

import graphpass
from graphpass.runtime.profiles import profile
from graphpass.runtime.setup import SessionSetup


@pytest.mark.parametrize(
    "name", ["lstm.onnx", "mlp.onnx", "transformer_block.onnx", "lstm_cell.onnxtxt"]
)
def test_samples(name):
    done = run("optimize", SAMPLES / name, "-o", "out.onnx", "--json", "report.json", "--strict")
    assert done.returncode == 0, done.err
    for line in ("groups", "size", "with and without the library", "latency", "graphpass.session("):
        assert line in done.out
    report = json.loads(Path("report.json").read_text())
    assert (report["schema"], report["check"]["verdict"]) == (1, "match")
    assert sorted(os.listdir()) == [".git", "out.onnx", "out.so", "report.json"]


def test_an_lstm_cell_is_two_matmuls_and_one_group():
    graphpass.optimize(SAMPLES / "lstm_cell.onnxtxt", "out.onnx", check=False)
    counts = op_counts()
    assert (counts["MatMul"], counts["group"]) == (2, 1)
    assert set(counts) <= {"MatMul", "group", "Transpose"}


def test_an_unrolled_lstm_has_one_input_matmul_and_its_kernels_run():
    result = graphpass.optimize(SAMPLES / "lstm.onnx", "out.onnx", check=False)
    feed = {"x": normal(32, 1, 128), "h0": normal(1, 128), "c0": normal(1, 128)}
    ran = profile(SessionSetup(result.output, (result.library,), optimized=True), feed, runs=1)
    kinds = [name.partition("_")[0] for name, (nodes, _) in ran.items() for _ in range(nodes)]
    assert sorted(kind for kind in kinds if kind != "Reshape") == ["matmul", "recurrence"]


def test_expands_show_only_where_they_are_asked_for():
    cell = SAMPLES / "lstm_cell.onnxtxt"
    for passes, has_expands in (("decompose,batchmm,fuse,insert-expands", True), (None, False)):
        graphpass.optimize(cell, "out.onnx", passes=passes, check=False)
        (group,) = onnx.load("out.onnx").functions
        assert ("Expand" in {node.op_type for node in group.node}) == has_expands


def test_two_processes_write_the_same_bytes(tmp_path):
    for name in ("a", "b"):
        env = os.environ | {"PYTHONHASHSEED": str(ord(name))}
        env |= {"GRAPHPASS_CACHE_DIR": str(tmp_path / "fresh")} if name == "b" else {}
        run_cli(
            "optimize",
            SAMPLES / "transformer_block.onnx",
            "-o",
            f"{name}.onnx",
            "--no-check",
            env=env,
        )
    for suffix in ("onnx", "so"):
        assert Path(f"a.{suffix}").read_bytes() == Path(f"b.{suffix}").read_bytes()


def test_without_a_compiler_the_model_is_still_written(monkeypatch):
    graphpass.optimize(SAMPLES / "mlp.onnx", "out.onnx", check=False)
    monkeypatch.setenv("CC", "no-such-compiler")
    done = run("optimize", SAMPLES / "mlp.onnx", "-o", "out.onnx")
    assert done.returncode == 0 and "no-such-compiler" in done.err and "ziglang" in done.err
    assert Path("out.onnx").exists() and not Path("out.so").exists()


def test_several_instruction_sets_in_one_library():
    if os.uname().machine != "x86_64":
        pytest.skip("the other instruction sets are those of x86-64")
    result = graphpass.optimize(
        SAMPLES / "mlp.onnx", "out.onnx", arch="avx2,avx512,baseline", measure=False
    )
    assert result.check.passed and result.arch == "avx512,avx2,baseline"
    listing = subprocess.run(["objdump", "-d", "out.so"], capture_output=True, text=True).stdout
    assert all(f"%{kind}mm" in listing for kind in "xyz") and "vfmadd231ps" in listing


def test_an_unknown_op_passes_through_unchecked():
    model = parse("""<ir_version: 10, opset_import: ["": 20, "mine": 1]>
        g (float[4] x) => (float[4] y) { a = Identity (x) y = mine.Magic <level = 3> (a) }""")
    onnx.save(model, "model.onnx")
    done = run("optimize", "model.onnx")
    assert done.returncode == 0 and "UNCHECKED" in done.err
    (node,) = onnx.load("model.opt.onnx").graph.node
    assert (node.op_type, node.input, node.attribute[0].i) == ("Magic", ["x"], 3)
    assert run("optimize", "model.onnx", "--strict", "-o", "strict.onnx").returncode == 2
    assert not Path("strict.onnx").exists()


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["--passes", "fuze"], "Did you mean 'fuse'?"),
        (["--skip", "batchm"], "Did you mean 'batchmm'?"),
        (["--passes", "batchmm{min_sde=2}"], "Did you mean 'min_side'?"),
        (["--passes", "batchmm{min_side=x}"], "a whole number"),
        (["--passes", "fuse{"], "cannot read the pipeline"),
        (["--arch", "avx3"], "Did you mean 'avx2'?"),
        (["--shape", "x=1x2x3"], "has 2 axes"),
        (["--dim", "bach=1"], "Did you mean 'batch'?"),
        (["--outputs", "logit"], "Did you mean 'logits'?"),
        (["--opset", "99"], "cannot convert opset 20 to 99"),
        (["--tune", "--target", "portable"], "can be tuned"),
    ],
)
def test_wrong_options(arguments, hint):
    done = run("optimize", SAMPLES / "mlp.onnx", "-o", "out.onnx", *arguments)
    assert done.returncode == 2 and hint in done.err
    assert os.listdir() == [".git"]


def test_tuning_keeps_the_faster_alternative(monkeypatch):
    def is_faster(self, new, old, feeds):
        ops = {node.op_type.partition("_")[0] for node in onnx.load(new.model).graph.node}
        return "attention" not in ops and {"matmul", "fused"} <= ops

    model = SAMPLES / "transformer_block.onnx"
    assert graphpass.optimize(
        SAMPLES / "mlp.onnx", "out.onnx", tune=True, measure=False
    ).check.passed
    monkeypatch.setattr("graphpass.driver.tune.Tuner._is_faster", is_faster)
    result = graphpass.optimize(model, "out.onnx", tune=True, measure=False)
    assert result.notes == ("tuning chose skipping attention",) and result.check.passed
    assert "attention" not in [record.name for record in result.passes]


def test_session_gives_the_results_of_the_original():
    graphpass.optimize(SAMPLES / "mlp.onnx", "out.onnx", check=False)
    feed = {"x": normal(5, 64).astype(np.float32)}
    expected = open_session(SAMPLES / "mlp.onnx").run(None, feed)
    assert_same(graphpass.session("out.onnx").run(None, feed), expected)
