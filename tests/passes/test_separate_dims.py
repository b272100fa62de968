"""Inputs whose dims share a name, but differ, run as they would if the names differed too."""

import itertools
import os
import random

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from helpers import SAMPLES, assert_same, normal, op_counts, open_session, parse

import graphpass

SEEDS = int(os.environ.get("GRAPHPASS_TOWERS", "12"))
WEIGHTS = {
    "w": normal(16, 16) / 4,
    "b": normal(16),
    "filters": normal(16, 16, 3, 3) / 12,
    "table": normal(9, 16),
    "one": np.int64(1),
    "last": np.array([-1]),
}
EITHER = [
    "Tanh (X)",
    "Relu (X)",
    "Softmax <axis = 1> (X)",
    "CumSum (X, one)",
    "Add (X, OLD)",
    "Mul (X, OLD)",
    "Identity (X)",
]
ROWS = [*EITHER, "Gemm (X, w, b)", "MatMul (X, w)", "LayerNormalization (X, b)", "Add (X, b)"]
IMAGES = [*EITHER, *["Conv <pads = [1, 1, 1, 1]> (X, filters, b)"] * 4]
KINDS = {"rows": ("float", [16]), "images": ("float", [16, 4, 4]), "tokens": ("int64", [])}


def towers(seed):
    """Return a text with N and M for the batches, the kind of its inputs, and whether they meet."""
    chance, lines = random.Random(seed), []
    kind, meets = chance.choice(list(KINDS)), chance.random() < 0.4

    def grow(start, stem, count):
        values = [start]
        for index in range(count):
            step = chance.choice(IMAGES if kind == "images" else ROWS)
            if kind == "tokens" and values == [start] and start in "pq":
                step, values = f"Gather (table, {start})", []
            else:
                step = step.replace("X", values[-1]).replace("OLD", chance.choice(values))
            lines.append(f"{stem}{index} = {step}")
            values.append(f"{stem}{index}")
        return values[-1]

    left, right = (grow(name, name, chance.randint(kind == "tokens", 6)) for name in "pq")
    if meets:
        lines.append(f"both = Add ({left}, {right})")
        lines.append(f"y = Neg ({grow('both', 'r', chance.randint(0, 5))})")
    else:
        lines.append(f"l = Flatten ({left}) r = Flatten ({right}) y = Gemm <transB = 1> (l, r)")
    dtype, rest = KINDS[kind]
    sizes = "".join(f",{size}" for size in rest)
    header = f"g ({dtype}[@N{sizes}] p, {dtype}[@M{sizes}] q) => (y)"
    return f"{header} {{ {' '.join(lines)} }}", kind, meets


def model_of(text):
    return parse(text, 17, **{name: data for name, data in WEIGHTS.items() if name in text})


def sessions(library):
    for path in {None, library}:
        yield open_session("out.onnx", path)
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        if path:
            options.register_custom_ops_library(str(path.absolute()))
        yield ort.InferenceSession("out.onnx", options)


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_towers(seed, target):
    text, kind, meets = towers(seed)
    model = model_of(text.replace("@N", "n").replace("@M", "n"))
    truth = open_session(model_of(text.replace("@N", "n").replace("@M", "m")))
    result = graphpass.optimize(model, "out.onnx", check=False, target=target)
    assert onnx.load("out.onnx").graph.input == model.graph.input

    def batch(size):
        return np.arange(size) if kind == "tokens" else normal(size, *KINDS[kind][1])

    for session in sessions(result.library):
        for sizes in [(1, 5), (5, 1), (2, 2)] if meets else [(3, 5), (5, 3), (0, 2)]:
            feed = dict(zip("pq", map(batch, sizes), strict=True))
            np.testing.assert_allclose(
                session.run(None, feed)[0], truth.run(None, feed)[0], 1e-2, 1e-2
            )


def test_an_output_that_is_read_does_not_pass_its_name_on():
    text = """g (float[n,16] p, float[n,16] q) => (float[n,16] e, y) {
        a = CumSum (p, one) c = Tanh (a) d = CumSum (c, one) m = ReduceMax <axes = [0]> (d)
        e = Add (q, m) f = Tanh (e) h = Mul (f, e) i = CumSum (h, one) y = Relu (i)
    }"""
    feed = {"p": normal(3, 16), "q": normal(5, 16)}
    want = open_session(model_of(text.replace("[n,16] p", "[m,16] p"))).run(None, feed)
    for session in sessions(graphpass.optimize(model_of(text), "out.onnx", check=False).library):
        assert_same(session.run(None, feed), want)


