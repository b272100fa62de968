import math
import os
import platform

import numpy as np
import pytest
from helpers import normal, optimize_and_compare, parse
from random_regions import random_network

SIZES = [(1, 1), (1, 17), (2, 2), (3, 7), (7, 7), (8, 9), (14, 14), (16, 16), (23, 1), (25, 47)]
SAME = "pads = [1, 1, 1, 1]"


def weights(*shape):
    return normal(*shape) / np.float32(math.sqrt(math.prod(shape[1:])))


def after_convolution(*bodies, channels=20, opset=21, **stored):
    """Each body gives an output `y` of its own, from the result `c` of one convolution."""
    numbered = [body.replace("y", f"y{n}", 1).replace("#", str(n)) for n, body in enumerate(bodies)]
    results = ", ".join(f"y{n}" for n in range(len(bodies)))
    text = f"g (float[n,5,h,v] x) => ({results}) {{ c = Conv (x, w) {' '.join(numbered)} }}"
    return parse(text, opset=opset, w=weights(channels, 5, 1, 1), **stored)


def layers(cases):
    """Each has an input of its own. Every other one has a bias, and every third a Clip."""
    inputs, body, stored = [], [], {"low": np.float32(-0.5), "high": np.float32(0.75)}
    for n, (op, channels, shape, attributes) in enumerate(cases):
        stored[f"w{n}"] = weights(*shape)
        if n % 2 == 0:
            stored[f"b{n}"] = normal(shape[op == "ConvTranspose"])
        inputs.append(f"float[batch,{channels},height,width] x{n}")
        call = f"{op} <{attributes}> (x{n}, w{n}{f', b{n}' * (n % 2 == 0)})".replace("<>", "")
        body.append(
            f"c{n} = {call} y{n} = Clip (c{n}, low, high)" if n % 3 == 0 else f"y{n} = {call}"
        )
    results = ", ".join(f"y{n}" for n in range(len(cases)))
    return parse(f"g ({', '.join(inputs)}) => ({results}) {{ {' '.join(body)} }}", **stored)


def feed_for(cases, batch, *sizes):
    return {f"x{n}": normal(batch, case[1], *sizes) for n, case in enumerate(cases)}


def depthwise(channels, taps, attributes=""):
    pads = f"pads = {[taps // 2] * 4}" if "pad" not in attributes else ""
    listed = ", ".join(filter(None, [f"group = {channels}", pads, attributes]))
    return "Conv", channels, (channels, 1, taps, taps), listed


DIRECT = [
    ("Conv", 3, (17, 3, 3, 3), f"{SAME}, strides = [2, 2]"),
    ("Conv", 1, (8, 1, 3, 9), "pads = [1, 4, 1, 4]"),
    ("Conv", 2, (8, 2, 5, 5), 'auto_pad = "SAME_UPPER", strides = [2, 3]'),
    ("Conv", 4, (9, 4, 2, 2), 'auto_pad = "SAME_LOWER", strides = [3, 2]'),
    ("Conv", 20, (24, 20, 1, 1), ""),
    ("Conv", 128, (40, 128, 1, 1), "strides = [2, 2]"),
    ("Conv", 9, (56, 9, 1, 1), "pads = [2, 0, 0, 3]"),
    ("Conv", 7, (8, 7, 2, 3), "pads = [2, 0, 0, 4], dilations = [2, 2], strides = [1, 3]"),
    ("Conv", 50, (130, 50, 3, 3), "pads = [2, 2, 2, 2], dilations = [2, 2]"),
    ("Conv", 12, (30, 4, 3, 3), f"{SAME}, group = 3"),
    ("Conv", 32, (32, 16, 1, 1), "group = 2"),
    ("Conv", 16, (8, 16, 3, 5), "pads = [4, 7, 1, 6]"),
    ("Conv", 390, (16, 390, 2, 2), f"{SAME}, strides = [2, 1]"),
    ("Conv", 40, (16, 40, 3, 3), "pads = [12, 12, 12, 12], dilations = [12, 12]"),
    ("Conv", 240, (240, 24, 3, 3), f"{SAME}, group = 10"),
]
DEPTHWISE = [
    *(depthwise(24, taps) for taps in (3, 5, 7)),
    *(depthwise(9, taps, "strides = [2, 2]") for taps in (3, 5, 7)),
    depthwise(130, 3, 'auto_pad = "SAME_UPPER", strides = [2, 2]'),
    depthwise(16, 3, "pads = [3, 3, 3, 3], dilations = [3, 3]"),
    depthwise(16, 3, "pads = [5, 40, 4, 9]"),
    ("Conv", 17, (17, 1, 1, 11), "group = 17, pads = [0, 5, 0, 5]"),
]
TRANSPOSED = [
    ("ConvTranspose", 5, (5, 9, 2, 2), "strides = [2, 2]"),
    ("ConvTranspose", 20, (20, 16, 4, 4), f"strides = [2, 2], {SAME}"),
    ("ConvTranspose", 3, (3, 70, 3, 3), f"strides = [2, 2], {SAME}, output_padding = [1, 1]"),
    ("ConvTranspose", 7, (7, 8, 1, 2), "strides = [3, 4]"),
    ("ConvTranspose", 6, (6, 8, 3, 2), "dilations = [2, 3], pads = [0, 1, 2, 0]"),
]
TAKE_ALL = {"pack-conv": {"images": True}}
WITH_WINOGRAD = {"pack-conv": {"images": True, "winograd": True}}
WINOGRAD = [
    ("Conv", 16, (16, 16, 3, 3), SAME),
    ("Conv", 19, (41, 19, 3, 3), "pads = [0, 3, 2, 1]"),
    ("Conv", 70, (100, 70, 3, 3), SAME),
]


