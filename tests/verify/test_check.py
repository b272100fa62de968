import io
import json
import pickle
from pathlib import Path
from xml.etree import ElementTree

import faults
import numpy as np
import onnx
import pytest
from helpers import ROOT, SAMPLES, normal, parse
from helpers import run_in_process as run

import graphpass
from graphpass.backends.cpu.toolchain import find_compiler
from graphpass.runtime import sessions
from graphpass.runtime.engine import Engine
from graphpass.runtime.setup import SessionSetup

MLP = SAMPLES / "mlp.onnx"
PRODUCTS = {
    "fp32": "product = MatMul (centred, w)",
    "int8": """q, step, origin = DynamicQuantizeLinear (centred)
        wide = MatMulInteger (q, bytes, origin)
        real = Cast <to = 1> (wide) steps = Mul (step, w_scale) product = Mul (real, steps)""",
    "random": """noise = RandomNormalLike (centred) noisy = Add (centred, noise)
        product = MatMul (noisy, w)""",
}


def block(kind):
    text = f"""g (float[batch,length,24] x) => (float[batch,length,24] y)
    <int64[1] last = {{-1}}> {{
        mean = ReduceMean (x, last) centred = Sub (x, mean) {PRODUCTS[kind]}
        linear = Add (product, bias) weights = Softmax (linear) y = Add (weights, x) }}"""
    stored = {"w": normal(24, 24) / 5}
    if kind == "int8":
        stored = {"bytes": (normal(24, 24) * 30).astype(np.int8), "w_scale": np.float32(0.01)}
    return parse(text, bias=normal(24), **stored)


def saved(name, text, **weights):
    onnx.save(parse(text, **weights), name)
    return name


@pytest.mark.parametrize("kind", PRODUCTS)
def test_no_false_alarm(kind):
    assert graphpass.optimize(block(kind), "out.onnx", measure=False).check.passed


@pytest.mark.parametrize("fault", faults.FAULTS)
@pytest.mark.parametrize("kind", PRODUCTS)
def test_planted_faults_are_caught_and_located(kind, fault):
    assert list(faults.trials(block(kind), fault, 1)) == [(True, True)]


def test_a_mismatch_in_every_report():
    good = saved("a.onnx", 'g (float[n] x) => ("<y>|") { t = Exp (x) "<y>|" = Neg (t) }')
    bad = saved("b.onnx", 'g (float[n] x) => ("<y>|") { t = Cosh (x) "<y>|" = Neg (t) }')
    done = run("check", good, bad, "--json", "r.json", "--junit", "r.xml", "--markdown", "r.md")
    assert done.returncode == 1 and "It starts at 't', from the Cosh node" in done.out
    assert "cosine" in done.out and "absolute errors of" in done.out
    report = json.loads(Path("r.json").read_text())
    (output,) = report["runs"][0]["outputs"]
    assert report["verdict"] == "mismatch" and output["share_off"] > 0.9 and output["histogram"]
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert int(suite.get("failures")) > 0 and "<y>|" in suite.find("*/failure").get("message")
    assert "| `<y>\\|` | mismatch" in Path("r.md").read_text()


def keys_of(data):
    if isinstance(data, dict):
        for key, item in data.items():
            yield key
            yield from keys_of(
                None if key in ("shapes", "counts", "ops_before", "ops_after") else item
            )
    elif isinstance(data, list):
        for item in data:
            yield from keys_of(item)


def test_every_json_key_is_documented():
    wrong = saved("b.onnx", "g (float[batch,64] x) => (probabilities) { probabilities = Neg (x) }")
    commands = [
        ["check", MLP, wrong],
        ["optimize", MLP, "-o", "o.onnx"],
        ["bench", MLP, "--seconds", 0],
    ]
    manual = (ROOT / "docs/reports.md").read_text()
    for command in commands:
        keys = set(keys_of(json.loads(run(*command, "--json", "-").out)))
        assert len(keys) > 9 and [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("other", "finding"),
    [
        ("g (float[n] z) => (float[n] y) { y = Sqrt (z) }", "the input 'x' is missing"),
        ("g (float[n] x) => (float[n] w) { w = Sqrt (x) }", "the output 'w' is new"),
        ("g (double[n] x) => (double[n] y) { y = Sqrt (x) }", "is float64[n], not float32[n]"),
        ("g (float[3] x) => (float[3] y) { y = Sqrt (x) }", "is float32[3], not float32[n]"),
        ("g (float[n] x) => (y) { y = Concat <axis = 0> (x, x) }", "in place of float32"),
        ("g (float[n] x) => (y) { a = Abs (x) y = Sqrt (a) }", "NaN or Inf differs"),
    ],
)
def test_differences_of_form(other, finding):
    report = graphpass.check(parse("g (float[n] x) => (float[n] y) { y = Sqrt (x) }"), parse(other))
    assert report.verdict == "mismatch" and finding in report.summary()


