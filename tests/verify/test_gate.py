"""Exit 0 from check means that what ships was run and agreed, and every report says the same."""

import json
import platform
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from helpers import normal, parse
from helpers import run_in_process as run

import graphpass
from graphpass.libraries.seal import is_damaged

TEXT = "g (float[n,8] x) => (y) { t = Tanh (x) y = Neg (t) }"
REPORTS = ["--json", "r.json", "--junit", "r.xml", "--markdown", "r.md"]


def gate(*arguments):
    done = run("check", *arguments, *REPORTS)
    done.report, passed = json.loads(Path("r.json").read_text()), done.returncode == 0
    assert done.report["passed"] == passed
    assert (ElementTree.parse("r.xml").find(".//failure") is None) == passed
    title = Path("r.md").read_text().splitlines()[0]
    assert title.endswith(("accepted", ": match")) == passed
    return done


@pytest.fixture
def library():
    onnx.save(parse(TEXT), "m.onnx")
    return graphpass.optimize("m.onnx", check=False).library


def flip_a_byte(library):
    code = bytearray(library.read_bytes())
    code[len(code) // 2] ^= 1
    library.write_bytes(code)


def from_another_model(library):
    other = graphpass.optimize(parse(TEXT.replace("Neg", "Abs")), "other.onnx", check=False)
    other.library.replace(library)


HARMS = {
    "there is no": Path.unlink,
    "is stale": from_another_model,
    "is not a library of graphpass": lambda library: library.write_text("version git-lfs"),
}
if platform.system() == "Linux":
    HARMS["is damaged"] = flip_a_byte
    HARMS["cut short"] = lambda library: library.write_bytes(library.read_bytes()[:-200])


@pytest.mark.parametrize("cause", HARMS)
def test_a_library_that_cannot_run_fails(library, cause):
    models = ["m.onnx", "m.opt.onnx"]
    assert gate(*models).returncode == 0
    HARMS[cause](library)
    for arguments in (models, [*models, "--no-strict"], models[1:], models[::-1]):
        done = gate(*arguments, "--trust-library")
        assert done.returncode == 2 and done.report["verdict"] == "unchecked"
        assert cause in done.out and "--no-library" in done.out
    assert gate(*models, "--no-library").returncode == 0
    with pytest.warns(UserWarning, match=cause):
        graphpass.session("m.opt.onnx", trust_library=True)


def test_a_library_has_to_be_trusted(library, monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHPASS_CACHE_DIR", str(tmp_path / "of-a-fresh-machine"))
    done = gate("m.onnx", "m.opt.onnx")
    assert done.returncode == 2 and done.report["left_out"] == ["m.opt.so"]
    assert "--trust-library" in done.out and not graphpass.check("m.onnx", "m.opt.onnx").passed
    assert gate("m.onnx", "m.opt.onnx", "--trust-library").returncode == 0


def test_a_model_in_memory_has_no_library_to_run(library):
    assert graphpass.check("m.onnx", onnx.load("m.opt.onnx")).verdict == "unchecked"
    assert graphpass.check("m.onnx", onnx.load("m.opt.onnx"), library=False).passed


@pytest.mark.skipif(platform.system() != "Linux", reason="only ELF files are sealed")
def test_a_library_without_its_seal_is_whole(library):
    code = library.read_bytes()
    assert not is_damaged(code[: code.rindex(b"graphpass sha256")])
    assert is_damaged(code[: code.rindex(b"graphpass sha256") - 1]) and is_damaged(code[:20])


def test_optimize_does_not_claim_to_have_run_kernels_for_another_cpu(monkeypatch):
    monkeypatch.setattr("graphpass.driver.compilation.why_not_runnable", lambda path: "is foreign")
    result = graphpass.optimize(parse(TEXT), "out.onnx")
    assert "library" not in result.check.summary() and "built but not run" in result.notes[0]
    assert result.library and result.latency.with_library is None
    with pytest.raises(graphpass.InputError, match="is foreign"):
        graphpass.optimize(parse(TEXT), "strict.onnx", strict=True)


def test_inconclusive_fails_unless_it_is_accepted():
    for name, op in (("a.onnx", "Relu (n)"), ("b.onnx", "Sub (n, n)")):
        onnx.save(parse(f"g (float[n,8] x) => (y) {{ a = Abs (x) n = Neg (a) y = {op} }}"), name)
    done = gate("a.onnx", "b.onnx")
    assert done.returncode == 2 and "--no-strict" in done.err
    assert gate("a.onnx", "b.onnx", "--no-strict").returncode == 0
    assert graphpass.check("a.onnx", "b.onnx", strict=False).passed


def test_the_report_names_what_loosened_it():
    onnx.save(parse(TEXT), "m.onnx")
    Path("graphpass.toml").write_text("max-error = 0.25\n")
    done = gate("m.onnx", "m.onnx", "--atol", "y=0.5")
    assert done.report["config"] == "graphpass.toml"
    for text in (done.out, Path("r.xml").read_text(), Path("r.md").read_text()):
        assert "graphpass.toml" in text and "--atol y=0.5 --max-error 0.25" in text


@pytest.mark.parametrize("factor", [-1, 0])
def test_noise_does_not_excuse_a_result_that_is_wrong_as_a_whole(factor):
    layers = " ".join(
        f"q{n}, s{n}, z{n} = DynamicQuantizeLinear (h{n}) m{n} = MatMulInteger (q{n}, w, z{n}) "
        f"c{n} = Cast <to = 1> (m{n}) d{n} = Mul (c{n}, s{n}) e{n} = Mul (d{n}, k) "
        f"h{n + 1} = Tanh (e{n})"
        for n in range(12)
    )
    weights = {"w": (normal(128, 128) * 40).clip(-127, 127).astype("i1"), "k": np.float32(1 / 250)}
    onnx.save(parse(f"g (float[n,128] h0) => (h12) {{ {layers} }}", **weights), "m.onnx")
    feed = {"h0": normal(512, 128)}
    (right,) = graphpass.session("m.onnx").run(None, feed)
    report = graphpass.check("m.onnx", inputs=feed, expected={"h12": factor * right})
    assert report.verdict == "mismatch" and report.failure.outputs[0].beyond_noise


def test_a_sampled_output_is_not_held_to_a_stored_one():
    text = """g (float[4,8] x, float scale) => (mean, z) { mean = Neg (x)
        e = RandomNormalLike (mean) s = Mul (e, scale) z = Add (mean, s) }"""
    x, noisy = normal(4, 8), normal(4, 8, seed=1)

    def check(scale, **expected):
        feed = {"x": x, "scale": np.array(scale, "f")}
        return graphpass.check(parse(text), inputs=feed, expected=expected)

    report = check(1, mean=-x, z=noisy)
    assert report.passed and "'z' was not compared, as a random op" in report.notes[0]
    assert check(1, mean=x, z=noisy).verdict == check(0, mean=-x, z=noisy).verdict == "mismatch"
    assert check(1, z=noisy).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("key", "labels"), [("int64", "int64s = [7, 2, 5]"), ("string", 'strings = ["b", "c", "a"]')]
)
def test_a_matrix_stands_for_the_maps_of_a_zipmap(key, labels):
    model = parse(f"""<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
        g (float[n,3] x) => (seq(map({key}, float)) y) {{
        y = ai.onnx.ml.ZipMap <classlabels_{labels}> (x) }}""")
    x = normal(6, 3)
    assert graphpass.check(model, inputs={"x": x}, expected={"y": x.astype(float)}).passed
    assert not graphpass.check(model, inputs={"x": x}, expected={"y": x[:, ::-1]}).passed


@pytest.mark.parametrize(
    ("inputs", "call"),
    [
        (
            "float[1,?,4] q, float[1,?,4] k, float[1,?,4] v, float[1,2,3,5] bias",
            'y = com.microsoft.MultiHeadAttention <num_heads = 2> (q, k, v, "", "", bias)',
        ),
        (
            "float[?,2,?,8] q, float[?,2,?,8] k, float[?,2,?,8] v, bool[6,9] seen",
            "y = Attention (q, k, v, seen)",
        ),
        (
            """float[b,s,128] q, float[b,s,64] k, float[b,s,64] v, float[b,2,p,32] pk,
            float[b,2,p,32] pv, int32[b] last, int32 total""",
            """y, nk, nv = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
            (q, k, v, pk, pv, last, total)""",
        ),
    ],
)
def test_fused_attention_matches(inputs, call):
    model = parse(f"g ({inputs}) => (y) {{ {call} }}", 23)
    assert graphpass.optimize(model, "out.onnx", measure=False).check.verdict == "match"


def test_a_fused_norm_of_whole_numbers_matches():
    call = "y = com.microsoft.SkipLayerNormalization (x, skip, gain)"
    model = parse(f"g (float[2,3,32] x, float[2,3,32] skip) => (y) {{ {call} }}", gain=normal(32))
    for seed in range(4):
        assert graphpass.optimize(model, "out.onnx", measure=False, seed=seed).check.passed


def test_options_from_a_session_get_the_kernels_again(library):
    options = graphpass.session("m.opt.onnx").get_session_options()
    options.enable_profiling = True
    for _ in range(2):
        session = graphpass.session("m.opt.onnx", options=options, require_kernels=True)
    session.run(None, {"x": normal(2, 8)})
    assert '"Tanh"' not in Path(session.end_profiling()).read_text()
