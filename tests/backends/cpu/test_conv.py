import math
import platform

import numpy as np
import pytest
from helpers import normal, optimize_and_compare, parse
from kernel_cases import AWKWARD

# The op, its input channels, the shape of its weights, and its attributes.
LINES = [
    ("Conv", 3, (17, 3, 3), "pads = [1, 1]"),
    ("Conv", 16, (16, 16, 7), "pads = [9, 9], dilations = [3]"),
    ("Conv", 5, (1, 5, 7), "pads = [3, 3]"),
    ("Conv", 33, (50, 33, 1), ""),
    ("Conv", 1, (18, 1, 16), "strides = [8], pads = [8, 7]"),
    ("Conv", 6, (6, 1, 3), "group = 6, pads = [2, 2], dilations = [2]"),
    ("Conv", 4, (18, 2, 2), 'group = 2, auto_pad = "SAME_LOWER"'),
    ("Conv", 4, (9, 4, 3), "strides = [2], dilations = [2], pads = [4, 0]"),
    ("Conv", 130, (70, 130, 3), "pads = [1, 1]"),
    ("ConvTranspose", 8, (8, 5, 16), "strides = [8], pads = [4, 4]"),
    ("ConvTranspose", 6, (6, 9, 12), "strides = [6], pads = [3, 3], output_padding = [1]"),
    ("ConvTranspose", 4, (4, 1, 4), "strides = [2], group = 4"),
    ("ConvTranspose", 3, (3, 9, 3), ""),
]
IMAGES = [
    ("Conv", 3, (17, 3, 3, 3), "pads = [1, 1, 1, 1], strides = [2, 2]"),
    ("Conv", 20, (24, 20, 1, 1), ""),
    ("Conv", 20, (9, 20, 3, 3), "pads = [1, 1, 1, 1]"),
    ("Conv", 7, (7, 1, 5, 5), "group = 7, pads = [2, 2, 2, 2]"),
    ("Conv", 7, (7, 1, 3, 3), "group = 7, pads = [1, 1, 1, 1], strides = [2, 1]"),
    ("Conv", 4, (8, 4, 2, 3), "pads = [2, 0, 0, 4], dilations = [2, 2], strides = [1, 3]"),
    ("Conv", 4, (10, 4, 1, 1), "strides = [2, 2]"),
    ("ConvTranspose", 5, (5, 6, 2, 2), "strides = [2, 2]"),
    ("ConvTranspose", 5, (5, 1, 4, 2), "strides = [2, 2], pads = [1, 0, 0, 0]"),
]
# These go by Winograd's algorithm, once they are long enough.
WINOGRAD_LINES = [
    ("Conv", 24, (25, 24, 3), "pads = [1, 1]"),
    ("Conv", 25, (24, 25, 5), "pads = [4, 4], dilations = [2]"),
    ("Conv", 70, (40, 70, 7), "pads = [18, 0], dilations = [3]"),
    ("Conv", 24, (24, 24, 3), "pads = [4, 4], dilations = [4]"),
    ("Conv", 41, (81, 41, 11), "pads = [25, 25], dilations = [5]"),
    ("Conv", 24, (24, 24, 3), "pads = [19, 19], dilations = [19]"),
]
WINOGRAD_IMAGES = [
    ("Conv", 24, (25, 24, 3, 3), "pads = [1, 1, 1, 1]"),
    ("Conv", 25, (24, 25, 5, 2), "pads = [4, 3, 4, 0], dilations = [2, 3]"),
    ("Conv", 24, (24, 24, 1, 7), "pads = [0, 3, 0, 3]"),
    ("Conv", 24, (24, 24, 1, 3), "pads = [1, 3, 0, 3], dilations = [1, 3]"),
    ("Conv", 24, (33, 24, 3, 1), "pads = [1, 0, 1, 0]"),
]

FORCED = {"pack-conv": {"images": True, "winograd": True, "regions": False}}


