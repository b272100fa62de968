"""What onnxruntime loads comes out loading, with the same interface and the same results."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import assert_same, normal, open_session, optimize_and_compare, parse

import graphpass

ML = '<ir_version: 8, opset_import: ["": 18, "ai.onnx.ml": 1, "com.microsoft": 1, "local": 1]>'
ZIP = "ai.onnx.ml.ZipMap <classlabels_int64s = [3, 5]>"
VECTORIZE = 'ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]>'
X = {"x": normal(3, 2)}
ROUTES = {
    "cpu": {},
    "portable": {"target": "portable"},
    "external data": {"external_data": True},
    "another opset": {"opset": 19},
}
CASES = {
    "map output": (
        f"g (float[n,2] x) => (seq(map(int64, float)) y) {{ p = Softmax (x) y = {ZIP} (p) }}",
        X,
    ),
    "map of tensors of any rank": (
        f"g (float[n,2] x) => (seq(map(int64, float[])) y) {{ y = {ZIP} (x) }}",
        X,
    ),
    "map input": (
        f"g (map(string, float) d) => (float[1,2] y) {{ v = {VECTORIZE} (d) y = Relu (v) }}",
        {"d": {"a": 1.0, "b": -2.0}},
    ),
    "map that passes through": (
        "g (map(int64, float) d, float[n,2] x) => (y, map(int64, float) d) { y = Neg (x) }",
        {"d": {1: 2.0}, **X},
    ),
    "inner map": (
        f"g (float[n,2] x) => (y) <seq(map(int64, float)) z> {{ z = {ZIP} (x) y = Neg (x) }}",
        X,
    ),
    "input that is an output": (
        "g (float[n,2] x) => (float[n,2] y, float[1,2] x) { s = Shape (x) y = Expand (x, s) }",
        X,
    ),
    "input that is an untyped output": ("g (float[n,2] x) => (y, x) { y = Neg (x) }", X),
    "output listed twice": (
        "g (float[n,2] x) => (float[a,2] y, float[b,2] y) { t = Neg (x) y = Identity (t) }",
        X,
    ),
    "output of a group listed twice": (
        "g (float[n,2] x) => (y, y) { t = Tanh (x) y = Mul (t, x) }",
        X,
    ),
    "output that is an initializer": (
        "g (float[n,2] x) => (y, float[k] w, v) <float[2] w = {1, 2}, float[2] v = {1, 2}>"
        "{ a = Neg (w) b = Mul (x, a) y = Add (b, v) }",
        X,
    ),
    "default that is an output": (
        "g (float[n,2] x, float[2] w = {1, 2}) => (y, float[k] w) { y = Mul (x, w) }",
        {**X, "w": np.float32([3, 4])},
    ),
    "body input that is an output": (
        """g (float[n,2] x) => (y) <int64 k = {2}> { y = Loop (k, "", x) <body =
           b (int64 i, bool c, float[] h) => (bool c, float[1,2] h) {}> }""",
        X,
    ),
}


def interface(session):
    groups = session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()
    return [[(value.name, value.type, value.shape) for value in group] for group in groups]


def through_text(model):
    graphpass.optimize(model, "out.onnxtxt", check=False, library=False)
    graphpass.optimize("out.onnxtxt", "out.onnx", check=False, passes="")


def assert_survives(model, feed):
    before, after = open_session(model), open_session("out.onnx")
    assert interface(after) == interface(before)
    assert_same(after.run(None, feed), before.run(None, feed))


@pytest.mark.parametrize("options", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize(("text", "feed"), CASES.values(), ids=CASES)
def test_optimizing(text, feed, options):
    model = parse(ML + text)
    graphpass.optimize(model, "out.onnx", check=False, library=False, **options)
    assert_survives(model, feed)


@pytest.mark.parametrize(("text", "feed"), CASES.values(), ids=CASES)
def test_text(text, feed):
    through_text(model := parse(ML + text))
    assert_survives(model, feed)


def test_both_declarations_of_a_passthrough_are_kept():
    model = parse(ML + CASES["input that is an output"][0])
    graphpass.optimize(model, "out.onnx", check=False)
    graph = onnx.load("out.onnx").graph
    assert (graph.input, graph.output) == (model.graph.input, model.graph.output)


@pytest.mark.parametrize(
    "kind",
    [
        "map(string, seq(map(int64, double[n,2])))",
        "optional(seq(map(int64, string)))",
        "sparse_tensor(float[n,4])",
    ],
)
def test_a_nested_type_is_printed_and_kept(kind):
    model = parse(f"g ({kind} d) => ({kind} d, e) {{ e = Optional <type = {kind}> () }}")
    through_text(model)
    graph = onnx.load("out.onnx").graph
    assert f"{kind} d" in Path("out.onnxtxt").read_text()
    assert graph.input == model.graph.input
    assert graph.node[0].attribute == model.graph.node[0].attribute


@pytest.mark.parametrize("key", [b"\xff\xfe", b"\0graphpass.hex:zz"])
def test_a_vocabulary_of_bytes_is_kept(key):
    encoder = 'ai.onnx.ml.CategoryMapper <cats_strings = ["a", "b"], cats_int64s = [1, 2]>'
    model = parse(ML + f"g (string[n] words) => (y) {{ y = {encoder} (words) }}")
    model.graph.node[0].attribute[0].strings[0] = key
    through_text(model)
    assert onnx.load("out.onnx").graph.node[0].attribute == model.graph.node[0].attribute


def sparse_tensor(name):
    values = onnx.numpy_helper.from_array(np.float32([1, 2]), name)
    indices = onnx.numpy_helper.from_array(np.int64([1, 700]))
    return onnx.helper.make_sparse_tensor(values, indices, [2, 400])


@pytest.mark.parametrize("route", [*ROUTES, "text"])
@pytest.mark.parametrize("is_node", [True, False])
def test_a_sparse_output_stays_sparse(is_node, route):
    model = parse(ML + "g (float[n,2] x) => (y, sparse_tensor(float[2,400]) s) { y = Relu (x) }")
    if is_node:
        constant = onnx.helper.make_node("Constant", [], ["s"], sparse_value=sparse_tensor("t"))
        model.graph.node.append(constant)
    else:
        model.graph.sparse_initializer.append(sparse_tensor("s"))
    if route == "text":
        through_text(model)
    else:
        graphpass.optimize(model, "out.onnx", check=False, **ROUTES[route])
    result = open_session("out.onnx").run(["s"], X)[0]
    assert (result.values().tolist(), result.dense_shape()) == ([1, 2], [2, 400])
    assert onnx.load("out.onnx").graph.output[1] == model.graph.output[1]


def test_a_sparse_input():
    model = parse(
        ML + "g (sparse_tensor(float[3,3]) a, float[3,2] x) => (float[3,2] y)"
        "{ b = Identity (x) y = com.microsoft.SparseToDenseMatMul (a, b) }"
    )
    graphpass.optimize(model, "out.onnx", check=False)
    assert interface(open_session("out.onnx")) == interface(open_session(model))


OLD_OPSETS = {
    "1": (1, "m = MatMul (x, w) t = Transpose (m) u = Softmax (t) y = Identity (u)"),
    "5": (5, "r = Reshape (x, flat) u = Unsqueeze <axes = [0]> (r) y = Flatten (u)"),
    "6": (6, "m = MatMul (x, w) a = Sum (m, m) b = Tanh (a) c = Relu (b) y = Max (c, m)"),
    "7": (7, "m = MatMul (x, w) a = Add (m, v) b = Tanh (a) c = Gemm (b, w, v) y = Mul (c, v)"),
    "7, batch norm": (7, "n = BatchNormalization (x, v, v, v, v) t = Tanh (n) y = Mul (t, n)"),
    "8, scan": (
        8,
        """u = Unsqueeze <axes = [0]> (x) y = Scan ("", u) <num_scan_inputs = 1, body =
           b (float[2] r) => (float[2] o) { m = MatMul (r, w) t = Tanh (m) o = Mul (t, m) }>""",
    ),
}


@pytest.mark.parametrize(("opset", "body"), OLD_OPSETS.values(), ids=OLD_OPSETS)
def test_an_old_opset(opset, body):
    weights = {"w": normal(2, 2), "v": abs(normal(2)), "flat": np.int64([-1])}
    model = parse(f"g (float[n,2] x) => (y) {{ {body} }}", opset, **weights)
    optimize_and_compare(model, [X])
    assert_survives(model, X)


COUNT = 300
READ_ON_LOADING = {
    "Split": (18, f"{', '.join(f'p{n}' for n in range(COUNT))} = Split (x, k) y = Neg (p7)"),
    "SplitToSequence": (18, "y = SplitToSequence (x, k)"),
    "OneHot": (9, "y = OneHot (grid, depth, x)"),
    "Gather of sizes": (18, "s = Shape (x) y = Gather (s, zeros)"),
}


@pytest.mark.parametrize(("opset", "body"), READ_ON_LOADING.values(), ids=READ_ON_LOADING)
def test_what_onnxruntime_reads_on_loading_stays_out_of_the_data_file(opset, body):
    model = parse(
        f"g (float[n] x) => (y, z) {{ {body} z = Neg (large) }}",
        opset,
        k=np.ones(COUNT, np.int64),
        zeros=np.zeros(COUNT, np.int64),
        grid=np.ones((COUNT, 2), np.int64),
        depth=np.int64(3),
        large=normal(COUNT),
    )
    feed = {"x": normal(2 if "OneHot" in body else COUNT)}
    result = optimize_and_compare(model, [feed], passes="dce", external_data=True)
    assert result.data.stat().st_size == 4 * COUNT


LOOP_RESULTS = {
    "unknown rank": "(bool d, float[] h2, float[] o) { m = Tanh (h) o = Mul (m, h)",
    "unknown sizes": "(bool d, float[] h2, float[a,b] o) { m = Tanh (h) o = Mul (m, h)",
    "inferred from outside": "(bool d, float[] h2, float[] o) { m = Tanh (x) o = Mul (m, x)",
    "inferred from a group": "(bool d, float[] h2, float[] o) { o = Softmax (e)",
    "through a branch": """(bool d, float[] h2, float[] o) { o = If (c) <
        then_branch = yes () => (p) { m = Tanh (h) p = Mul (m, h) },
        else_branch = no () => (q) { r = Neg (h) q = Softmax (r) }>""",
    "known only to graphpass": "(bool d, float[] h2, float[] o) { o = Softmax (carried)",
}


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize("body", LOOP_RESULTS.values(), ids=LOOP_RESULTS)
def test_a_loop_that_never_iterates_keeps_the_shape_of_its_result(body, target):
    model = parse(
        f"""g (int64 n, float[2,4] x) => (y) {{
          t = Exp (x) e = Mul (t, x)
          carried = Loop (n, "", x) <body = a (int64 j, bool go, float[] v) => (bool on, float[] w)
            {{ on = Identity (go) w = Neg (v) }}>
          z, y = Loop (n, "", x) <body = b (int64 i, bool c, float[] h) => {body}
            d = Identity (c) h2 = Abs (h) }}>
        }}"""
    )
    feeds = [{"n": np.array(trips), "x": normal(2, 4)} for trips in (0, 2)]
    optimize_and_compare(model, feeds, target=target)


def test_the_body_of_a_contrib_op_keeps_its_names_when_it_is_inlined():
    trap = Path(__file__).parent.parent / "data" / "traps" / "contrib_body_input_names.onnxtxt"
    model = onnx.parser.parse_model(trap.read_text())
    (search,) = model.graph.node
    search.output[0] = "found"
    result = onnx.ValueInfoProto(name="found", type=model.graph.output[0].type)
    branch = onnx.helper.make_graph([search], "branch", [], [result])
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "always"))
    search.CopyFrom(
        onnx.helper.make_node(
            "If", ["always"], ["sequences"], then_branch=branch, else_branch=branch
        )
    )
    result = optimize_and_compare(model, [{"input_ids": np.int32([[1, 2], [3, 4]])}])
    assert "If" not in result.ops_after