@pytest.mark.parametrize(
    ("cases", "variants"),
    [
        (DIRECT, {"region/direct", "region/spanning"}),
        (DEPTHWISE, {"region/depthwise", "region/depthwise-any"}),
        (TRANSPOSED, {"region/transposed"}),
        (WINOGRAD, {"region/direct", "region/winograd"}),
    ],
    ids=["direct", "depthwise", "transposed", "winograd"],
)
def test_layers(build, cases, variants):
    kernels = build(layers(cases), options=WITH_WINOGRAD)
    assert kernels.ops == {"region": len(cases)}
    for index, sizes in enumerate(SIZES):
        kernels.agree(feed_for(cases, 1 + index % 3, *sizes))
    kernels.agree(feed_for(cases, 2, 45, 67), callers=2)
    assert kernels.variants_run() - {"region/map", "region/bands", "region/uneven"} == variants
    kernels.agree(feed_for(cases, 0, 9, 9), runs=set())


def test_a_window_as_wide_as_the_image_is_one_run(build):
    spanning = [
        ("Conv", 1, (20, 1, 3, 13), ""),
        ("Conv", 3, (8, 3, 2, 13), "strides = [2, 3]"),
        ("Conv", 16, (50, 16, 4, 13), ""),
    ]
    others = [
        ("Conv", 1, (8, 1, 3, 13), "pads = [1, 0, 0, 0]"),
        ("Conv", 1, (8, 1, 3, 13), "pads = [0, 0, 1, 0]"),
        ("Conv", 1, (8, 1, 3, 13), "pads = [0, 1, 0, 0], strides = [1, 2]"),
        ("Conv", 1, (8, 1, 3, 13), "pads = [0, 0, 0, 1]"),
        ("Conv", 1, (8, 1, 2, 13), "dilations = [2, 1]"),
        ("Conv", 9, (8, 9, 2, 13), ""),  # Its pixels are padded to whole vectors.
    ]
    kernels = build(layers(spanning + others), options=TAKE_ALL)
    assert kernels.ops == {"region": len(spanning + others)}
    for batch, height in [(1, 4), (5, 4), (3, 9), (2, 301)]:
        kernels.agree(feed_for(spanning + others, batch, height, 13), callers=2)
        assert "region/spanning" in kernels.variants_run()
    kernels.agree(feed_for(spanning + others, 2, 9, 14))
    assert "region/spanning" not in kernels.variants_run()


def test_a_window_does_not_span_an_image_that_lies_in_a_wider_one(build):
    model = after_convolution(
        "y = Conv (c, wide)",
        "d = Conv (c, mix) y = Concat <axis = 1> (c, d)",
        "low, high = Split <axis = 1, num_outputs = 2> (c) y = Conv (high, half)",
        channels=32,
        wide=weights(8, 32, 4, 40),
        mix=weights(16, 32, 1, 1),
        half=weights(8, 16, 4, 40),
    )
    kernels = build(model, options=TAKE_ALL)
    assert kernels.ops == {"region": 1}
    kernels.agree({"x": normal(2, 5, 120, 40)})
    assert "region/spanning" not in kernels.variants_run()


