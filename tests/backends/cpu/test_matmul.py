import numpy as np
import onnx
import pytest
from helpers import normal, parse
from kernel_cases import AWKWARD

EVERY_SIZE = {"pack-matmul": {"min_weights": 0}}
DIRECT = {"matmul/forwards", "matmul/direct"}


def weights(*shape):
    return normal(*shape) / np.float32(np.sqrt(shape[0]))


def test_sizes(build):
    sizes = [(1, 16), (7, 17), (16, 47), (33, 49), (13, 129), (769, 100), (1601, 31), (24, 1003)]
    inputs = ", ".join(f"float[rows,{depth}] x{n}" for n, (depth, _) in enumerate(sizes))
    body = " ".join(f"y{n} = MatMul (x{n}, w{n})" for n in range(len(sizes)))
    results = ", ".join(f"y{n}" for n in range(len(sizes)))
    stored = {f"w{n}": weights(*size) for n, size in enumerate(sizes)}
    kernels = build(
        parse(f"g ({inputs}) => ({results}) {{ {body} }}", **stored), options=EVERY_SIZE
    )
    assert kernels.ops == {"matmul": len(sizes)}
    for rows in (*AWKWARD, 4, 6, 11, 13, 301):
        feed = {f"x{n}": normal(rows, depth) for n, (depth, _) in enumerate(sizes)}
        kernels.agree(feed, callers=3 if rows == 301 else 1, runs=DIRECT if rows else set())


def test_epilogue_with_any_broadcast(build):
    text = """
        g (float[a,b,k] x, float[c,d,e] other) => (linear, y) {
            product = MatMul (x, w)
            linear = Add (product, bias)
            active = Gelu (linear)
            y = Mul (active, other)
        }"""
    kernels = build(parse(text, w=weights(40, 411), bias=normal(411)))
    assert kernels.ops == {"matmul": 1}
    for other in [(3, 50, 411), (1, 1, 1), (3, 1, 411), (1, 50, 1)]:
        for x in [(3, 50, 40), (1, 50, 40), (1, 1, 40)]:
            kernels.agree({"x": normal(*x), "other": normal(*other)})
    kernels.agree({"x": normal(0, 5, 40), "other": normal(1, 1, 1)})
    kernels.refuse({"x": normal(3, 5, 41), "other": normal(1, 1, 1)})
    kernels.refuse({"x": normal(3, 5, 40), "other": normal(3, 5, 410)})


def test_the_microkernel_applies_a_bias_and_a_relu(build):
    text = """g (float[n,k] x, float[a,b] bias) => (y) {
        p = MatMul (x, w) s = Add (bias, p) y = Relu (s) }"""
    kernels = build(parse(text, w=weights(600, 48)))
    for rows in (1, 7, 48, 131):
        x = normal(rows, 600)
        x[0, 0], x[-1, 1] = np.nan, np.inf
        kernels.agree({"x": x, "bias": normal(1, 48)}, runs=DIRECT)
    for rows, other in [(48, (48, 1)), (5, (5, 48)), (5, (1, 1)), (1, (5, 48))]:
        kernels.agree({"x": normal(rows, 600), "bias": normal(*other)}, runs={"matmul/forwards"})


@pytest.mark.parametrize("ops", ["y = Add (p, p)", "y = Sub (p, b)", "r = Relu (p) y = Add (r, b)"])
def test_other_epilogues_are_generated(build, ops):
    text = f"g (float[n,90] x, float[48] b) => (y) {{ p = MatMul (x, w) {ops} }}"
    kernels = build(parse(text, w=weights(90, 48)))
    kernels.agree({"x": normal(3, 90), "b": normal(48)}, runs={"matmul/forwards"})


def test_nan_and_infinity_stay_in_their_rows(build):
    kernels = build(parse("g (float[n,90] x) => (y) { y = MatMul (x, w) }", w=weights(90, 50)))
    x = normal(11, 90)
    x[2, 3], x[10, 89] = np.nan, np.inf
    kernels.agree({"x": x})


def test_every_other_reader_of_a_large_matrix_runs_backwards(build):
    text = "g (float[n,301] x) => (y) { h = MatMul (x, w) p = MatMul (h, w) y = Neg (p) }"
    kernels = build(parse(text, w=weights(301, 301)))
    for rows in (1, 7, 131):
        kernels.agree({"x": normal(rows, 301)}, runs=DIRECT | {"matmul/backwards"})


def test_branches_share_their_packed_weights_and_a_tied_embedding(build):
    def branch(name, activation):
        return f"""{name} () => (float[n,5001] {name}_y) {{
            {name}_rows = Gather (table, ids) {name}_p = MatMul ({name}_rows, w)
            {name}_a = {activation} ({name}_p) {name}_y = MatMul ({name}_a, tied) }}"""

    text = f"""g (bool first, int64[n] ids) => (y) {{
        tied = Transpose (table)
        y = If <then_branch = {branch("a", "Tanh")},
                else_branch = {branch("b", "Sin")}> (first) }}"""
    kernels = build(parse(text, table=weights(5001, 64), w=weights(64, 64)))
    graph = onnx.load("out.onnx").graph
    assert kernels.ops == {"If": 1}
    assert sorted(tuple(stored.dims) for stored in graph.initializer) == [(4, 64, 16), (5008 * 64,)]
    for first in (True, False):
        kernels.agree({"first": np.array(first), "ids": np.array([0, 5000, -1, 17])}, runs=DIRECT)