TOWERS = """a = CumSum (p, one) c = Tanh (a) d = CumSum (c, one) m = ReduceMax <axes = [0]> (d)
    e = Add (Q, m) f = Tanh (e) h = Mul (f, e) i = CumSum (h, one) r = Relu (i)"""


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize(
    "text",
    [
        "(e, r) { TOWERS }",
        """(y) { s = ReduceMax <keepdims = 0> (p) t = Cast <to = 9> (s) y = If (t)
            <then_branch = a () => (r) { TOWERS }, else_branch = b () => (u) { u = Neg (q) }> }""",
        """(y) { y = Loop (one, "", q) <body = a (int64 n, bool go, float[@M,16] x)
            => (bool on, float[@M,16] r) { on = Identity (go) TOWERS }> }""",
    ],
    ids=["undeclared output", "branch", "loop"],
)
def test_names_do_not_get_in_by_other_ways(text, target):
    text = text.replace("TOWERS", TOWERS.replace("Q", "x" if "Loop" in text else "q"))
    text = f"g (float[n,16] p, float[@M,16] q) => {text}"
    feed = {"p": normal(3, 16), "q": normal(5, 16)}
    want = open_session(model_of(text.replace("@M", "m"))).run(None, feed)
    model = model_of(text.replace("@M", "n"))
    result = graphpass.optimize(model, "out.onnx", check=False, target=target)
    for session in sessions(result.library):
        assert_same(session.run(None, feed), want)


@pytest.mark.parametrize(
    ("inputs", "body", "options"),
    [
        ("float[n,16] q", "a = Tanh (p) c = Tanh (q) y = Concat <axis = 1> (a, c)", {}),
        ("float[n,8] q", "a = Tanh (p) c = Tanh (q) y = Gemm <transA = 1> (a, c)", {}),
        ("float[n,16] q", "a = Tanh (p) c = Tanh (q) y = Mul (a, c)", {"trust_dim_names": True}),
        ("int64[n] q", "a = Tanh (p) c = Gather (table, q) d = Mul (a, c) y = Tanh (d)", {}),
        (
            "int64[n] q",
            "u = Unsqueeze (q, last) c = Cast <to = 1> (u) a = Tanh (p) y = Mul (a, c)",
            {},
        ),
    ],
)
def test_no_node_is_added_where_names_are_enough(inputs, body, options):
    model = model_of(f"g (float[n,16] p, {inputs}) => (y) {{ {body} }}")
    graphpass.optimize(model, "out.onnx", check=False, library=False, **options)
    assert "Reshape" not in op_counts()


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize("term", ["p", "a"])
def test_no_fusion_trusts_the_names(term, target):
    body = f"a = Relu (p) c = MatMul (q, w) d = Add (c, {term}) y = Tanh (d)"
    model = model_of(f"g (float[n,16] p, float[n,16] q) => (y) {{ {body} }}")
    feed = {"p": normal(5, 16), "q": normal(1, 16)}
    added = feed["p"] if term == "p" else np.maximum(feed["p"], 0)
    result = graphpass.optimize(model, "out.onnx", check=False, target=target)
    for session in sessions(result.library):
        assert_same(session.run(None, feed), [np.tanh(feed["q"] @ WEIGHTS["w"] + added)])


@pytest.mark.parametrize("name", ["lstm_cell.onnxtxt", "lstm.onnx"])
def test_each_state_of_a_cell_may_have_one_row(name):
    path = SAMPLES / name
    graphpass.optimize(path, "in.onnx", passes="", check=False)
    model = onnx.load("in.onnx")
    result = graphpass.optimize(model, "out.onnx", check=False)
    optimized = list(sessions(result.library))
    shapes = {each.name: each.shape for each in optimized[0].get_inputs()}
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = value.name
    truth = open_session(model)
    for rows in itertools.product([1, 3], repeat=len(shapes)):
        feed = {
            name: normal(*(size if isinstance(size, int) else count for size in shape))
            for (name, shape), count in zip(shapes.items(), rows, strict=True)
        }
        for session in optimized:
            assert_same(session.run(None, feed), truth.run(None, feed))