def convolutions(cases, dims):
    """Every other one has a bias, and every third a residual and an activation after it."""
    inputs, body, stored = [], [], {}
    for n, (op, channels, shape, attributes) in enumerate(cases):
        stored[f"w{n}"] = normal(*shape) / np.float32(math.sqrt(math.prod(shape[1:])))
        operands = f"x{n}, w{n}"
        if n % 2 == 0 and not (op == "ConvTranspose" and "group" in attributes):
            stored[f"b{n}"] = normal(shape[op == "ConvTranspose"])
            operands += f", b{n}"
        inputs.append(f"float[batch,{channels},{dims}] x{n}")
        call = f"{op} <{attributes}> ({operands})" if attributes else f"{op} ({operands})"
        tail = f"r{n} = Add (c{n}, shift) y{n} = LeakyRelu (r{n})"
        body.append(f"c{n} = {call} {tail}" if n % 3 == 0 else f"y{n} = {call}")
    results = ", ".join(f"y{n}" for n in range(len(cases)))
    signature = f"({', '.join(inputs)}, float[k] shift) => ({results})"
    return parse(f"g {signature} {{ {' '.join(body)} }}", **stored)


def feed_for(cases, batch, *sizes):
    feed = {f"x{n}": normal(batch, case[1], *sizes) for n, case in enumerate(cases)}
    return feed | {"shift": normal(1)}


def test_one_axis(build):
    kernels = build(convolutions(LINES, "length"), options={"pack-conv": {"images": True}})
    assert kernels.ops == {"conv": len(LINES)}
    for length in AWKWARD[1:]:
        kernels.agree(feed_for(LINES, 1 + length % 2, length))
    assert kernels.variants_run() >= {"conv/direct", "conv/by-filter", "conv/tiny"}
    kernels.agree(feed_for(LINES, 0, 9), runs=set())
    kernels.agree(feed_for(LINES, 2, 3301), callers=2)
    kernels.refuse(feed_for(LINES, 1, 9) | {"shift": normal(1001)})


def test_two_axes(build):
    kernels = build(
        convolutions(IMAGES, "height,width"),
        options={"pack-conv": {"images": True, "regions": False}},
    )
    assert kernels.ops == {"conv": len(IMAGES)}
    for sizes in [(1, 1), (1, 17), (2, 2), (3, 7), (7, 7), (16, 16), (23, 1), (9, 49), (47, 25)]:
        kernels.agree(feed_for(IMAGES, 2, *sizes))
    kernels.agree(feed_for(IMAGES, 1, 67, 701), callers=2)
    assert kernels.variants_run() == {"conv/direct", "conv/by-filter", "conv/tiny"}


def test_winograd_on_one_axis(build):
    kernels = build(convolutions(WINOGRAD_LINES, "length"), options=FORCED)
    assert kernels.ops == {"conv": len(WINOGRAD_LINES)}
    for length in (1, 95, 96, 97, 113, 152, 191, 240, 241, 289, 383, 384, 385, 673, 1021):
        runs = {"conv/winograd"} if length >= 384 else None
        kernels.agree(feed_for(WINOGRAD_LINES, 1 + length % 2, length), runs=runs)
    kernels.agree(feed_for(WINOGRAD_LINES, 0, 200))
    kernels.agree(feed_for(WINOGRAD_LINES, 1, 3301), callers=2, runs={"conv/winograd"})


def test_winograd_on_two_axes(build):
    kernels = build(convolutions(WINOGRAD_IMAGES, "height,width"), options=FORCED)
    assert kernels.ops == {"conv": len(WINOGRAD_IMAGES)}
    # Just large enough for Winograd: with narrow vectors, and with AVX-512.
    narrow = [(1, 97), (97, 1), (49, 2), (33, 3), (25, 4), (17, 7), (8, 13), (3, 33)]
    wide = [(1, 389), (389, 1), (193, 2), (131, 3), (97, 4), (59, 7), (3, 131), (47, 25)]
    for sizes in narrow + wide:
        kernels.agree(feed_for(WINOGRAD_IMAGES, 2, *sizes))
        assert "conv/winograd" in kernels.variants_run() or sizes in narrow, sizes
    kernels.agree(feed_for(WINOGRAD_IMAGES, 1, 19, 401), callers=2, runs={"conv/winograd"})


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_special_value_reaches_only_its_windows(build, special):
    cases = LINES + WINOGRAD_LINES
    kernels = build(convolutions(cases, "length"), options=FORCED)
    feed = feed_for(cases, 1, 401)
    for n in range(len(cases)):
        feed[f"x{n}"][0, 0, 50] = special
    kernels.agree(feed)


