import math

import numpy as np
import pytest
from helpers import normal, parse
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
    kernels = build(convolutions(LINES, "length"))
    assert kernels.ops == {"conv": len(LINES)}
    for length in AWKWARD[1:]:
        kernels.agree(feed_for(LINES, 1 + length % 2, length))
    kernels.agree(feed_for(LINES, 0, 9))
    kernels.agree(feed_for(LINES, 2, 3301), callers=2)
    kernels.refuse(feed_for(LINES, 1, 9) | {"shift": normal(1001)})


def test_two_axes(build):
    kernels = build(convolutions(IMAGES, "height,width"), options={"pack-conv": {"images": True}})
    assert kernels.ops == {"conv": len(IMAGES)}
    for sizes in [(1, 1), (1, 17), (2, 2), (3, 7), (7, 7), (16, 16), (23, 1), (9, 49), (47, 25)]:
        kernels.agree(feed_for(IMAGES, 2, *sizes))
    kernels.agree(feed_for(IMAGES, 1, 67, 701), callers=2)


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_special_value_reaches_only_its_windows(build, special):
    kernels = build(convolutions(LINES, "length"))
    feed = feed_for(LINES, 1, 101)
    for n in range(len(LINES)):
        feed[f"x{n}"][0, 0, 50] = special
    kernels.agree(feed)


def test_wrong_channels_and_short_inputs_are_refused(build):
    kernels = build(parse("g (float[a,b,c] x) => (y) { y = Conv (x, w) }", w=normal(16, 4, 5)))
    assert kernels.ops == {"conv": 1}
    kernels.refuse({"x": normal(1, 3, 20)})
    kernels.refuse({"x": normal(1, 4, 3)})
