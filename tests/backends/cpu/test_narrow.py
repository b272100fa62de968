"""Products in 16 and 8 bits."""

import itertools

import numpy as np
import onnx
import pytest
from helpers import normal, open_session, parse
from kernel_cases import naming_shapes

from graphpass.backends.cpu.formats import INT8, INT16
from graphpass.backends.cpu.rounding import Round
from graphpass.verify.compare.budget import relative_error

ONE_PRODUCT = {16: 4e-4, 8: 2.5e-2}
"""The error of one product of normal numbers is about half of this."""
BITS = pytest.mark.parametrize("bits", [16, 8])


def narrow(build, bits, text, **weights):
    options = {"narrow": {"bits": bits}, "pack-conv": {"images": True}}
    return build(parse(text, **weights), options=options)


def assert_close(kernels, feed, bits, runs):
    """The kernels and the bodies both stay within the error of one product."""
    with naming_shapes(feed):
        kernels.variants_run()
        expected = kernels.original.run(None, feed)
        for session in (kernels.bodies, kernels.session):
            for want, got in zip(expected, session.run(None, feed), strict=True):
                assert got.shape == want.shape
                assert relative_error(want, got) <= ONE_PRODUCT[bits]
        assert runs <= kernels.variants_run()


@BITS
def test_matmuls_of_awkward_sizes(build, bits):
    text = """g (float[a,b,257] x, float[c,70] u) => (y, z, whole) {
        p = MatMul (x, w) q = Add (p, b) y = Tanh (q)
        z = Gemm <transB = 1> (u, turned)
        r = MatMul (x, wide) s = Add (r, wide_bias) whole = Relu (s) }"""
    weights = {"w": normal(257, 131) / 32, "b": normal(131) / 8, "turned": normal(275, 70)}
    kernels = narrow(build, bits, text, **weights, wide=normal(257, 88), wide_bias=normal(88))
    for rows in (1, 2, 3, 4, 7, 9, 17, 131):
        feed = {"x": normal(1, rows, 257), "u": normal(rows, 70)}
        assert_close(kernels, feed, bits, {f"matmul/int{bits}", "matmul/direct"})
    assert_close(kernels, {"x": normal(2, 0, 257), "u": normal(0, 70)}, bits, set())
    kernels.refuse({"x": normal(1, 2, 256), "u": normal(1, 70)})


def extremes(depth):
    """Return vectors that reach each bound of the format, as rows."""
    signs, position = np.sign(normal(depth)), np.arange(depth)
    patterns = [np.ones(depth), signs, position == 0, position % 64 < 2, position % 4 < 2]
    patterns += [position % 64 == 1, position % 256 < 4, 1 + 0.01 * signs]
    return np.array([*patterns, *np.negative(patterns, dtype=float)], np.float32)


@BITS
def test_no_data_overflows_or_turns_finite(build, bits):
    columns = np.tile(extremes(512), (5, 1)).T.copy()
    kernels = narrow(build, bits, "g (float[a,512] x) => (y) { y = MatMul (x, w) }", w=columns)

    def product(x):
        return kernels.session.run(None, {"x": x})[0]

    # A row that is parallel to a column has the largest sum that Cauchy-Schwarz allows.
    for scale in (1e-12, 1, 3e18, 1e30):
        rows = extremes(512) * np.float32(scale)
        for want, got in zip(rows.astype(float) @ columns, product(rows), strict=True):
            assert relative_error(want, got.astype(float)) <= ONE_PRODUCT[bits]

    rows = normal(8, 512)
    clean = product(rows)
    rows[1], rows[2, 5], rows[3, 300], rows[4, 511], rows[5, 7] = 0, np.nan, np.inf, -np.inf, 1e6
    got = product(rows)
    assert not got[1].any() and np.isnan(got[2:5]).all()
    with_outlier = rows[5] @ columns
    assert np.linalg.norm(got[5] - with_outlier) <= ONE_PRODUCT[bits] * np.linalg.norm(with_outlier)
    np.testing.assert_array_equal(got[[0, 6, 7]], clean[[0, 6, 7]])
    assert f"matmul/int{bits}" in kernels.variants_run()


@BITS
def test_an_outlier_costs_only_its_own_block(build, bits):
    weights = normal(1024, 64)
    weights[:256] = 0
    kernels = narrow(build, bits, "g (float[a,1024] x) => (y) { y = MatMul (x, w) }", w=weights)
    rows = normal(9, 1024)
    rows[:, 3] = 1e5
    assert_close(kernels, {"x": rows}, bits, {f"matmul/int{bits}"})


@BITS
@pytest.mark.parametrize("as_rows", [False, True])
def test_rounded_weights_keep_the_bounds_that_the_kernels_rely_on(bits, as_rows):
    weights = np.concatenate([extremes(512).T, normal(512, 200) ** 3, np.zeros((512, 1))], axis=1)
    move = Round((1, *weights.shape), {16: INT16, 8: INT8}[bits], as_rows)
    blocks = move.on_array(weights[None]).reshape(
        512 // {16: 256, 8: 64}[bits], -1, *move.result[2:]
    )
    words = blocks[:, 1 + (bits == 8) :].astype(np.int64)
    if bits == 16:
        other_side = 65500 if as_rows else 32750
        assert np.sqrt(np.square(words).sum(axis=(1, 3))).max() * (other_side + 8) < 2**31
    else:
        halves = words.reshape(*words.shape[:3], 2, 2)
        assert np.sqrt(np.square(halves).sum(axis=(1, 4))).max() * (178 + 32**0.5 / 2) < 2**15
        assert 255 * np.abs(halves.sum(axis=4)).max() < 2**15