def test_given_tolerances_decide():
    text = "g (float[n] x) => (y, z) { y = Mul (x, k) z = Neg (x) }"
    a, b = saved("a.onnx", text, k=np.float32(1)), saved("b.onnx", text, k=np.float32(1.001))
    for flags, status in [
        ((), 1),
        (("--rtol", "0.01"), 0),
        (("--rtol", "z=0.01"), 1),
        (("--atol", "y=1"), 0),
    ]:
        assert run("check", a, b, *flags).returncode == status


def test_a_chaotic_model_is_decided_in_segments():
    def chaos(last):
        steps = " ".join(f"m{n} = Mul (s{n}, k) s{n + 1} = Sin (m{n})" for n in range(12))
        text = f"g (float[n,40] s0) => (y) {{ {steps} y = {last} (s12) }}"
        return parse(text, k=normal(40) + np.float32(30))

    report = graphpass.optimize(chaos("Neg"), "out.onnx", measure=False).check
    assert report.verdict in ("match", "inconclusive") and "inconclusive" in report.summary()
    assert graphpass.check(chaos("Neg"), chaos("Abs")).failure.divergence.value == "y"


def test_a_segment_has_the_noise_of_the_results_that_its_node_also_computes():
    """Far below zero a Gelu is all rounding, which the product after it makes large."""
    text = """g (float[n] x) => (gelu, large, chaos) {
        scaled = Div (x, root) erf = Erf (scaled) sum = Add (erf, one) gelu = Mul (x, sum)
        large = Mul (gelu, k) turns = Mul (large, k) chaos = Sin (turns) }"""
    model = parse(text, root=np.float32(1.4), one=np.float32(1), k=np.float32(640))
    inputs = {"x": np.linspace(-5.5, -4.5, 1000, dtype="f")}
    report = graphpass.optimize(model, "out.onnx", inputs=[inputs], measure=False).check
    assert {run.divergence for run in report.runs if run.library} == {None}


def test_a_norm_may_multiply_by_the_reciprocal_of_its_root():
    """The quotient is so near 1 that no nudge of the input moves it, and the bias cancels it."""
    text = """g (float[2] x) => (y) <int64[1] last = {-1}, float half = {0.5}> {
        mean = ReduceMean (x, last) centred = Sub (x, mean) square = Mul (centred, centred)
        variance = ReduceMean (square, last) padded = Add (variance, half) root = Sqrt (padded)
        unit = Div (centred, root) scaled = Mul (unit, k) y = Add (k, scaled) }"""
    whole = "g (float[2] x) => (y) { y = LayerNormalization <epsilon = 0.5> (x, k, k) }"
    models = [parse(form, k=np.float32([2, -1])) for form in (text, whole)]
    report = graphpass.check(*models, inputs=[{"x": np.float32([173.93678, -49.591072])}])
    assert report.verdict != "mismatch"


def test_generated_inputs_fit_the_graph():
    text = """g (int64[b,n] ids, int64[b,n] mask, float[b,3,h,w] image) => (y, z) {
        rows = Gather (table, ids) real = Cast <to = 1> (mask) count = ReduceSum (real)
        y = Div (rows, count)
        small = MaxPool <kernel_shape = [32, 32], strides = [32, 32]> (image)
        large = Resize (small, , scales) z = Add (large, image) }"""
    model = parse(text, table=normal(3, 4), scales=np.array([1, 1, 32, 32], "f"))
    shapes = [run.shapes for run in graphpass.check(model, model).runs]
    assert {s["ids"][0] for s in shapes} > {1, 2} and 1 in {s["ids"][1] for s in shapes}
    assert any(s["image"][2] != s["image"][3] for s in shapes)


def test_where_no_generated_input_runs():
    model = saved(
        "m.onnx",
        """g (int64[1] key) => (y) <int64[1] table = {5}, int64 secret = {4711}> {
        wrong = BitwiseXor (key, secret) y = Gather (table, wrong) }""",
    )
    done = run("check", model, model)
    assert done.returncode == 2 and "--inputs" in done.err
    np.save("x.npy", np.array([4711]))
    assert run("check", model, model, "--inputs", "x.npy").returncode == 0


def test_every_form_of_inputs():
    x = normal(7, 64)
    np.savez("all.npz", x=x)
    np.save("other.npy", x)
    Path("data/test_data_set_0").mkdir(parents=True)
    onnx.save_tensor(onnx.numpy_helper.from_array(x), "data/test_data_set_0/input_0.pb")
    for source in ("all.npz", "x=other.npy", "data", "data/test_data_set_0", {"x": x}):
        assert graphpass.check(MLP, MLP, inputs=source).runs[0].shapes == {"x": (7, 64)}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": normal(2, 64)}, "no input 'X'. Did you mean 'x'?"),
        ({}, "the input 'x' (float32[batch, 64]) is missing"),
        ({"x": np.zeros((2, 64))}, "'x' is float64[2, 64], but the model takes float32[batch, 64]"),
        ({"x": normal(64)}, "'x' is float32[64], but"),
        ({"x": normal(2, 63)}, "'x' is float32[2, 63], but"),
        ({"x": np.array([print], object)}, "holds Python objects"),
    ],
)
def test_wrong_inputs(arrays, message):
    np.savez("inputs.npz", **arrays)
    done = run("check", MLP, MLP, "--inputs", "inputs.npz")
    assert done.returncode == 2 and message in done.err


