"""The families for quantized weights. A model has several independent nodes, to share a build."""

import itertools
import platform

import numpy as np
import pytest
from family_cases import integers
from helpers import assert_same, normal, parse

from graphpass import optimize

IS_ARM = platform.machine() in ("aarch64", "arm64")
"""There onnxruntime rounds the rows for 4 bits in other ways, and so keeps the op."""
FULL_RANGE = {"uint8": (0, 255), "int8": (-128, 127)}


def declared(dtype, shape, name):
    return f"{dtype}[{','.join(map(str, shape))}] {name}"


def extremes(dtype, *shape):
    """Long runs of the least and the largest byte, which would saturate a sum in 16 bits."""
    data = integers(dtype, *shape)
    data[..., : shape[-1] // 2] = FULL_RANGE[dtype][1]
    data[::3] = FULL_RANGE[dtype][0]
    return data


def centred(data, zero):
    return data.astype(np.int64) - np.asarray(zero, np.int64)


@pytest.mark.any_width
def test_integer_matmuls_are_exact(build):
    forms = [
        ("uint8", extremes("int8", 131, 67), np.int8(0)),
        ("uint8", extremes("uint8", 64, 113), integers("uint8", 113)),
        ("int8", extremes("int8", 1027, 17), np.int8(-128)),
        ("uint8", integers("int8", 256, 272, bits=7), integers("int8", 272, bits=3)),
    ]
    inputs, lines, weights = [], [], {}
    for n, (dtype, w, zero) in enumerate(forms):
        inputs += [declared(dtype, [f"a{n}", f"b{n}", len(w)], f"x{n}"), f"{dtype} z{n}"]
        lines.append(f"s{n} = MatMulInteger (x{n}, w{n}, z{n}, v{n}) y{n} = Cast <to = 1> (s{n})")
        weights |= {f"w{n}": w, f"v{n}": zero}
    text = f"g ({', '.join(inputs)}) => (y0, y1, y2, y3) {{ {' '.join(lines)} }}"
    kernels = build(parse(text, **weights))
    assert kernels.ops == {"intmatmul": len(forms)}
    for rows, end in itertools.product((0, 1, 2, 3, 9, 67), (0, 1)):
        feed, exact = {}, []
        for n, (dtype, w, zero) in enumerate(forms):
            x, own = extremes(dtype, 2, rows, len(w)), np.array(FULL_RANGE[dtype][end], dtype)
            feed |= {f"x{n}": x, f"z{n}": own}
            exact.append((centred(x, own) @ centred(w, zero)).astype("f"))
        for result, expected in zip(kernels.session.run(None, feed), exact, strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
        assert kernels.variants_run() == ({"intmatmul"} if rows else set())
        np.testing.assert_array_equal(kernels.bodies.run(None, feed)[1], exact[1])


@pytest.mark.any_width
def test_shared_weights_get_their_sums_from_ops(build):
    text = """g (uint8[n,131] x, uint8 z, int64[k] picks) => (y, rows) {
        s = MatMulInteger (x, w, z) y = Cast <to = 1> (s) rows = Gather (w, picks) }"""
    w, x = extremes("int8", 131, 67), integers("uint8", 3, 131)
    kernels = build(parse(text, w=w))
    y, _ = kernels.session.run(None, {"x": x, "z": np.array(200, "uint8"), "picks": np.array([1])})
    np.testing.assert_array_equal(y, (centred(x, 200) @ w).astype("f"), strict=True)
    assert kernels.variants_run() == {"intmatmul"}


CONVOLUTIONS = [
    ((5, 3, 3, 3), "pads = [1, 1, 1, 1], strides = [2, 2]"),
    ((19, 17, 1, 1), "strides = [1, 1]"),
    ((8, 4, 1, 1), "strides = [2, 3]"),
    ((33, 9, 3, 2), "pads = [2, 0, 1, 3], dilations = [2, 3]"),
    ((4, 1, 2, 5), "pads = [0, 7, 1, 2], strides = [3, 2], dilations = [1, 2]"),
    ((7, 3, 4, 4), "pads = [2, 2, 2, 2], strides = [4, 4]"),
    ((9, 6, 1, 3), "pads = [0, 1, 0, 1], strides = [1, 5]"),
]


@pytest.mark.any_width
def test_integer_convolutions_are_exact(build):
    forms = [*CONVOLUTIONS, ((6, 10, 4), "pads = [3, 1], strides = [2]")]
    inputs, lines, weights = ["uint8 zero"], [], {}
    for n, (shape, window) in enumerate(forms):
        sizes = [f"{axis}{n}" for axis in "hw"[: len(shape) - 2]]
        inputs.append(declared("uint8", [f"n{n}", shape[1], *sizes], f"x{n}"))
        lines.append(f"s{n} = ConvInteger <{window}> (x{n}, w{n}, zero, v{n})")
        lines.append(f"f{n} = Cast <to = 1> (s{n}) y{n} = Add (f{n}, b{n})")
        weights |= {f"w{n}": extremes("uint8", *shape), f"v{n}": np.uint8((0, 128, 255)[n % 3])}
        weights[f"b{n}"] = normal(shape[0], *[1] * len(sizes)).round()
    results = ", ".join(f"y{n}" for n in range(len(forms)))
    kernels = build(
        parse(f"g ({', '.join(inputs)}) => ({results}) {{ {' '.join(lines)} }}", **weights)
    )
    assert kernels.ops == {"intconv": len(forms)}
    for items, sizes, zero in [
        (1, (2, 1), 0),
        (2, (9, 17), 255),
        (1, (70, 67), 93),
        (3, (3, 300), 1),
    ]:
        feed = {"zero": np.array(zero, np.uint8)}
        for n, (shape, _) in enumerate(forms):
            feed[f"x{n}"] = extremes("uint8", items, shape[1], *sizes[4 - len(shape) :])
        expected = kernels.original.run(None, feed)
        for session in (kernels.session, kernels.bodies):
            for result, wanted in zip(session.run(None, feed), expected, strict=True):
                np.testing.assert_array_equal(result, wanted, strict=True)
        assert kernels.variants_run() == {"intconv"}


def blockwise(forms, accuracy, after="Tanh"):
    """Each form is the depth, the columns, the bits, the block and whether there is more."""
    inputs, lines, weights = [], [], {}
    for n, (depth, columns, bits, block, has_zeros) in enumerate(forms):
        blocks = -(-depth // block)
        weights[f"w{n}"] = extremes("uint8", columns, blocks, block * bits // 8)
        weights[f"s{n}"] = normal(columns, blocks) / np.float32(2**bits * depth**0.5)
        more = ""
        if has_zeros:
            weights[f"z{n}"] = integers("uint8", columns, -(-blocks * bits // 8))
            weights[f"b{n}"] = normal(columns)
            more = f', z{n}, "", b{n}'
        sizes = f"K = {depth}, N = {columns}, bits = {bits}, block_size = {block}"
        inputs.append(f"float[a{n},{depth}] x{n}")
        lines.append(
            f"p{n} = com.microsoft.MatMulNBits <{sizes}, accuracy_level = {accuracy}> "
            f"(x{n}, w{n}, s{n}{more}) y{n} = {after} (p{n})"
        )
    results = ", ".join(f"y{n}" for n in range(len(forms)))
    return parse(f"g ({', '.join(inputs)}) => ({results}) {{ {' '.join(lines)} }}", **weights)


BLOCKWISE = [
    (576, 307, 4, 32, False),
    (100, 49, 4, 16, True),
    (16, 40, 4, 16, False),
    (700, 65, 4, 256, False),
    (130, 1, 4, 128, True),
    (200, 97, 8, 64, False),
    (96, 33, 8, 32, True),
]


@pytest.mark.any_width
@pytest.mark.parametrize("accuracy", [0, 4])
def test_blockwise_weights(build, accuracy):
    kernels = build(blockwise(BLOCKWISE, accuracy))
    taken = [form for form in BLOCKWISE if not (accuracy and IS_ARM and form[2] == 4)]
    assert kernels.ops["blockwise"] == len(taken)
    assert kernels.ops["MatMulNBits"] == len(BLOCKWISE) - len(taken)
    for rows in (1, 2, 3, 7, 9, 131):
        feed = {f"x{n}": normal(rows, depth) for n, (depth, *_) in enumerate(BLOCKWISE)}
        feed["x0"][0, :64] = 0
        variants = (
            {"int8", *["gemv"] * (rows <= 2)}
            if accuracy
            else {"float" if rows <= 8 else "dequantized"}
        )
        kernels.agree(feed, runs={f"blockwise/{variant}" for variant in variants})
    empty = {f"x{n}": normal(0, depth) for n, (depth, *_) in enumerate(BLOCKWISE)}
    assert_same(kernels.session.run(None, empty), kernels.original.run(None, empty))


@pytest.mark.any_width
@pytest.mark.parametrize("accuracy", [0, 4])
def test_blockwise_without_an_epilogue_writes_the_output_itself(build, accuracy):
    forms = [(100, 96, 8, 32, True), (1100, 601, 8, 128, False)]
    kernels = build(blockwise(forms, accuracy, after="Identity"))
    for rows in (1, 5, 131, 1501):
        kernels.agree({f"x{n}": normal(rows, depth) for n, (depth, *_) in enumerate(forms)})
        assert "matmul/direct" in kernels.variants_run()


@pytest.mark.any_width
@pytest.mark.parametrize("bits", [8] if IS_ARM else [4, 8])
def test_blocks_that_are_tiny_or_not_finite(build, bits):
    kernels = build(blockwise([(96, 48, bits, 32, False)], accuracy=4))
    spoiled = [(32, 1e-37), (32, 1e-44), (32, np.nan), (1, np.inf)]
    for rows, (count, factor) in itertools.product((1, 4), spoiled):
        x = normal(rows, 96)
        x[0, 32 : 32 + count] *= np.float32(factor)
        kernels.agree({"x0": x}, runs={"blockwise/int8", *["blockwise/gemv"] * (rows == 1)})


def test_rows_are_rounded_to_the_very_bytes_that_onnxruntime_has(build):
    """Items that lie halfway between two steps show the last bit of the factor."""
    kernels = build(blockwise([(96, 48, 8, 32, False)], accuracy=4))
    steps = np.float32([127, *np.arange(-61.5, 62, 4)])
    x = (np.abs(normal(64, 3, 1)) * steps).reshape(64, 96) / np.float32(127)
    kernels.agree({"x0": x}, runs={"blockwise/int8"})


@pytest.mark.any_width
def test_huge_rows_meet_weights_that_are_scaled(build):
    kernels, x = build(blockwise([(96, 48, 8, 32, False)], accuracy=0)), normal(2, 96)
    x[0] *= np.float32(1e37)
    kernels.agree({"x0": x}, runs={"blockwise/dequantized"})


@pytest.mark.parametrize("shape", [(0, 4, 16), (64, 0, 16), (64, 4, 0)])
def test_omitted_weights_are_left_alone(shape):
    text = """g (float[n,128] x) => (y) {
        y = com.microsoft.MatMulNBits <K = 128, N = 64, block_size = 32> (x, w, s) }"""
    model = parse(text, w=np.zeros(shape, np.uint8), s=normal(64, 4))
    assert optimize(model, "out.onnx", arch="avx2", library=False, check=False).groups == 0