def test_an_outlier_does_not_round_what_lies_outside_its_windows(build):
    kernels = build(convolutions(WINOGRAD_LINES, "length"), options=FORCED)
    feed = feed_for(WINOGRAD_LINES, 1, 400)
    before = kernels.session.run(None, feed)
    assert kernels.variants_run() == {"conv/winograd"}
    for position in range(140, 146):
        changed = {name: array.copy() for name, array in feed.items()}
        for n in range(len(WINOGRAD_LINES)):
            changed[f"x{n}"][..., position] = 1e20
        results = (session.run(None, changed) for session in (kernels.original, kernels.session))
        for calm, expected, actual in zip(before, *results, strict=True):
            outside = np.abs(expected).max(axis=1, keepdims=True) < 1e10
            np.testing.assert_array_equal(actual * outside, calm * outside)


def test_subnormals_are_dropped_only_where_they_cannot_matter(build):
    weights = normal(40, 24, 3)
    weights[:, 1::2] *= np.float32(1e-39)
    model = parse("g (float[a,24,n] x) => (y) { y = Conv <pads = [1, 1]> (x, w) }", w=weights)
    kernels = build(model)
    assert kernels.ops == {"conv": 1}
    for length in (1, 7, 33, 301):
        kernels.agree({"x": normal(2, 24, length)})
        assert ("conv/flushed" in kernels.variants_run()) == (platform.machine() == "x86_64"), (
            length
        )

    def results(x):
        return (s.run(None, {"x": x})[0] for s in (kernels.original, kernels.session))

    # In a few positions only the subnormal weights meet anything.
    for size in (1e3, 1e20, 1e38):
        x = normal(1, 24, 301)
        x[..., 298:] = 0
        x[0, 1, 300] = size
        expected, actual = results(x)
        assert np.count_nonzero(expected[..., 299:]) == 80
        np.testing.assert_allclose(actual[..., 299:], expected[..., 299:], rtol=1e-5)
    x[0, 1, 300] = np.inf
    expected, actual = results(x)
    assert np.isinf(expected[..., 299:]).all()
    np.testing.assert_array_equal(actual[..., 299:], expected[..., 299:])
    assert np.float32(1e-39) * np.float32(2) > 0, "the caller's mode is restored"


def test_wrong_channels_and_short_inputs_are_refused(build):
    kernels = build(parse("g (float[a,b,c] x) => (y) { y = Conv (x, w) }", w=normal(16, 4, 5)))
    assert kernels.ops == {"conv": 1}
    kernels.refuse({"x": normal(1, 3, 20)})
    kernels.refuse({"x": normal(1, 4, 3)})


def test_an_empty_auto_pad_leaves_the_pads_in_force(build):
    text = 'g (float[1,16,n] x) => (y) { y = Conv <auto_pad = "", pads = [1, 2]> (x, w) }'
    kernels = build(parse(text, w=normal(16, 16, 3) / 7))
    assert kernels.ops == {"conv": 1}
    kernels.agree({"x": normal(1, 16, 20)})


def test_weights_that_are_not_finite_are_left_alone():
    w = normal(8, 16, 4)
    w[0, 0, 0] = np.inf
    text = "g (float[n,8,m] x) => (y) { y = ConvTranspose <pads = [1, 1], strides = [2]> (x, w) }"
    assert optimize_and_compare(parse(text, w=w), [{"x": normal(1, 8, 9)}]).groups == 0
