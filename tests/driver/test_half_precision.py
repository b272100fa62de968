"""`--precision 16 --target portable` writes float16, but for the nodes that it must not."""

import numpy as np
import onnx
import pytest
from helpers import normal, open_session, parse
from helpers import run_in_process as run
from onnx.reference import ReferenceEvaluator

import graphpass
from graphpass.errors import RunError
from graphpass.verify.compare.budget import relative_error

HALF = onnx.TensorProto.FLOAT16
SETS = [{"x": normal(6, 64, seed=seed)} for seed in (1, 2)]
WEIGHTS = {"w": normal(64, 64) / 8, "u": normal(64, 64, seed=3) / 8}


def convert(model, inputs=SETS, **options):
    """Return why each node stayed. ONNX's own evaluator, which rounds every value, has to agree."""
    result = graphpass.optimize(
        model, "out.onnx", precision=16, target="portable", inputs=inputs, **options
    )
    converted = onnx.load("out.onnx")
    onnx.checker.check_model(converted, full_check=True)
    for side in ("input", "output"):
        ours, theirs = (getattr(each.graph, side) for each in (converted, model))
        assert [value.name for value in ours] == [value.name for value in theirs]
        assert all(value.type.tensor_type.elem_type != HALF for value in ours)
    for feed in inputs:
        results = open_session(model).run(None, feed), ReferenceEvaluator(converted).run(None, feed)
        assert max(map(relative_error, *results)) <= options.get("max_error", 0.01)
    return result, {layer.name: layer.reason for layer in result.precision.layers if layer.reason}


def test_a_plain_network_is_all_float16():
    text = """g (float[n,64] x) => (float[n,64] y, float[n,64] r) {
        p = MatMul (x, w) r = Relu (p) y = Gemm (r, u, b) }"""
    result, stayed = convert(parse(text, **WEIGHTS, b=normal(64)))
    assert not stayed and result.ops_after["Cast"] == 3 and result.latency is None
    assert {tensor.data_type for tensor in onnx.load("out.onnx").graph.initializer} == {HALF}
    assert result.precision.max_error["y"] == 0.01
    assert "every value rounded" in result.check.summary()


NORM = """g (float[n,64] x) => (float[n,64] y) {
    p = MatMul (x, w) [square] s = Mul (p, p) [mean] m = ReduceMean (s, last)
    [shift] e = Add (m, epsilon) [root] r = Sqrt (e) [divide] d = Div (p, r) y = MatMul (d, u) }"""


def norm(scale, epsilon):
    constants = {"last": np.array([-1]), "epsilon": np.float32(epsilon)}
    return parse(NORM, w=WEIGHTS["w"] * scale, u=WEIGHTS["u"], **constants)


def test_the_squares_of_a_norm_stay_where_they_overflow():
    _, stayed = convert(norm(300, 0.01))
    assert "overflows float16" in stayed["square"] and {"square", "mean", "root"} <= stayed.keys()
    assert not convert(norm(1, 0.01))[1]


def test_an_epsilon_that_float16_loses_protects_inputs_that_were_not_seen():
    _, stayed = convert(norm(1, 1e-12))
    assert stayed.keys() == {"shift", "root", "divide"} and "epsilon" in stayed["shift"]
    assert not ReferenceEvaluator("out.onnx").run(None, {"x": np.zeros((1, 64), "f")})[0].any()


@pytest.mark.parametrize("fill", [-3e38, -1e4])
def test_the_fill_of_a_mask_stays_even_if_no_input_had_padding(fill):
    text = """g (float[n,64] x, bool[n,64] mask) => (float[n,64] y) { p = MatMul (x, w)
        [fill] bias = Where (mask, zero, lowest) [add] s = Add (p, bias) [softmax] a = Softmax (s)
        y = MatMul (a, u) }"""
    model = parse(text, **WEIGHTS, zero=np.float32(0), lowest=np.float32(fill))
    _, stayed = convert(model, [own | {"mask": np.ones((6, 64), bool)} for own in SETS])
    assert stayed.keys() == {"fill", "add", "softmax"}
    hidden = SETS[0] | {"mask": np.zeros((6, 64), bool)}
    results = (
        s.run(None, hidden)[0] for s in (open_session(model), ReferenceEvaluator("out.onnx"))
    )
    assert relative_error(*results) < 0.01


