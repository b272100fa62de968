"""Whatever is wrong with a model, the cause is named and nothing is written."""

import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import onnx
import pytest
from helpers import SAMPLES, normal, parse
from helpers import run_in_process as run
from warm_python import python

import graphpass

MLP = (SAMPLES / "mlp.onnx").read_bytes()


def serialized(text, **options):
    return parse(text, **options).SerializeToString()


def with_weight(**fields):
    model = parse("g (float[2] x) => (y) { y = Add (x, w) }")
    model.graph.initializer.add(name="w", data_type=1, **fields)
    return model.SerializeToString()


def stored_in(location):
    entry = onnx.StringStringEntryProto(key="location", value=location)
    return with_weight(dims=[2], data_location=1, external_data=[entry])


def nested(depth):
    body = "y0 = Neg (x)"
    for n in range(depth):
        other = f"else_branch = e () => (e{n}) {{ e{n} = Abs (x) }}"
        body = f"y{n + 1} = If <then_branch = t () => (y{n}) {{ {body} }}, {other}> (c)"
    return serialized(f"g (float[2] x, bool c) => (y{depth}) {{ {body} }}")


def calls(bodies):
    header = '<domain: "f", opset_import: ["": 20, "f": 1]>'
    functions = (f"{header} f{n} (x) => (y) {{ {body} }}" for n, body in enumerate(bodies))
    main = '<ir_version: 10, opset_import: ["": 20, "f": 1]> g (float[2] x) => (y) { y = f.f0 (x) }'
    return serialized("\n".join([main, *functions]))


TENFOLD = "a0 = Neg (x) {} y = Neg (a10)"
BOMB = [
    TENFOLD.format(" ".join(f"a{i + 1} = f.f{n + 1} (a{i})" for i in range(10))) for n in range(9)
]
CASES = {
    "the file is empty": b"",
    "truncated": MLP[: len(MLP) // 2],
    "another format": bytes(range(256)),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "HTML": b"\n<!DOCTYPE html>\n<html><body>Not found</body></html>",
    "a pickle": pickle.dumps({"weight": [1.0]}, protocol=2),
    ".ort format": b"\x14\x00\x00\x00ORTM" + bytes(40),
    "a cycle": serialized("g (float[2] x) => (y) { a = Add (x, y) y = Neg (a) }"),
    "never defined": serialized("g (float[2] x) => (y) { y = Neg (z) }"),
    "lacks an input": serialized("g (float[2] x) => (y) { y = Sum (x, , x) }"),
    "opset 99 is newer": serialized("g (float[2] x) => (y) { y = Neg (x) }", opset=99),
    "'absent.bin' is missing": stored_in("absent.bin"),
    "'short.bin' is truncated": stored_in("short.bin"),
    "lies outside": stored_in("../secret.bin"),
    "outside the model's": stored_in("/etc/hostname"),
    "links out": stored_in("link.bin"),
    "impossible shape": with_weight(dims=[2**30, 2**30]),
    "does not hold": with_weight(dims=[2**32], float_data=[1]),
    "does not fit its shape": with_weight(dims=[2], raw_data=bytes(2**17)),
    "nested over 24": nested(26),
    "calls itself": calls(["y = f.f1 (x)", "y = f.f0 (x)"]),
    "over 1,000,000 nodes": calls([*BOMB, "y = Neg (x)"]),
}


@pytest.mark.parametrize("cause", CASES)
def test_the_cause_is_named(cause):
    folder = Path("models")
    folder.mkdir()
    Path("secret.bin").write_bytes(bytes(8))
    (folder / "short.bin").write_bytes(bytes(5))
    (folder / "link.bin").symlink_to("../secret.bin")
    (folder / "bad.onnx").write_bytes(CASES[cause])
    for command in (["optimize", "--no-check"], ["check", folder / "bad.onnx"]):
        done = run(*command, folder / "bad.onnx")
        assert done.returncode == 2 and cause in done.err and "bad.onnx" in done.err
        assert len(done.err.splitlines()) == 1
    assert sorted(os.listdir(folder)) == ["bad.onnx", "link.bin", "short.bin"]


def test_a_checkpoint_a_folder_and_a_missing_file():
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    for name, cause in (
        ("model.pt", "PyTorch"),
        (".git", "has no model"),
        ("none.onnx", "No such file"),
    ):
        done = run("optimize", name)
        assert done.returncode == 2 and cause in done.err


def test_unsorted_nodes_are_optimized():
    model = parse("g (float[n] x) => (y) { y = Tanh (b) b = Exp (a) a = Neg (x) }")
    assert graphpass.optimize(model, "out.onnx", measure=False).groups == 1


HUGE = {
    "value": "g () => (y) <int64[2] s = {1000000, 1000000}> { y = ConstantOfShape (s) }",
    "input": "g (float[100000,100000] x) => (y) { y = Neg (x) }",
}


@pytest.mark.parametrize("kind", HUGE)
def test_huge_tensors_are_neither_folded_nor_generated(kind):
    onnx.save(parse(HUGE[kind]), "model.onnx")
    capped = f"""import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2_000_000 * 1024,) * 2)
sys.executable = {sys.executable!r}  # A worker that is a child inherits the limit.
from graphpass.cli.main import main
main()"""
    command = [python(), "-c", capped, "optimize", "model.onnx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "UNCHECKED" in done.stderr
    assert Path("model.opt.onnx").stat().st_size < 1000


def test_an_endless_loop_is_given_up(monkeypatch):
    monkeypatch.setattr("graphpass.limits.MAX_GENERATED_SECONDS", 0.2)
    model = parse("""g (float[2] x) => (y) <bool yes = {1}> {
        y = Loop <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
            d = Identity (c) w = Neg (v)
        }> ("", yes, x) }""")
    assert "still running" in graphpass.optimize(model, "out.onnx").check.summary()


def test_names_are_only_ever_text():
    name = '*/ #error "x" \x1b[31m [bold]<b>|`$(touch pwned)`/../é\n'
    model = parse("g (float[n] x) => (y) { a = Exp (x) y = Mul (a, w) }", w=normal(1))
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    model.graph.output[0].name = model.graph.node[1].output[0] = model.graph.node[1].name = name * 2
    onnx.save(model, "model.onnx")
    optimized = run("optimize", "model.onnx", "--remarks")
    dumped = run("dump", "model.onnx", "--passes", "--c", "kernels.c", "--diff")
    checked = run("check", "model.onnx", "model.opt.onnx", "--markdown", "report.md")
    for done in (optimized, dumped, checked):
        assert done.returncode == 0 and "[bold]" in done.out and "\x1b" not in done.out + done.err
    assert "pwned" not in Path("kernels.c").read_text() and not Path("pwned").exists()
    assert b"pwned" not in Path("model.opt.so").read_bytes()