def test_a_pickle_is_never_loaded():
    class Trap:
        def __reduce__(self):
            return io.open, ("sprung", "w")

    Path("inputs.npy").write_bytes(pickle.dumps(Trap()))
    for flag in ("--inputs", "--golden"):
        assert run("check", MLP, flag, "inputs.npy").returncode == 2
    assert not Path("sprung").exists()


def test_golden_outputs():
    onnx.save(block("random"), "model.onnx")
    assert run("check", "model.onnx", "--save-golden", "golden.npz").returncode == 0
    graphpass.optimize("model.onnx", check=False)
    assert run("check", "model.opt.onnx", "--golden", "golden.npz").returncode == 0
    onnx.save(block("fp32"), "drifted.onnx")
    assert run("check", "drifted.onnx", "--golden", "golden.npz").returncode == 1
    assert run("check", "model.onnx", "--save-golden", "drifted.onnx").returncode == 2


WRONG_PASS = """
import graphpass
class Wrong(graphpass.Pass):
    def run(self, context):
        next(n for n in context.model.graph if n.op_type == "Relu").op_type = "Abs"
PASSES = {"wrong": Wrong}
"""


def test_a_wrong_pass_is_named_and_nothing_is_written():
    Path("plugin.py").write_text(WRONG_PASS)
    done = run("optimize", MLP, "-o", "out.onnx", "--plugin", "plugin.py", "--reproducer", "small")
    assert done.returncode == 1 and "The pass wrong is at fault" in done.err
    assert not list(Path().glob("out*"))
    again = run(
        "check", "small/reference.onnx", "small/candidate.onnx", "--inputs", "small/inputs.npz"
    )
    assert again.returncode == 1 and len(onnx.load("small/reference.onnx").graph.node) < 5


def test_a_wrong_kernel_is_named(monkeypatch):
    from graphpass.kernels.formulas import FORMULAS

    monkeypatch.setitem(FORMULAS, "Relu", FORMULAS["Abs"])
    with pytest.raises(graphpass.MismatchError, match=r"The kernel matmul_\w+ is at fault"):
        graphpass.optimize(MLP, "out.onnx", reproducer="small")


def test_a_crash_of_onnxruntime_is_an_error_message():
    Path("crash.c").write_text("void *RegisterCustomOps(void) { __builtin_trap(); }")
    find_compiler().run(["-shared", "-fPIC", "crash.c", "-o", "crash.so"])
    np.savez("inputs.npz", x=normal(1, 64))
    done = run("check", MLP, MLP, "--custom-ops", "crash.so", "--inputs", "inputs.npz")
    assert done.returncode == 2 and "onnxruntime crashed" in done.err
    assert graphpass.check(MLP, MLP).passed


def test_bench():
    graphpass.optimize(MLP, "out.onnx", check=False)
    done = run("bench", MLP, "out.onnx", "--seconds", 0, "--threads", 2)
    for part in ("2 threads", "out.onnx + library", "middle half", "time (nodes) by op", "Softmax"):
        assert part in done.out


def has_cuda():
    try:
        Engine().open(0, SessionSetup(MLP, provider="cuda"))
    except graphpass.InputError:
        return False
    return True


@pytest.mark.parametrize("command", [["check"], ["bench"], ["optimize", "-o", "out.onnx"]])
def test_cuda_is_never_silently_the_cpu(command):
    done = run(*command, MLP, "--provider", "cuda")
    assert (done.returncode, "onnxruntime-gpu" in done.err) == (
        (0, False) if has_cuda() else (2, True)
    )


def test_cuda_agrees_with_the_cpu():
    if not has_cuda():
        pytest.skip("needs an NVIDIA GPU and onnxruntime-gpu")
    assert graphpass.check(SAMPLES / "transformer_block.onnx", provider="cuda").passed
    assert graphpass.optimize(SAMPLES / "lstm.onnx", "out.onnx", provider="cuda").library is None


def test_onnxruntime_is_started_without_its_telemetry(monkeypatch):
    class StartedError(Exception):
        pass

    def start(command, env, **streams):
        raise StartedError(env["ORT_DISABLE_TELEMETRY"])

    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setattr(sessions.subprocess, "Popen", start)
    with pytest.raises(StartedError, match="1"):
        sessions._Worker()