def test_an_epsilon_in_an_attribute_stays():
    text = """<ir_version: 7, opset_import: ["": 10]> g (float[n,64] x) => (float[n,64] y) {
        p = MatMul (x, w) length = ReduceL2 <axes = [1]> (p) [clip] c = Clip <min = 1e-12> (length)
        [divide] y = Div (p, c) }"""
    assert convert(parse(text, w=WEIGHTS["w"]))[1].keys() == {"clip", "divide"}


COUNTED = """s = Shape (positions) ones = ConstantOfShape <value = float[1] {1}> (s)
    axis = Constant <value = int64 {0}> () [count] f = CumSum (ones, axis)"""


@pytest.mark.parametrize("positions", ["f = Cast <to = 1> (positions)", COUNTED])
def test_positions_stay_even_if_the_inputs_were_short(positions):
    text = f"""g (float[n,64] x, int64[n,1] positions) => (float[n,64] y) {{
        {positions} [angles] a = Mul (f, rates) [cos] c = Cos (a)
        p = MatMul (x, w) turned = Mul (p, c) y = MatMul (turned, u) }}"""
    sets = [own | {"positions": np.arange(6)[:, None]} for own in SETS]
    _, stayed = convert(parse(text, **WEIGHTS, rates=np.abs(normal(64))), sets)
    assert stayed.keys() - {"count"} == {"angles", "cos"} and "2,048" in stayed["cos"]


def test_the_few_nodes_that_cause_the_error_are_found():
    """Adding 200 and taking it away again loses most digits, but leaves no range."""
    text = """g (float[n,64] x) => (float[n,64] y) { a = MatMul (x, w) b = Tanh (a)
        [up] c = Add (b, high) [abs] d = Abs (c) [down] e = Sub (d, high) f = MatMul (e, u)
        g = Sigmoid (f) h = Neg (g) y = Mul (h, f) }"""
    result, stayed = convert(parse(text, **WEIGHTS, high=np.float32(200)))
    assert stayed.keys() == {"up", "abs", "down"} and "too much error" in stayed["up"]
    assert result.bytes_after < 0.6 * result.bytes_before


def test_branches_and_loops():
    text = """g (float[n,64] x, bool flag) => (float[n,64] y, float[n,64] z) { p = MatMul (x, w)
        y = If (flag) <
            then_branch = t () => (float[n,64] a) { [taken] a = MatMul (p, u) },
            else_branch = e () => (float[n,64] b) { [skipped] b = MatMul (p, w) }>
        z = Loop (turns, yes, p) <body = l (int64 i, bool go, float[n,64] s)
            => (bool on, float[n,64] next) { on = Identity (go)
            [grows] next = MatMul (s, large) }> }"""
    constants = {"large": WEIGHTS["u"] * 100, "turns": np.int64(3), "yes": np.array(True)}
    model = parse(text, **WEIGHTS, **constants)
    result, stayed = convert(model, [own | {"flag": np.array(True)} for own in SETS])
    assert stayed.keys() <= {"grows", "skipped"} and "overflows" in stayed["grows"]
    assert {layer.name: layer.bits for layer in result.precision.layers}["taken"] == 16


