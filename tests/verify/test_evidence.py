"""A match means that values were compared which would have differed, had the models differed."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import normal, parse
from helpers import run_in_process as run

import graphpass

f32 = np.float32


def check(text, old, new, inputs=(), **weights):
    assert old in text
    changed = parse(text.replace(old, new), **weights)
    return graphpass.check(parse(text, **weights), changed, inputs=inputs)


def chain(body):
    return f"g (float[n,8] x) => (y) {{ {body} }}"


@pytest.mark.parametrize(
    ("body", "k"),
    [
        ("a = Sub (x, k) b = Log (a)", 273.15),
        ("a = Sub (k, x) b = Sqrt (a)", -5000),
        ("a = Sub (x, k) b = Relu (a)", 100),
        ("c = Greater (x, k) b = Compress (x, flat)", 100),
        ("s = Mul (x, x) m = ReduceSum (s) a = Sub (m, k) b = Relu (a)", 1e6),
    ],
)
def test_inputs_are_found_on_which_a_silent_output_speaks(body, k):
    body = body.replace("b = Compress", "flat = Reshape (c, all) b = Compress")
    weights = {"k": f32(k), "all": np.array([-1])}
    text = chain(f"{body} y = Neg (b)")
    assert check(text, "Neg", "Exp", **weights).verdict == "mismatch"
    assert check(text, "Neg (b)", "Sub (zero, b)", zero=f32(0), **weights).verdict == "match"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("a = Abs (x) n = Sub (low, a) b = Log (n)", "is always NaN or infinite"),
        ("a = Abs (x) n = Sub (low, a) b = Relu (n)", "is constant"),
        ("a = Abs (x) c = Less (a, low) i = NonZero (c) b = Cast <to = 1> (i)", "is always empty"),
        ("t = Tanh (x) b = Mul (t, tiny)", "varies by too little for the tolerance"),
    ],
)
def test_an_output_that_tells_nothing(body, reason):
    text, weights = chain(f"{body} y = Identity (b)"), {"low": f32(-1), "tiny": f32(1e-9)}
    report = check(text, "Identity (b)", "Add (b, b)", **weights)
    assert report.verdict == "inconclusive" and report.no_evidence == (f"the output 'y' {reason}",)
    assert reason in report.summary()


def test_a_silent_network_that_gives_only_its_bias():
    text = chain("a = Abs (x) n = Neg (a) r = Relu (n) m = MatMul (r, w) y = Add (m, b)")
    weights = {"w": normal(8, 5), "v": normal(8, 5, seed=1), "b": normal(5)}
    assert check(text, "(r, w)", "(r, v)", **weights).verdict == "inconclusive"


def test_the_same_nodes_on_inner_values_that_agree():
    text = chain("d = Add (x, x) a = Abs (d) n = Sub (low, a) y = Log (n)")
    weights = {"low": f32(-1), "two": f32(2)}
    assert check(text, "Add (x, x)", "Mul (x, two)", **weights).verdict == "match"
    assert check(text, "Add (x, x)", "Mul (x, x)", **weights).verdict == "inconclusive"


def test_a_tiny_output_matches_by_its_own_noise():
    model = parse(chain("t = Tanh (x) y = Mul (t, tiny)"), tiny=f32(1e-9))
    assert graphpass.optimize(model, "out.onnx", measure=False).check.passed


def test_an_output_that_reads_only_shapes_needs_no_evidence():
    text = chain("s = Shape (x) y = ConstantOfShape (s)")
    assert check(text, "s = Shape (x)", "n = Neg (x) s = Shape (n)").passed


def test_given_inputs_that_tell_nothing_get_company():
    text, feed = chain("r = Relu (x) y = Neg (r)"), {"x": -abs(normal(3, 8))}
    report = check(text, "Neg", "Sqrt", inputs=feed)
    assert report.verdict == "mismatch" and report.failure.inputs == "generated 1"
    assert {run.inputs for run in check(text, "Neg", "Neg", {"x": normal(3, 8)}).runs} == {
        "inputs 1"
    }


def test_a_golden_file_that_tells_nothing():
    onnx.save(parse(chain("a = Abs (x) n = Neg (a) y = Relu (n)")), "m.onnx")
    graphpass.save_golden("m.onnx", "g.npz")
    done = run("check", "m.onnx", "--golden", "g.npz", "--strict", "--junit", "r.xml")
    assert done.returncode == 2 and "the output 'y' is constant" in done.out
    assert "<failure" in Path("r.xml").read_text()


@pytest.mark.parametrize("legal", [35, 1])
@pytest.mark.parametrize("masking", ["Where (legal, l, low)", "Add (l, penalty)"])
@pytest.mark.parametrize("low", [-1e4, -1e9, float(np.finfo(f32).min)])
def test_a_mask_does_not_set_the_tolerance(legal, masking, low):
    is_legal, w = np.arange(100) < legal, normal(8, 100)
    weights = {
        "legal": is_legal,
        "low": f32(low),
        "penalty": np.where(is_legal, 0, low).astype(f32),
    }
    text, feed = chain(f"l = MatMul (x, w) y = {masking}"), {"x": normal(4, 8)}
    report = check(text, "(x, w)", "(x, v)", feed, w=w, v=w * f32(1.001), **weights)
    assert report.verdict == "mismatch"


@pytest.mark.parametrize("shape", [(1, 6), (50, 6)])
@pytest.mark.parametrize("arranging", ["Identity", "Transpose"])
def test_boxes_do_not_set_the_tolerance_of_scores(shape, arranging):
    text = f"g (float[n,6] x) => (y) {{ s = Sigmoid (x) m = Mul (s, k) y = {arranging} (m) }}"
    scales = f32([640] * 4 + [1] * 2)
    wrong, feed = scales * f32([1] * 5 + [1.001]), {"x": normal(*shape) / 4}
    assert check(text, "(s, k)", "(s, j)", feed, k=scales, j=wrong).verdict == "mismatch"
    assert graphpass.optimize(parse(text, k=scales), "out.onnx", measure=False).check.passed


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        (chain("y = Relu (x)"), "Relu (x)", "Clip (x, zero, six)"),
        (chain("m = MatMul (x, w) y = Min (m, far)"), "Min (m, far)", "Identity (m)"),
        (chain("s = Div (x, far) y = Clip (s, , six)"), "Clip (s, , six)", "Identity (s)"),
        (chain("y = Less (x, six)"), "Less", "LessOrEqual"),
        (chain("a = Abs (x) y = Max (a, small)"), "Max (a, small)", "Identity (a)"),
        ("g (int64[n] x) => (y) { y = Mod (x, three) }", "Mod", "Mod <fmod = 1>"),
        ("g (int64[n] x) => (y) { y = Min (x, many) }", "Min (x, many)", "Identity (x)"),
        ("g (float x) => (y) { y = Abs (x) }", "Abs", "Identity"),
    ],
)
def test_inputs_reach_both_sides_of_the_constants(text, old, new):
    numbers = {"zero": 0, "six": 6, "far": 20000, "small": 1e-4}
    weights = {name: f32(number) for name, number in numbers.items()}
    weights |= {"w": normal(8, 8), "three": np.int64(3), "many": np.int64(50000)}
    assert check(text, old, new, **weights).verdict == "mismatch"


def test_given_bounds_meet_only_inputs_of_an_ordinary_size():
    a, b = (parse(chain("y = Mul (x, k)"), k=f32(k)) for k in (1, 1.0001))
    assert graphpass.check(a, b, atol=2e-3).passed


def test_the_order_of_the_inputs():
    text = "g (float[n] a, float[n] b) => (y) { y = Sub (a, b) }"
    assert check(text, "a, float[n] b", "b, float[n] a").interface == (
        "the inputs are in another order",
    )


def test_noise_does_not_excuse_a_nan():
    text = """g (float16[b,64] x) => (y) {
        m = MatMul (x, w) z = Identity (m) d = Mul (z, k) y = Softmax (d) }"""
    weights = {"w": (normal(64, 64) * 4000).astype("f2"), "k": np.float16(1e-4), "all": [-1]}
    stored = "r = Reshape (m, all) q = Shape (m) z = Reshape (r, q)"
    report = check(text, "z = Identity (m)", stored, {"x": normal(18, 64).astype("f2")}, **weights)
    assert report.verdict == "mismatch" and report.failure.outputs[0].misplaced > 0


def test_float16_behind_a_float32_interface():
    text = """g (float[n,8] x) => (y, z) {
        h = Cast <to = 10> (x) m = MatMul (h, w) a = Add (m, b) y = Cast <to = 1> (a)
        z = Mul (x, k) }"""
    weights = {"w": normal(8, 5).astype("f2"), "b": normal(5).astype("f2"), "k": f32(1)}
    assert graphpass.optimize(parse(text, **weights), "out.onnx", measure=False).check.passed
    report = check(text, "(x, k)", "(x, j)", j=f32(1.001), **weights)
    assert [output.verdict for output in report.failure.outputs] == ["match", "mismatch"]


@pytest.mark.parametrize("argument", ["Identity (p)", "Sub (one, p)"])
def test_a_reference_that_underflows(argument):
    text = f"""g (float[n,512] x) => (y) {{
        a = Mul (x, k) p = Sigmoid (a) q = {argument} y = Log (q) }}"""
    result = graphpass.optimize(parse(text, k=f32(10), one=f32(1)), "out.onnx", measure=False)
    assert result.library and result.check.verdict != "mismatch"
    assert check(text, "(x, k)", "(x, j)", k=f32(10), j=f32(11), one=f32(1)).verdict == "mismatch"


def test_a_fault_of_onnxruntimes_optimizer_is_named():
    """It multiplies the activations of a MatMul with int8 weights in 8 bits."""
    text = "g (float[n,64] x) => (y) { w = DequantizeLinear <axis = 1> (q, s) y = MatMul (x, w) }"
    model = parse(text, 21, q=(normal(64, 96) * 30).astype(np.int8), s=abs(normal(96)) / 100)
    report = graphpass.check(model, model)
    assert report.passed and "onnxruntime's optimizer breaks the original too" in report.notes[0]


def test_biases_that_cancel_in_the_reference():
    text = "g (float[1,4,n] x) => (y) { c = Conv (x, w, two) y = Sub (c, twos) }"
    weights = {"w": np.ones((3, 4, 1), f32), "two": f32([2] * 3), "twos": f32([[2]] * 3)}
    feed = {"x": normal(1, 4, 50) / 1000}
    result = graphpass.optimize(parse(text, **weights), "out.onnx", inputs=feed, measure=False)
    assert "Sub" not in result.ops_after and result.check.passed


def test_maps_and_sparse_outputs():
    def classifier(factor):
        text = """<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 1]>
        g (map(string, float) x) => (seq(map(int64, float)) y) {
            v = ai.onnx.ml.DictVectorizer <string_vocabulary = ["age", "size"]> (x)
            m = MatMul (v, w) y = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1, 2]> (m) }"""
        return parse(text, w=normal(2, 3) * f32(factor))

    def sparse(number):
        model = parse(chain("y = Neg (x)"))
        parts = map(onnx.numpy_helper.from_array, (f32([1, number]), np.array([1, 4])), "sp")
        tensor = onnx.helper.make_sparse_tensor(*parts, [2, 3])
        model.graph.node.append(onnx.helper.make_node("Constant", [], ["s"], sparse_value=tensor))
        model.graph.output.append(onnx.helper.make_sparse_tensor_value_info("s", 1, [2, 3]))
        return model

    for make in (classifier, sparse):
        assert graphpass.optimize(make(1), "out.onnx", measure=False).check.passed
        assert graphpass.check(make(1), make(1.01)).verdict == "mismatch"


def test_layers_in_a_branch_have_noise_on_inputs_that_no_nudge_moves():
    model = parse("""g (float[1,4] x, bool c) => (y) { y = If (c) <then_branch = a () => (p) {
        w = Constant <value = float[4,1] {0.3, -0.7, 0.9, -0.5}> () p = MatMul (x, w) },
        else_branch = b () => (q) { q = ReduceMax (x) }> }""")
    report = graphpass.check(model, model, inputs={"x": f32([[5, 2, 7, 11]]), "c": np.array(True)})
    assert report.runs[0].outputs[0].noise > 0


def test_sums_that_cancel_under_weights_that_are_computed():
    text = """g (float[1,16,9] x) => (y) { w = ConstantOfShape <value = float[1] {0.01}> (sizes)
        y = Conv <pads = [1, 2]> (x, w) }"""
    model = parse(text, sizes=[16, 16, 3])
    assert graphpass.optimize(
        model, "out.onnx", passes="fold,pack-conv", measure=False
    ).check.passed
