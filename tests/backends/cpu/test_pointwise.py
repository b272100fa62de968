import itertools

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