def test_without_real_inputs_nothing_depends_on_the_scale_of_the_data():
    text = """g (float[n,64] x) => (float[n,64] y) { [first] p = MatMul (x, w) [tanh] t = Tanh (p)
        y = MatMul (t, u) }"""
    model = parse(text, **WEIGHTS)
    result, stayed = convert(model, inputs=[])
    assert stayed.keys() == {"first", "tanh"} and "graphpass.record" in result.notes[0]
    assert result.bytes_after < 0.55 * result.bytes_before
    huge = {"x": SETS[0]["x"] * 1e6}
    results = open_session(model).run(None, huge), ReferenceEvaluator("out.onnx").run(None, huge)
    assert relative_error(*(each[0] for each in results)) < 0.2

    units = np.where(np.arange(64) % 8, 1, 1e-6).astype(np.float32)[:, None]
    _, stayed = convert(parse(text, **WEIGHTS | {"w": WEIGHTS["w"] * units}), inputs=[])
    stored = sorted(tensor.data_type for tensor in onnx.load("out.onnx").graph.initializer)
    assert stored == [onnx.TensorProto.FLOAT, HALF]


def test_a_tied_table_is_stored_once():
    text = """g (int64[n] ids) => (float[n,512] y) { rows = Gather (table, ids) t = Tanh (rows)
        head = Transpose (table) y = MatMul (t, head) }"""
    result, _ = convert(parse(text, table=normal(512, 256)), [{"ids": np.arange(9) ** 2}])
    assert result.bytes_after < 0.51 * result.bytes_before


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(("scale", "status"), [(1, 0), (300, 1)])
def test_check_sees_the_overflow_that_the_cpu_provider_hides(scale, status, in_function):
    body = "s = Mul (v, v) m = ReduceMean (s, last) r = Sqrt (m) d = Div (v, r)"
    head, last = "g (float[n,64] x) => (float[n,64] y)", np.array([-1])
    onnx.save(parse(f"{head} {{ v = Identity (x) {body} y = Identity (d) }}", last=last), "a.onnx")
    text = f"{head} {{ v = Cast <to = 10> (x) {body} y = Cast <to = 1> (d) }}"
    if in_function:
        text = f"""<ir_version: 10, opset_import: ["": 21, "local": 1]>
            {text.replace(body, "d = local.norm (v, last)")}
            <domain: "local", opset_import: ["": 21]> norm (v, last) => (d) {{ {body} }}"""
    onnx.save(parse(text, last=last), "b.onnx")
    np.savez("x.npz", **(feed := {"x": SETS[0]["x"] * scale}))
    on_cpu = (open_session(name).run(None, feed)[0] for name in ("a.onnx", "b.onnx"))
    assert relative_error(*on_cpu) < 0.01
    done = run("check", "a.onnx", "b.onnx", "--inputs", "x.npz", "--max-error", "0.01")
    assert done.returncode == status and "every value" in done.out


def test_an_op_on_which_the_optimizer_of_onnxruntime_fails_stays(monkeypatch):
    def run_once(setup, feed):
        graph = onnx.shape_inference.infer_shapes(onnx.load(setup.model)).graph
        halves = {v.name for v in graph.value_info if v.type.tensor_type.elem_type == HALF}
        if any(node.op_type == "Tanh" and node.input[0] in halves for node in graph.node):
            raise RunError("onnxruntime crashed")

    monkeypatch.setattr("graphpass.driver.precision.halves.run_once", run_once)
    text = """g (float[n,64] x) => (float[n,64] y) {
        p = MatMul (x, w) [t] t = Tanh (p) y = MatMul (t, u) }"""
    _, stayed = convert(parse(text, **WEIGHTS))
    assert stayed.keys() == {"t"} and "onnxruntime fails" in stayed["t"]


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose <perm = [1,0,2]> (x) p = MatMul (t, w) y = Add (p, b)",
        "p = MatMul (x, w) q = Add (p, b) y = MeanVarianceNormalization <axes = [2]> (q)",
    ],
)
def test_graphs_that_onnxruntime_cannot_run_all_in_float16(body):
    model = parse(
        f"g (float[a,b,64] x) => (float[c,d,64] y) {{ {body} }}", w=WEIGHTS["w"], b=normal(64)
    )
    options = {"precision": 16, "target": "portable", "inputs": {"x": normal(3, 9, 64)}}
    result = graphpass.optimize(model, "out.onnx", **options)
    assert result.check.passed and result.bytes_after < 0.6 * result.bytes_before