@pytest.mark.parametrize("special", [np.nan, np.inf, 1e30, 1e5])
def test_an_outlier_reaches_only_its_windows(build, special):
    kernels = build(layers([("Conv", 16, (16, 16, 3, 3), SAME)] * 2), options=WITH_WINOGRAD)
    calm = feed_for(WINOGRAD[:1] * 2, 2, 18, 21)
    kernels.agree(calm, runs={"region/winograd"})
    for y, x in [(0, 0), (3, 4), (4, 7), (9, 9), (17, 20), (16, 19)]:
        feed = calm | {"x1": calm["x1"].copy()}
        feed["x1"][1, 5, y, x] = special
        expected, actual = (s.run(None, feed)[1] for s in (kernels.original, kernels.session))
        assert "region/uneven" in kernels.variants_run()
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=5e-5)


def test_empty_images(build):
    text = """g (float[n,8,h,v] x, float[m,16,i,u] other) => (y) {
        c = ConvTranspose (x, w, b) y = Concat <axis = 1> (c, other) }"""
    kernels = build(parse(text, w=weights(8, 16, 3, 3), b=normal(16)))
    for height, width in [(0, 2), (2, 0), (0, 0)]:
        feed = {"x": normal(2, 8, height, width), "other": normal(2, 16, height + 2, width + 2)}
        kernels.agree(feed)
        assert "region/transposed" in kernels.variants_run()
    kernels.agree({"x": normal(0, 8, 2, 2), "other": normal(0, 16, 7, 1)})
    kernels.refuse({"x": normal(1, 8, 2, 2), "other": normal(1, 16, 4, 3)})


def test_the_maximum_of_minus_infinity(build):
    windows = ["[2, 2]", "[2, 2], strides = [1, 3]", "[3, 3], pads = [1, 1, 1, 1]", "[9, 9]"]
    pools = (f"y = MaxPool <kernel_shape = {window}> (c)" for window in windows)
    kernels, x = build(after_convolution(*pools)), normal(1, 5, 9, 9)
    x[:, 0] = np.inf
    kernels.agree({"x": x})
    assert "region/pool" in kernels.variants_run()


def test_zeros_beside_a_shape_stay_zeros(build):
    model = parse(
        f"g (float[1,16,20,20] x) => (y) {{ y = Conv <{SAME}> (x, w) }}", w=weights(16, 16, 3, 3)
    )
    kernels, x = build(model, options=WITH_WINOGRAD), np.zeros((1, 16, 20, 20), np.float32)
    x[..., 6:13, 3:10] = normal(16, 7, 7)
    expected, actual = (s.run(None, {"x": x})[0] for s in (kernels.original, kernels.session))
    assert kernels.variants_run() == {"region/winograd", "region/uneven"}
    np.testing.assert_array_equal(actual == 0, expected == 0)


@pytest.mark.parametrize(
    ("size", "variant"), [((48, 48), "region/direct"), ((900,), "conv/direct")]
)
def test_counts_and_ties_stay_exact_by_default(build, size, variant):
    window = (3,) * len(size)
    text = f"g (float{[1, 96, *size]} x) => (count, y) {{ count = Conv (x, ones) y = Conv (x, w) }}"
    kernels = build(parse(text, ones=np.ones((96, 96, *window), "f"), w=normal(96, 96, *window)))
    mask = (normal(1, 96, *size) > 0).astype("f")
    expected, actual = (s.run(None, {"x": mask})[0] for s in (kernels.original, kernels.session))
    np.testing.assert_array_equal(actual, expected)
    assert variant in kernels.variants_run()
    flat = np.zeros_like(mask) + normal(1, 96, *(1 for _ in size))
    y = kernels.session.run(None, {"x": flat})[1].reshape(96, -1)
    assert (y == y[:, :1]).all()


@pytest.mark.parametrize("opset", [17, 21])
def test_pools(build, opset):
    model = after_convolution(
        f"y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], {SAME}> (c)",
        "y = MaxPool <kernel_shape = [5, 5], pads = [2, 2, 2, 2]> (c)",
        "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (c)",
        f"y = MaxPool <kernel_shape = [2, 2], strides = [2, 2], {SAME}, ceil_mode = 1> (c)",
        'y = MaxPool <kernel_shape = [2, 3], strides = [2, 2], auto_pad = "SAME_LOWER"> (c)',
        f"y = AveragePool <kernel_shape = [3, 3], {SAME}> (c)",
        f"y = AveragePool <kernel_shape = [3, 2], {SAME}, count_include_pad = 1> (c)",
        "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], count_include_pad = 1> (c)",
        "y = AveragePool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (c)",
        'y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER"> (c)',
        "y = GlobalAveragePool (c)",
        channels=70,
        opset=opset,
    )
    kernels = build(model)
    assert kernels.ops == {"region": 1}
    for sizes in [(2, 2), (3, 7), (4, 4), (5, 5), (8, 9), (25, 46)]:
        kernels.agree({"x": normal(2, 5, *sizes)})
    assert kernels.variants_run() >= {"region/pool", "region/global-average"}


