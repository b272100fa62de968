import itertools

import numpy as np
import pytest
from helpers import normal, parse
from kernel_cases import AWKWARD


def test_softmax_and_spelled_out_norm(build):
    model = parse("""
        g (float[a,b,n] x, float[c,1,m] mask) => (weights, logs, normal)
        <float half = {0.5}, float tiny = {1e-6}, int64[1] last = {-1}>
        {
            scaled = Mul (x, half)
            masked = Add (scaled, mask)
            weights = Softmax (masked)
            negated = Neg (x)
            logs = LogSoftmax (negated)
            square = Mul (x, x)
            mean = ReduceMean (square, last)
            padded = Add (mean, tiny)
            root = Sqrt (padded)
            normal = Div (x, root)
        }""")
    kernels = build(model)
    assert set(kernels.ops) == {"fused"}
    for rows, length in itertools.product((0, 1, 3), AWKWARD):
        for mask in ((1, 1, 1), (2, 1, length)):
            kernels.agree({"x": normal(2, rows, length), "mask": normal(*mask)})
    kernels.agree({"x": normal(2, 3, 1), "mask": normal(2, 1, 40)})
    for special in (-np.inf, np.nan, -3e38):
        mask = normal(2, 1, 21)
        mask[0, 0, 5:] = mask[1] = special
        kernels.agree({"x": normal(2, 3, 21), "mask": mask})
    kernels.agree({"x": normal(5, 211, 131), "mask": normal(5, 1, 131)}, callers=3, runs={"rows"})
    kernels.refuse({"x": normal(2, 3, 20), "mask": normal(2, 1, 21)})


def test_norms(build):
    text = """
        g (float[a,b,37] x, float[c,d,37] skip, float[e,3,h,w] image) => (sum, y, rms, z) {
            sum = Add (x, skip)
            y = LayerNormalization (sum, gain, shift)
            rms = RMSNormalization (x, gain)
            normal = InstanceNormalization (image, channel_gain, channel_shift)
            z = Relu (normal)
        }"""
    vectors = {"gain": normal(37), "shift": normal(37, seed=1)}
    vectors |= {"channel_gain": normal(3), "channel_shift": normal(3, seed=1)}
    kernels = build(parse(text, opset=23, **vectors))
    assert set(kernels.ops) == {"fused"}
    for size in AWKWARD[1:]:
        feed = {"x": normal(2, size, 37), "skip": normal(2, 1, 37), "image": normal(2, 3, 5, size)}
        kernels.agree(feed)
    large = {"x": normal(9, 401, 37), "skip": normal(1, 1, 37), "image": normal(2, 3, 101, 211)}
    kernels.agree(large, callers=3, runs={"rows"})  # From memory, these rows go in order.
    kernels.agree(large | {"x": normal(9, 201, 37)}, callers=3, runs={"rows", "rows/across"})


def test_a_reduction_that_nothing_spreads_again_keeps_its_shape(build):
    model = parse("""
        g (float[a,40] x) => (mean, root) <int64[1] last = {-1}> {
            squashed = Tanh (x)
            square = Mul (squashed, squashed)
            mean = ReduceMean (square, last)
            total = ReduceSum (square, last)
            root = Sqrt (total)
        }""")
    kernels = build(model)
    assert kernels.ops == {"fused": 1, "ReduceMean": 1, "ReduceSum": 1, "Sqrt": 1}
    kernels.agree({"x": normal(3, 40)})


