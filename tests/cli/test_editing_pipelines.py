"""Changing a pipeline without spelling it out, and what is asked of a plugin."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import SAMPLES, normal, parse
from helpers import run_in_process as run

import graphpass

MODEL = parse("g (float[n,8] x) => (float[n,8] y) { a = Mul (x, x) y = Tanh (a) }")


class Idle(graphpass.Pass):
    def run(self, context):
        context.count("looks")


def names_of(**options):
    return [stage.record.name for stage in graphpass.dump(MODEL, **options) if stage.record]


def test_passes_go_before_and_after_the_first_run_of_another():
    options = {"before": "fuse=cse,dce", "after": ["simplify=idle", "simplify=fold"]}
    names = names_of(passes="simplify,fuse,simplify,custom", plugins=[{"idle": Idle}], **options)
    assert names == ["simplify", "idle", "fold", "cse", "dce", "fuse", "simplify"]
    default = names_of()
    assert names_of(after=f"{default[-1]}=cse") == [*default, "cse"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--before fues=cse", "the pipeline has no pass 'fues'"),
        ("--after fuse", "PASS=LIST"),
        ("--after fuse=nothing", "no pass named 'nothing'"),
        ("--set min_side=2", "PASS.OPTION=VALUE"),
        ("--set batchmm.min_side=few", "takes a whole number"),
    ],
)
def test_bad_edits(flags, message):
    onnx.save(MODEL, "m.onnx")
    done = run("dump", "m.onnx", "--summary", *flags.split())
    assert done.returncode == 2 and message in done.err


def test_one_option_is_set_beside_those_of_the_config_file():
    text = "g (float[n,128] x) => (p, q) { p = MatMul (x, a) q = MatMul (x, b) }"
    onnx.save(parse(text, a=normal(128, 128), b=normal(128, 128, seed=1)), "m.onnx")
    flags = "dump m.onnx --passes batchmm --remarks".split()
    assert "4 or more, of up to 16 rows, and min_side forces it" in run(*flags).out
    assert "Split" in run(*flags, "--set", "batchmm.min_side=2").out
    Path("graphpass.toml").write_text("[options.batchmm]\nmin_side = 2")
    assert "Split" in run(*flags, "--set", "batchmm.min_tree=9").out
    assert "Split" not in run(*flags, "--set", "batchmm.min_side=3").out


def test_a_plugin_that_would_never_run_is_an_error():
    plugins = [{"idle": Idle, "other": type("Other", (Idle,), {})}]
    with pytest.raises(graphpass.InputError, match="idle would never run"):
        names_of(passes="simplify", plugins=plugins)
    with pytest.raises(graphpass.InputError, match="other would never run"):
        names_of(passes="idle", plugins=plugins, options={"other": {}})
    assert names_of(passes="idle", plugins=plugins) == ["idle"]
    assert names_of(passes="dce", plugins=plugins, skip="idle") == ["dce"]


@pytest.mark.parametrize(
    ("number", "problem"), [(0.5, "mixes float and double"), (True, "take bool")]
)
def test_a_plugin_that_mixes_types_is_named(number, problem):
    class Halve(graphpass.Pass):
        def run(self, context):
            graph = context.model.graph
            constant = ir.node("Constant", [], {"value": ir.tensor(np.array(number))})
            graph.insert_before(product := graph[0], constant)
            product.replace_input_with(1, constant.outputs[0])

    with pytest.raises(graphpass.InputError, match=f"halve broke the graph: the Mul .*{problem}"):
        names_of(passes="halve", plugins=[{"halve": Halve}])


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda node: setattr(node, "op_type", "Nope"), "has no Nope"),
        (lambda node: setattr(node, "domain", "ours"), "does not import the domain 'ours'"),
        (lambda node: node.attributes.add(ir.AttrInt64("odd", 1)), "the attribute 'odd'"),
        (lambda node: sys.exit(0), "failed: SystemExit"),
    ],
)
def test_a_plugin_that_goes_wrong_is_named(edit, problem):
    class Wrong(graphpass.Pass):
        def run(self, context):
            edit(context.model.graph[0])

    with pytest.raises(graphpass.InputError, match=f"the custom pass wrong .*{problem}"):
        names_of(passes="wrong", plugins=[{"wrong": Wrong}])


def test_a_key_for_plugins_stops_only_the_commands_that_take_them():
    onnx.save(MODEL, "m.onnx")
    Path("graphpass.toml").write_text('plugins = ["p.py"]')
    assert run("check", "m.onnx", "m.onnx").returncode == 0
    assert "has to be named" in run("dump", "m.onnx").err


def test_a_cut_takes_a_shape():
    *_, stage = graphpass.dump(MODEL, passes="", start_at="a", shapes={"a": [2, 8]})
    assert "(float[2,8] a) => (float[2,8] y)" in stage.text()


def test_a_dim_keeps_its_name_from_pass_to_pass():
    text = """g (float[n] x, float[a,b] z, int64[2] s) => (float[?,?] y) {
        dead = NonZero (x) u = Reshape (z, s) t = Transpose (u) y = Erf (t) }"""
    before, after = (set(s.text().splitlines()) for s in graphpass.dump(parse(text), passes="dce"))
    assert len(before - after) == 1 and after < before


@pytest.mark.parametrize(
    ("speedups", "status"), [([1, 0.5, 2], 0), ([1, 2, 1.2], 1), ([1, None], 2), ([1], 2)]
)
def test_a_least_speed_up_is_a_gate(monkeypatch, speedups, status):
    onnx.save(MODEL, "m.onnx")
    timed = graphpass.bench(["m.onnx"], inputs={"x": normal(2, 8)}, seconds=0, by_op=False)[0]
    results = [replace(timed, speedup=each) for each in speedups]
    monkeypatch.setattr(graphpass, "bench", lambda *models, **keywords: results)
    assert run("bench", "m.onnx", "--min-speedup", "1.5").returncode == status


def test_a_least_speed_up_needs_the_library():
    graphpass.optimize(SAMPLES / "mlp.onnx", "out.onnx", check=False).library.unlink()
    done = run("bench", SAMPLES / "mlp.onnx", "out.onnx", "--seconds", 0, "--min-speedup", 0.01)
    assert done.returncode == 2 and "out.so" in done.err