def test_resizes(build):
    nearest = [("asymmetric", "floor"), ("half_pixel", "round_prefer_ceil")]
    nearest += [("half_pixel", "round_prefer_floor"), ("pytorch_half_pixel", "round_prefer_floor")]
    linear = ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
    modes = [f'coordinate_transformation_mode = "{a}", nearest_mode = "{b}"' for a, b in nearest]
    modes += [f'coordinate_transformation_mode = "{name}", mode = "linear"' for name in linear]
    scales = {"twice": [1, 1, 2, 2], "odd": [1, 1, 7, 3], "wide": [1, 1, 1, 4]}
    bodies = [f'y = Resize <{mode}> (c, "", {name})' for mode in modes for name in scales]
    kernels = build(after_convolution(*bodies, **{k: np.float32(v) for k, v in scales.items()}))
    assert kernels.ops == {"region": 1}
    for sizes in SIZES:
        kernels.agree({"x": normal(2, 5, *sizes)})
    assert kernels.variants_run() >= {"region/nearest", "region/linear"}


def test_a_map_broadcasts_what_the_sizes_turn_out_to_be(build):
    text = """g (float[a,5,b,c] x, float[d,20,e,f] other) => (y) {
        c = Conv (x, w) s = PRelu (c, slope) sum = Add (other, s) y = Tanh (sum) }"""
    kernels = build(parse(text, w=weights(20, 5, 1, 1), slope=normal(20, 1, 1)), options=TAKE_ALL)
    assert kernels.ops == {"region": 1}
    shapes = [(n, h, v) for n in (1, 3) for h in (1, 4) for v in (1, 5)]
    for n, h, v in shapes:
        for other in shapes:
            feed = {"x": normal(n, 5, h, v), "other": normal(other[0], 20, *other[1:])}
            kernels.agree(feed, runs={"region/direct", "region/map"})
    kernels.refuse({"x": normal(1, 5, 4, 4), "other": normal(1, 20, 4, 3)})


@pytest.mark.parametrize(("channels", "copies"), [(32, set()), (26, {"region/concat"})])
def test_a_concat_of_whole_panels_copies_nothing(build, channels, copies):
    text = """g (float[n,5,h,v] x) => (y) {
        c = Conv (x, w) a, b = Split <axis = 1, num_outputs = 2> (c) d = Tanh (b)
        inner = Concat <axis = 1> (a, b, d) e = Sin (inner) y = Concat <axis = 1> (e, inner) }"""
    kernels = build(parse(text, w=weights(channels, 5, 1, 1)))
    assert kernels.ops == {"region": 1}
    kernels.agree({"x": normal(2, 5, 6, 7)}, runs={"region/direct", "region/map"} | copies)


def test_channels_last_ops(build):
    text = """g (float[n,h,v,3] x) => (y, last) {
        first = Transpose <perm = [0, 3, 1, 2]> (x) c = Conv <pads = [1, 1, 1, 1]> (first, w)
        t = Transpose <perm = [0, 2, 3, 1]> (c) normed = LayerNormalization (t, scale, bias)
        p = MatMul (normed, m) last = Add (p, bias) back = Transpose <perm = [0, 3, 1, 2]> (last)
        norm = BatchNormalization (back, scale, bias, mean, variance) y = Add (norm, c) }"""
    vectors = {name: normal(21) for name in ("scale", "bias", "mean")}
    stored = {"w": weights(21, 3, 3, 3), "m": weights(21, 21), "variance": normal(21) ** 2 + 1}
    kernels = build(parse(text, **vectors, **stored))
    assert kernels.ops == {"region": 1}
    for sizes in SIZES:
        kernels.agree({"x": normal(2, *sizes, 3)})


def test_a_chain_runs_in_bands(build):
    text = f"""g (float[n,8,h,v] x) => (y) {{
        a = Conv (x, expand) b = HardSwish (a)
        c = Conv <group = 48, {SAME}, strides = [2, 2]> (b, d)
        e = Conv <{SAME}> (c, w) f = Resize <mode = "linear"> (e, "", twice)
        g = ConvTranspose <strides = [2, 2], {SAME}> (f, t)
        y = MaxPool <kernel_shape = [3, 3]> (g) }}"""
    shapes = {"expand": (48, 8, 1, 1), "d": (48, 1, 3, 3), "w": (16, 48, 3, 3), "t": (16, 8, 4, 4)}
    stored = {name: weights(*shape) for name, shape in shapes.items()}
    kernels = build(parse(text, twice=np.float32([1, 1, 2, 2]), **stored))
    for shape in [(1, 8, 131, 90), (3, 8, 61, 70), (70, 8, 14, 13), (4, 8, 7, 2100)]:
        kernels.agree({"x": normal(*shape)})
        assert "region/bands" in kernels.variants_run(), shape


