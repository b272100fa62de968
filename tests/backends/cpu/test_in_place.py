"""Through IOBinding, a caller gives one buffer as an input and as an output."""

import itertools

from helpers import normal, parse

SHIFTS = (0, 5)


def test_broadcast_with_two_outputs(build):
    text = "g (float[a,n] h, float[b,n] x) => (sum, y) { sum = Add (h, x) y = Mul (sum, h) }"
    kernels = build(parse(text))
    assert kernels.ops == {"fused": 1}
    for rows, length in itertools.product((1, 3), (1, 21, 40001)):
        feed = {"h": normal(rows, length), "x": normal(3, length, seed=1)}
        for source, result, shift in itertools.product(feed, ("sum", "y"), SHIFTS):
            kernels.agree_in_place(feed, source, result, shift)


def test_halves_that_change_places(build):
    model = parse("""
        g (float[a,n] h) => (y) {
            left, right = Split <axis = 1, num_outputs = 2> (h)
            first = Sub (right, left)
            second = Mul (left, right)
            y = Concat <axis = 1> (first, second)
        }""")
    kernels = build(model)
    assert kernels.ops == {"fused": 1}
    for length, shift in itertools.product((2, 42, 1026), SHIFTS):
        kernels.agree_in_place({"h": normal(3, length)}, "h", "y", shift)


def test_rows(build):
    kernels = build(parse("g (float[a,n] h) => (y) { e = Neg (h) y = Softmax (e) }"))
    assert kernels.ops == {"fused": 1}
    for length, shift in itertools.product((3, 21, 1001), SHIFTS):
        kernels.agree_in_place({"h": normal(3, length)}, "h", "y", shift)


def test_matmul_with_a_residual(build):
    text = "g (float[n,301] h) => (y) { p = MatMul (h, w) y = Add (p, h) }"
    kernels = build(parse(text, w=normal(301, 301) / 18))
    assert kernels.ops == {"matmul": 1}
    for rows, shift in itertools.product((1, 150), SHIFTS):
        kernels.agree_in_place({"h": normal(rows, 301)}, "h", "y", shift)


def test_convolution_with_a_residual(build):
    text = "g (float[1,40,n] h) => (y) { c = Conv <pads = [1, 1]> (h, w) y = Add (c, h) }"
    kernels = build(parse(text, w=normal(40, 40, 3) / 11))
    assert kernels.ops == {"conv": 1}
    for length, shift in itertools.product((5, 3001), SHIFTS):
        kernels.agree_in_place({"h": normal(1, 40, length)}, "h", "y", shift)


def test_attention(build):
    model = parse("""
        g (float[b,n,d] query, float[b,n,d] key, float[b,n,d] value, float[n,n] mask) => (y) {
            turned = Transpose <perm = [0, 2, 1]> (key)
            products = MatMul (query, turned)
            scores = Add (products, mask)
            weights = Softmax (scores)
            y = MatMul (weights, value)
        }""")
    kernels = build(model)
    assert kernels.ops == {"attention": 1}
    names = ("query", "key", "value")
    feed = {name: normal(2, 50, 9, seed=seed) for seed, name in enumerate(names)}
    feed["mask"] = normal(50, 50)
    for source, shift in itertools.product(feed, SHIFTS):
        kernels.agree_in_place(feed, source, "y", shift)