@BITS
def test_convolutions_in_a_region(build, bits):
    text = """g (float[n,67,h,v] x) => (one, strided, dilated, rectified) {
        one = Conv (x, w1, b)
        strided = Conv <strides = [2, 3], pads = [2, 1, 0, 3]> (x, w5)
        dilated = Conv <dilations = [2, 2], pads = [2, 2, 2, 2]> (x, w3, b)
        plain = Conv <pads = [1, 1, 1, 1]> (x, winograd) rectified = Relu (plain) }"""
    sizes = {"w1": (91, 67, 1, 1), "w5": (40, 67, 3, 5), "w3": (91, 67, 3, 3)}
    weights = {name: normal(*size) for name, size in sizes.items()}
    kernels = narrow(build, bits, text, **weights, winograd=normal(72, 67, 3, 3), b=normal(91))
    for items, height, width in [(1, 1, 1), (5, 2, 3), (2, 7, 9), (1, 23, 5), (3, 11, 19)]:
        assert_close(kernels, {"x": normal(items, 67, height, width)}, bits, {f"region/int{bits}"})
    runs = {"region/winograd"} if bits == 16 else set()
    assert_close(kernels, {"x": normal(1, 67, 28, 36)}, bits, runs)

    image = normal(1, 67, 12, 12)
    image[0, 9, 5, 6] = np.inf
    runs = [session.run(None, {"x": image}) for session in (kernels.original, kernels.session)]
    for want, got in list(zip(*runs, strict=True))[:3]:
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(want))


def test_convolutions_along_one_axis(build):
    text = """g (float[n,259,t] x) => (y, z, up) {
        p = Conv <pads = [3, 3], dilations = [3]> (x, w, b) y = LeakyRelu (p)
        z = Conv <pads = [4, 0], strides = [3]> (x, five)
        up = ConvTranspose <strides = [4], pads = [2, 2]> (x, spread) }"""
    weights = {"w": normal(37, 259, 3), "five": normal(50, 259, 5), "spread": normal(259, 9, 8)}
    kernels = narrow(build, 8, text, **weights, b=normal(37))
    for length in (1, 2, 17, 300):
        assert_close(kernels, {"x": normal(2, 259, length)}, 16, {"conv/int16"})


def test_attention(build):
    text = """g (float[b,2,q,51] query, float[c,2,51,k] key, float[d,2,l,49] value, float[m] mask)
        => (y) {
        products = MatMul (query, key) scores = Add (products, mask) weights = Softmax (scores)
        y = MatMul (weights, value) }"""
    kernels = narrow(build, 8, text)
    for queries, keys in itertools.product((48, 101), (48, 77, 530)):
        feed = {"query": normal(1, 2, queries, 51) / 8, "key": normal(1, 2, 51, keys)}
        mask = np.where(np.arange(keys) % 5 == 3, -np.inf, 0).astype(np.float32)
        feed |= {"value": normal(1, 2, keys, 49), "mask": mask}
        assert_close(kernels, feed, 16, {"attention/int16"})
    kernels.agree(
        feed | {"query": normal(1, 2, 9, 51)}, runs={"attention/scored", "attention/chunked"}
    )


def test_the_attention_op_with_hidden_keys(build):
    text = """<ir_version: 10, opset_import: ["": 23]>
        g (float[1,2,n,48] q, float[1,2,n,48] k, float[1,2,n,48] v, bool[n,n] mask) => (y) {
        y = Attention (q, k, v, mask) }"""
    kernels = narrow(build, 16, text)
    for length in (131, 1100):
        feed = {name: normal(1, 2, length, 48, seed=seed) for seed, name in enumerate("qkv")}
        feed["mask"] = abs(np.arange(length) - np.arange(length)[:, None]) < 20
        assert_close(kernels, feed, 16, {"attention/int16", "attention/skipped"})
        feed["mask"][5] = False
        assert_close(kernels, feed, 16, {"attention/int16", "attention/skipped"})


def test_the_attentions_of_onnxruntime(build):
    text = """g (float[a,b,96] x) => (y, z) {
        y = com.microsoft.Attention <num_heads = 2> (x, w, bias)
        z = com.microsoft.MultiHeadAttention <num_heads = 2, scale = 0.02> (x, x, x) }"""
    kernels = narrow(build, 16, text, w=normal(96, 288) / 16, bias=normal(288) / 8)
    runs = {"matmul/int16", "attention/int16", "selfattention/plain", "multihead/plain"}
    assert_close(kernels, {"x": normal(2, 50, 96)}, 16, runs)


def test_a_tied_table_stays_exact_beside_its_rounded_head(build):
    table = normal(1024, 64).astype(np.float16).astype(np.float32)
    text = """g (int64[a] ids, float[a,64] x) => (found, y) {
        found = Gather (table, ids) head = Transpose (table) y = MatMul (x, head) }"""
    kernels = narrow(build, 8, text, table=table)
    feed = {"ids": np.array([3, -1, 1000]), "x": normal(3, 64)}
    assert_close(kernels, feed, 8, {"matmul/int8"})
    np.testing.assert_array_equal(open_session("out.onnx").run(None, feed)[0], table[feed["ids"]])
    stored = {t.data_type for t in onnx.load("out.onnx").graph.initializer if np.prod(t.dims) > 999}
    assert stored == {onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8}


@BITS
def test_a_rounded_layer_is_a_region_even_by_itself(build, bits):
    """In float32, the conv family would be the faster on this one."""
    model = parse("g (float[1,64,48,48] x) => (y) { y = Conv (x, w) }", w=normal(19, 64, 1, 5))
    kernels = build(model, options={"narrow": {"bits": bits}})
    assert_close(kernels, {"x": normal(1, 64, 48, 48)}, bits, {f"region/int{bits}"})