@pytest.mark.parametrize("length", [23, 768, 100_003])
def test_a_constant_row_gives_zeros_and_a_large_mean_costs_no_accuracy(build, length):
    text = """
        g (float[a,3,n] x) => (layer, instance, spelled_out)
        <float[3] ones = {1, 1, 1}, float[3] zeros = {0, 0, 0}, float tiny = {1e-12},
         int64[1] last = {-1}>
        {
            layer = LayerNormalization <epsilon = 1e-12> (x, gain)
            instance = InstanceNormalization <epsilon = 1e-12> (x, ones, zeros)
            mean = ReduceMean (x, last)
            centred = Sub (x, mean)
            square = Mul (centred, centred)
            variance = ReduceMean (square, last)
            padded = Add (variance, tiny)
            root = Sqrt (padded)
            spelled_out = Div (centred, root)
        }"""
    kernels = build(parse(text, gain=np.ones(length, np.float32)))
    assert set(kernels.ops) == {"fused"}

    def assert_near_exact(x, bound):
        x = np.tile(x, (3 if length == 23 else 1, 1, 1))  # Enough short rows go across the lanes.
        centred = x - x.mean(-1, np.float64, keepdims=True)
        exact = centred / np.sqrt(np.mean(centred**2, -1, keepdims=True) + 1e-12)
        for result in kernels.session.run(None, {"x": x}):
            np.testing.assert_allclose(result, exact, bound, bound)

    levels = np.array([3.3, -0.1, 1e4 / 3, 1e-20, 7e30, 0], "f").reshape(2, 3, 1)
    assert_near_exact(np.repeat(levels, length, -1), 0)
    assert_near_exact(normal(2, 3, length) + np.float32(1000), 4e-5)  # half an ulp of the mean
    outlier_first = normal(2, 3, length)
    outlier_first[..., 0] = 100
    assert_near_exact(outlier_first, 1e-5)


def test_centring_keeps_infinities(build):
    text = """g (float[a,n] x) => (y) <int64[1] last = {-1}> {
        mean = ReduceMean (x, last)
        y = Sub (x, mean)
    }"""
    kernels = build(parse(text))
    assert kernels.ops == {"fused": 1}
    x = normal(4, 21)
    x[0, 0], x[1, 5], x[2, 0] = np.inf, -np.inf, np.nan
    kernels.agree({"x": x})


def test_short_rows_go_across_the_lanes(build):
    model = parse("""
        g (float[a,b,n] x, bool[c,d,m] hidden, int64[e,f,l] count) => (weights, large)
        <float low = {-1e4}, float half = {0.5}>
        {
            offset = Cast <to = 1> (count)
            sum = Add (x, offset)
            masked = Where (hidden, low, sum)
            weights = Softmax (masked)
            large = Greater (weights, half)
        }""")
    kernels = build(model)
    assert kernels.ops == {"fused": 1}
    for length, rows in itertools.product((*AWKWARD[1:-2], 48), (9, 37)):
        for other in [(1, 1, length), (3, 1, length), (3, rows, 1)]:
            hidden, count = normal(*other) > 1, (normal(*other, seed=1) * 2).astype(np.int64)
            feed = {"x": normal(3, rows, length), "hidden": hidden, "count": count}
            kernels.agree(feed, runs={"rows", "rows/across"})
    x = normal(2, 40_001, 2)
    x[0, 0, 0], x[0, 1, 1], x[0, 2, 0], x[0, 3] = np.nan, np.inf, -np.inf, -np.inf
    feed = {"x": x, "hidden": np.zeros((1, 1, 1), bool), "count": np.ones((2, 1, 2), np.int64)}
    kernels.agree(feed, callers=2, runs={"rows", "rows/across"})


def test_rows_that_are_proven_short_get_a_kernel(build):
    text = """g (float[a,2] pairs, float[b,5] x) => (active, z) {
        y = LogSoftmax (pairs) active = Relu (y) z = LayerNormalization (x, gain) }"""
    kernels = build(parse(text, gain=normal(5)))
    assert kernels.ops == {"fused": 2}
    for rows in (1, 9, 100):
        kernels.agree(
            {"pairs": normal(rows, 2), "x": normal(rows, 5)}, runs={"rows", "rows/across"}
        )


def test_costly_values_are_kept_between_loops_or_hoisted(build):
    model = parse("""
        g (float[a,n] x, float[b,m] gate) => (y) {
            squashed = Tanh (x)
            factor = Sigmoid (gate)
            gated = Mul (squashed, factor)
            y = Softmax (gated)
        }""")
    kernels = build(model)
    assert kernels.ops == {"fused": 1}
    for length in (*AWKWARD[1:], 160, 171):
        kernels.agree({"x": normal(3, length), "gate": normal(3, length, seed=1)})
    for length, runs in [(131, {"rows"}), (21, {"rows", "rows/across"})]:
        for gate in [(1, length), (50, 1)]:
            kernels.agree({"x": normal(50, length), "gate": normal(*gate)}, runs=runs | {"hoisted"})
