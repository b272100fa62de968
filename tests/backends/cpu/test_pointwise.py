import itertools
import os
import threading

import numpy as np
from helpers import normal, parse
from kernel_cases import AWKWARD

CHAIN = """
    g (float[a,b,c] x, float[d,e,f] y, float[g] z) => (sum, out) {
        sum = Add (x, y)
        squashed = Tanh (sum)
        out = Mul (squashed, z)
    }"""


def test_every_broadcast(build):
    kernels = build(parse(CHAIN))
    assert kernels.ops == {"fused": 1}
    for full in [(2, 3, 37), (3, 19, 2), (0, 2, 5)]:
        shapes = list(itertools.product(*((1, size) for size in full)))
        for x, y, z in itertools.product(shapes, shapes, (1, full[2])):
            kernels.agree({"x": normal(*x), "y": normal(*y, seed=1), "z": normal(z)})
    for size in AWKWARD:
        kernels.agree({"x": normal(2, 1, size), "y": normal(1, 3, size), "z": normal(size)})
    kernels.agree(
        {"x": normal(7, 301, 67), "y": normal(7, 1, 67), "z": normal(67)},
        callers=3,
        runs={"pointwise"},
    )
    kernels.refuse({"x": normal(2, 3, 4), "y": normal(2, 3, 5), "z": normal(1)})
    kernels.refuse({"x": normal(2, 3, 4), "y": normal(2, 3, 4), "z": normal(0)})


def test_split_and_concat(build):
    model = parse("""
        g (float[a,b] x, float[c] bias) => (out) {
            gates = Add (x, bias)
            left, right = Split <axis = 1, num_outputs = 2> (gates)
            gate = Sigmoid (right)
            gated = Mul (left, gate)
            opposite = Sub (right, left)
            out = Concat <axis = 0> (gated, opposite)
        }""")
    kernels = build(model)
    assert kernels.ops == {"fused": 1}
    for rows, half in itertools.product((0, 1, 3), AWKWARD[1:]):
        for bias in (1, 2 * half):
            kernels.agree({"x": normal(rows, 2 * half), "bias": normal(bias)})
    kernels.agree({"x": normal(4, 3), "bias": normal(3)})  # a last piece of 1 is broadcast
    kernels.agree({"x": normal(511, 202), "bias": normal(202)}, callers=3, runs={"pointwise"})
    kernels.refuse({"x": normal(4, 7), "bias": normal(7)})


def test_a_group_that_gives_the_result_of_a_scan(build):
    model = parse("""
        g (float[t,n,4] x, float[n,4] h) => (y) {
            y = Scan <num_scan_inputs = 1, body = step (old, row) => (new) {
                sum = Add (old, row)
                new = Tanh (sum)
            }> (h, x)
        }""")
    build(model).agree({"x": normal(3, 2, 4), "h": normal(2, 4)})


def test_a_short_last_axis_is_staged(build):
    kernels = build(parse(CHAIN))
    staged = {"pointwise", "pointwise/staged"}
    for length in (2, 3, 17, 63):
        x, z = normal(3, 4111, length), normal(length)
        for y in [(1, 1, length), (3, 1, length), (3, 1, 1)]:
            kernels.agree({"x": x, "y": normal(*y, seed=1), "z": z}, runs=staged)
    kernels.agree({"x": normal(3, 999, 3), "y": normal(1, 999, 1), "z": normal(3)}, runs=staged)


GATE = """
    size = Abs (gate)
    power = Pow (size, exponent)
    squashed = Sigmoid (power)
    curve = Tanh (other)
    gated = Mul (x, squashed)
    y = Add (gated, curve)
"""


def test_costly_values_of_broadcast_operands_are_hoisted(build):
    text = f"g (float[a,b,c] x, float[d,e,f] gate, float[g,h,i] other) => (y, squashed) {{{GATE}}}"
    kernels = build(parse(text, exponent=np.float32(1.7)))
    assert kernels.ops == {"fused": 1}
    full = (5, 19, 67)
    shapes = list(itertools.product(*((1, size) for size in full)))
    for gate, other in itertools.product(shapes, shapes):
        kernels.variants_run()
        kernels.agree({"x": normal(*full), "gate": normal(*gate), "other": normal(*other, seed=1)})
        assert ("hoisted" in kernels.variants_run()) == (gate != full or other != full)
    kernels.agree({"x": normal(0, 19, 67), "gate": normal(1, 19, 67), "other": normal(1, 1, 1)})
    large = {"x": normal(9, 301, 67), "gate": normal(1, 301, 67), "other": normal(9, 1, 1)}
    kernels.agree(large, callers=3, runs={"pointwise", "hoisted"})


def test_an_epilogue_hoists_too(build):
    text = f"""g (float[a,b,40] rows, float[d,e,f] gate, float[g,h,i] other) => (y) {{
        x = MatMul (rows, w) {GATE} }}"""
    kernels = build(parse(text, w=normal(40, 411) / 6, exponent=np.float32(1.7)))
    assert kernels.ops == {"matmul": 1}
    for rows, gate, other in itertools.product(
        [(3, 50, 40), (1, 50, 40)], [(3, 1, 411), (1, 50, 1)], [(1, 1, 1), (3, 50, 411)]
    ):
        kernels.variants_run()
        kernels.agree({"rows": normal(*rows), "gate": normal(*gate), "other": normal(*other)})
        assert "hoisted" in kernels.variants_run()


def test_a_large_group_fits_the_stack_of_a_thread_of_musl(build):
    shapes = {f"x{n}": (11, 1) if n % 2 else (1, 3) for n in range(120)}
    inputs = ", ".join(f"float[{a},{b}] {name}" for name, (a, b) in shapes.items())
    sums = " ".join(f"s{n} = Add (s{n - 1}, x{n})" for n in range(1, 120))
    kernels = build(parse(f"g ({inputs}) => (s119) {{ s0 = Neg (x0) {sums} }}"))
    feed = {name: normal(*shape) for name, shape in shapes.items()}
    thread = threading.Thread(target=kernels.session.run, args=(None, feed))
    # The sanitizer's own frames need more.
    usual = threading.stack_size(0 if "ASAN_OPTIONS" in os.environ else 128 * 1024)
    thread.start()
    threading.stack_size(usual)
    thread.join()
    assert "pointwise/staged" in kernels.variants_run()