def test_subnormals_are_dropped_only_where_they_cannot_matter(build):
    filters = normal(40, 24, 1, 1)
    filters[:, 1::2] *= np.float32(1e-39)
    kernels = build(
        parse("g (float[1,24,h,v] x) => (y) { c = Conv (x, w) y = Relu (c) }", w=filters)
    )
    x = normal(1, 24, 9, 9)
    kernels.agree({"x": x})
    assert ("region/flushed" in kernels.variants_run()) == (platform.machine() == "x86_64")
    for size in (1e3, 1e20, 1e38, np.inf):
        x[..., 8, 8] = 0
        x[0, 1, 8, 8] = size
        expected, actual = (s.run(None, {"x": x})[0] for s in (kernels.original, kernels.session))
        assert np.count_nonzero(expected[..., 8, 8]) > 5
        np.testing.assert_allclose(actual[..., 8, 8], expected[..., 8, 8], rtol=1e-5)


def test_what_the_body_refuses_is_refused(build):
    text = """g (float[a,b,c,d] x, float[e,8,f,g] z) => (y) {
        c = Conv (x, w) y = Concat <axis = 1> (c, z) }"""
    kernels = build(parse(text, w=weights(16, 4, 3, 3)))
    assert kernels.ops == {"region": 1}
    kernels.agree({"x": normal(1, 4, 5, 5), "z": normal(1, 8, 3, 3)})
    kernels.refuse({"x": normal(1, 3, 5, 5), "z": normal(1, 8, 3, 3)})
    kernels.refuse({"x": normal(1, 4, 5, 1), "z": normal(1, 8, 3, 1)})
    kernels.refuse({"x": normal(1, 4, 5, 5), "z": normal(1, 8, 3, 4)})


def test_one_buffer_as_input_and_output(build):
    text = f"g (float[1,16,h,v] x) => (y) {{ c = Conv <{SAME}> (x, w) y = Add (c, x) }}"
    kernels = build(parse(text, w=weights(16, 16, 3, 3)), options=TAKE_ALL)
    assert kernels.ops == {"region": 1}
    kernels.agree_in_place({"x": normal(1, 16, 90, 90)}, "x", "y")


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHPASS_NETWORKS", 6))))
def test_random_networks(build, seed):
    model, channels = random_network(seed)
    kernels = build(model)
    assert kernels.ops["region"] >= 1
    for batch, height, width in [(1, 4, 4), (3, 8, 12), (1, 76, 52)]:
        kernels.agree({"x": normal(batch, channels, height, width)})


def test_one_formula_serves_within_a_region_and_as_an_op():
    text = """g (float[1,5,h,v] x, float[1,20,h,v] z) => (y, u) {
        c = Conv (x, w) s = Sigmoid (c) m = Mul (c, s) y = Conv (m, last)
        t = Sigmoid (z) u = Mul (z, t) }"""
    model = parse(text, w=weights(20, 5, 1, 1), last=weights(20, 20, 1, 1))
    result = optimize_and_compare(model, [{"x": normal(1, 5, 9, 9), "z": normal(1, 20, 9, 9)}])
    assert result.kernels == 2


def test_a_gated_convolution_of_tokens_is_one_region(build):
    text = """g (float[n,t,16] x) => (y) {
        first = Transpose <perm = [0, 2, 1]> (x) wide = Conv (first, u, bias)
        value, gate = Split <axis = 1, num_outputs = 2> (wide)
        open = Sigmoid (gate) gated = Mul (value, open)
        mixed = Conv <group = 16, pads = [5, 2], strides = [2], dilations = [2]> (gated, w)
        y = Transpose <perm = [0, 2, 1]> (mixed)
    }"""
    kernels = build(parse(text, u=normal(32, 16, 1) / 4, bias=normal(32), w=normal(16, 1, 4)))
    assert set(kernels.ops) == {"Unsqueeze", "region", "Squeeze"}
    for items, tokens in ((1, 1), (3, 9), (1, 4000)):
        runs = {"region/direct", "region/map", "region/depthwise-any"}
        kernels.agree({"x": normal(items, tokens, 16)}, runs=runs)
