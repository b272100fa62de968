"""Products in 16 and 8 bits."""

import itertools

import numpy as np
import onnx
import pytest
from helpers import normal, open_session, parse
from kernel_cases import naming_shapes

from graphpass.backends.cpu.format_costs import Costs, Product
from graphpass.backends.cpu.formats import FORMATS, INT8, INT8_PAIRS, INT16
from graphpass.backends.cpu.isa import Feature
from graphpass.backends.cpu.rounding import round_block
from graphpass.verify.compare.budget import relative_error

ONE_PRODUCT = {16: 4e-4, 8: 2.5e-2}
"""The error of one product of normal numbers is about half of this."""
EVERY_FORMAT = pytest.mark.parametrize("form", FORMATS, ids=str)
FOR_COLUMNS = pytest.mark.parametrize("form", [INT16, INT8], ids=str)
"""These can round their right operand while the model runs."""


def narrow(build, form, text, **weights):
    options = {"narrow": {"format": form.name}, "pack-conv": {"images": True}}
    return build(parse(text, **weights), options=options)


def assert_close(kernels, feed, form, runs):
    """The kernels and the bodies both stay within the error of one product."""
    with naming_shapes(feed):
        kernels.variants_run()
        expected = kernels.original.run(None, feed)
        for session in (kernels.bodies, kernels.session):
            for want, got in zip(expected, session.run(None, feed), strict=True):
                assert got.shape == want.shape
                assert relative_error(want, got) <= ONE_PRODUCT[form.bits]
        assert runs <= kernels.variants_run()


@EVERY_FORMAT
def test_matmuls_of_awkward_sizes(build, form):
    text = """g (float[a,b,257] x, float[c,70] u) => (y, z, whole) {
        p = MatMul (x, w) q = Add (p, b) y = Tanh (q)
        z = Gemm <transB = 1> (u, turned)
        r = MatMul (x, wide) s = Add (r, wide_bias) whole = Relu (s) }"""
    weights = {"w": normal(257, 131) / 32, "b": normal(131) / 8, "turned": normal(275, 70)}
    kernels = narrow(build, form, text, **weights, wide=normal(257, 88), wide_bias=normal(88))
    for rows in (1, 2, 3, 4, 7, 9, 17, 131):
        feed = {"x": normal(1, rows, 257), "u": normal(rows, 70)}
        assert_close(kernels, feed, form, {f"matmul/{form}", "matmul/direct"})
    assert_close(kernels, {"x": normal(2, 0, 257), "u": normal(0, 70)}, form, set())
    kernels.refuse({"x": normal(1, 2, 256), "u": normal(1, 70)})


def extremes(depth):
    """Return vectors that reach each bound of the format, as rows."""
    signs, position = np.sign(normal(depth)), np.arange(depth)
    patterns = [np.ones(depth), signs, position == 0, position % 64 < 2, position % 4 < 2]
    patterns += [position % 64 == 1, position % 256 < 4, 1 + 0.01 * signs]
    return np.array([*patterns, *np.negative(patterns, dtype=float)], np.float32)


def products_of(build, form, weights):
    """Return the kernels, and a function for rows times the weights as a matmul and in 1-D."""
    text = """g (float[a,512] x, float[1,512,t] image) => (y, z) {
        y = MatMul (x, w) z = Conv (image, filters) }"""
    kernels = narrow(build, form, text, w=weights, filters=weights.T[:, :, None].copy())

    def products(rows, session=kernels.session):
        y, z = session.run(None, {"x": rows, "image": rows.T[None].copy()})
        return y, z[0].T

    return kernels, products


@EVERY_FORMAT
def test_no_data_overflows_or_vanishes(build, form):
    columns = np.tile(extremes(512), (5, 1)).T.copy()
    kernels, products = products_of(build, form, columns)
    # A row that is parallel to a column has the largest sum that Cauchy-Schwarz allows.
    for scale in (1e-34, 1e-25, 1e-12, 1, 3e18, 1e30, 5e35):
        rows = extremes(512) * np.float32(scale)
        for result in products(rows):
            for want, got in zip(rows.astype(float) @ columns, result, strict=True):
                assert relative_error(want, got.astype(float)) <= ONE_PRODUCT[form.bits], scale
    lone = np.where(np.arange(512) == 7, 5e37, normal(2, 512)).astype(np.float32)
    assert np.isfinite(products(lone)).all()
    assert f"matmul/{form}" in kernels.variants_run()


@EVERY_FORMAT
def test_what_is_not_finite_comes_out_as_in_float32(build, form):
    """Many of the weights are far smaller than the step to which they are rounded."""
    kernels, products = products_of(build, form, normal(512, 80) ** 5)
    rows = normal(8, 512)
    clean = products(rows)
    rows[1], rows[2, 5], rows[3, 300], rows[4, 511] = 0, np.nan, np.inf, -np.inf
    rows[5, [7, 23, 39, 400]] = np.inf
    runs = products(rows, kernels.original), products(rows), clean
    for want, got, before in zip(*runs, strict=True):
        np.testing.assert_array_equal(got[1:5], want[1:5])
        is_infinite = np.isinf(want[5])
        assert is_infinite.any() and not np.isfinite(got[5]).any()
        np.testing.assert_array_equal(got[5, is_infinite], want[5, is_infinite])
        np.testing.assert_array_equal(got[[0, 6, 7]], before[[0, 6, 7]])
    for want, got in zip(runs[0], products(rows, kernels.bodies), strict=True):
        np.testing.assert_array_equal(got[1:6], want[1:6])


@EVERY_FORMAT
def test_the_units_of_features_and_of_results_do_not_matter(build, form):
    random = np.random.default_rng(0)
    features = (10 ** random.uniform(-20, 20, (512, 1))).astype(np.float32)
    results = (10 ** random.uniform(-6, 6, 80)).astype(np.float32)
    weights, rows = normal(512, 80) / features * results, normal(33, 512) * features.T
    kernels, products = products_of(build, form, weights)
    want = rows.astype(float) @ weights / results
    for got in (*products(rows), *products(rows, kernels.bodies)):
        assert relative_error(want, got / results) <= ONE_PRODUCT[form.bits]
    assert f"matmul/{form}" in kernels.variants_run()


def test_a_rotation_shares_an_outlier_among_its_block(build):
    """Without one, the step would be a 127th of the outlier, and all other items would be lost."""
    weights = np.eye(512, dtype=np.float32)[:, :256]
    rows = normal(9, 512)
    rows[:, 3] = 300
    got = products_of(build, INT8, weights)[1](rows)[0]
    assert relative_error(rows[:, 4:256], got[:, 4:]) < 0.25


@EVERY_FORMAT
def test_an_outlier_costs_only_its_own_block(build, form):
    weights = normal(1024, 64)
    weights[:256] = 0
    kernels = narrow(build, form, "g (float[a,1024] x) => (y) { y = MatMul (x, w) }", w=weights)
    rows = normal(9, 1024)
    rows[:, 3] = 1e5
    assert_close(kernels, {"x": rows}, form, {f"matmul/{form}"})


@pytest.mark.parametrize(("form", "is_left"), [(INT16, False), (INT16, True), (INT8_PAIRS, False)])
def test_rounded_weights_keep_the_bounds_that_the_kernels_rely_on(form, is_left):
    depth = form.block
    parts = extremes(depth).T, normal(depth, 200) ** 3, np.zeros((depth, 1), np.float32)
    for weights in (*parts, np.concatenate(parts, axis=1)):
        integers = round_block(weights, form, is_left).integers.astype(np.int64)
        if form == INT16:
            other_side = 65500 if is_left else 32750
            assert np.sqrt(np.square(integers).sum(axis=0)).max() * (other_side + 8) < 2**31
        else:
            halves = integers.reshape(-1, 2, 2, integers.shape[1])
            assert np.sqrt(np.square(halves).sum(axis=(0, 2))).max() * (178 + 32**0.5 / 2) < 2**15
            assert 255 * np.abs(halves.sum(axis=2)).max() < 2**15


AVX2, AVX512 = {Feature.AVX2}, {Feature.AVX2, Feature.AVX512}
VNNI, ARM = AVX512 | {Feature.VNNI}, {Feature.NEON, Feature.DOTPROD}


@pytest.mark.parametrize(
    ("library", "machine", "product", "forms"),
    [
        (VNNI, VNNI, Product(512, 512), [INT16, INT8]),
        (VNNI, AVX2, Product(512, 512), [INT16, INT8_PAIRS]),
        (AVX2, VNNI, Product(512, 512), [INT16, INT8_PAIRS]),
        (ARM, VNNI, Product(512, 512), [INT8]),
        (VNNI, {Feature.NEON}, Product(512, 512), [INT16]),
        (AVX2, AVX2, Product(512, 512, rounds_columns=True), [INT16]),
        (VNNI, AVX512, Product(64, 64), [INT8_PAIRS]),
        (VNNI, VNNI, Product(3, 64, 9), []),
        (set(), VNNI, Product(512, 512), []),
    ],
)
def test_only_the_forms_that_pay_on_a_kind_of_cpu_are_offered(library, machine, product, forms):
    assert list(Costs.of(library, machine, 8).forms(product)) == forms


@EVERY_FORMAT
def test_convolutions_in_a_region(build, form):
    text = """g (float[n,67,h,v] x) => (one, strided, dilated, rectified) {
        one = Conv (x, w1, b)
        strided = Conv <strides = [2, 3], pads = [2, 1, 0, 3]> (x, w5)
        dilated = Conv <dilations = [2, 2], pads = [2, 2, 2, 2]> (x, w3, b)
        plain = Conv <pads = [1, 1, 1, 1]> (x, winograd) rectified = Relu (plain) }"""
    sizes = {"w1": (91, 67, 1, 1), "w5": (40, 67, 3, 5), "w3": (91, 67, 3, 3)}
    weights = {name: normal(*size) for name, size in sizes.items()}
    kernels = narrow(build, form, text, **weights, winograd=normal(72, 67, 3, 3), b=normal(91))
    for items, height, width in [(1, 1, 1), (5, 2, 3), (2, 7, 9), (1, 23, 5), (3, 11, 19)]:
        assert_close(kernels, {"x": normal(items, 67, height, width)}, form, {f"region/{form}"})
    runs = {"region/winograd"} if form == INT16 else set()
    assert_close(kernels, {"x": normal(1, 67, 28, 36)}, form, runs)

    image = normal(1, 67, 12, 12)
    image[0, 9, 5, 6] = np.inf
    runs = [session.run(None, {"x": image}) for session in (kernels.original, kernels.session)]
    for want, got in zip(*runs, strict=True):
        np.testing.assert_array_equal(
            np.where(np.isinf(got), got, 0), np.where(np.isinf(want), want, 0)
        )


@FOR_COLUMNS
def test_convolutions_along_one_axis(build, form):
    text = """g (float[n,259,t] x) => (y, z, up) {
        p = Conv <pads = [3, 3], dilations = [3]> (x, w, b) y = LeakyRelu (p)
        z = Conv <pads = [4, 0], strides = [3]> (x, five)
        up = ConvTranspose <strides = [4], pads = [2, 2]> (x, spread) }"""
    weights = {"w": normal(37, 259, 3), "five": normal(50, 259, 5), "spread": normal(259, 9, 8)}
    kernels = narrow(build, form, text, **weights, b=normal(37))
    for length in (1, 2, 17, 300):
        assert_close(kernels, {"x": normal(2, 259, length)}, form, {f"conv/{form}"})


@FOR_COLUMNS
def test_attention(build, form):
    text = """g (float[b,2,q,51] query, float[c,2,51,k] key, float[d,2,l,49] value, float[m] mask)
        => (y) {
        products = MatMul (query, key) scores = Add (products, mask) weights = Softmax (scores)
        y = MatMul (weights, value) }"""
    kernels = narrow(build, form, text)
    for queries, keys in itertools.product((48, 101), (48, 77, 530)):
        feed = {"query": normal(1, 2, queries, 51) / 8, "key": normal(1, 2, 51, keys)}
        mask = np.where(np.arange(keys) % 5 == 3, -np.inf, 0).astype(np.float32)
        feed |= {"value": normal(1, 2, keys, 49), "mask": mask}
        assert_close(kernels, feed, form, {f"attention/{form}"})
    units = (10 ** np.linspace(-9, 9, 51)).astype(np.float32)
    in_other_units = {"query": feed["query"] * units, "key": feed["key"] / units[:, None]}
    assert_close(kernels, feed | in_other_units, form, {f"attention/{form}"})
    assert_close(kernels, feed | {"value": feed["value"] * 1e-30}, form, {f"attention/{form}"})
    stale = np.where(np.isinf(mask), 1e20, 1).astype(np.float32)
    behind_the_mask = {"key": feed["key"] * stale, "value": feed["value"] * stale[:, None]}
    assert_close(kernels, feed | behind_the_mask, form, {f"attention/{form}"})
    infinite = feed | {"value": feed["value"].copy()}
    infinite["value"][0, 1, 7, 5] = np.inf
    want, got = (s.run(None, infinite)[0] for s in (kernels.original, kernels.session))
    np.testing.assert_array_equal(got == np.inf, want == np.inf)
    kernels.agree(
        feed | {"query": normal(1, 2, 9, 51)}, runs={"attention/scored", "attention/chunked"}
    )


@FOR_COLUMNS
def test_the_attention_op_with_hidden_keys(build, form):
    text = """<ir_version: 10, opset_import: ["": 23]>
        g (float[1,2,n,48] q, float[1,2,n,48] k, float[1,2,n,48] v, bool[n,n] mask) => (y) {
        y = Attention (q, k, v, mask) }"""
    kernels = narrow(build, form, text)
    for length in (300, 1100):
        feed = {name: normal(1, 2, length, 48, seed=seed) for seed, name in enumerate("qkv")}
        feed["mask"] = abs(np.arange(length) - np.arange(length)[:, None]) < 20
        assert_close(kernels, feed, form, {f"attention/{form}", "attention/skipped"})
        feed["mask"][5] = False
        assert_close(kernels, feed, form, {f"attention/{form}", "attention/skipped"})


@FOR_COLUMNS
def test_the_attentions_of_onnxruntime(build, form):
    text = """g (float[a,b,96] x) => (y, z) {
        y = com.microsoft.Attention <num_heads = 2> (x, w, bias)
        z = com.microsoft.MultiHeadAttention <num_heads = 2, scale = 0.02> (x, x, x) }"""
    kernels = narrow(build, form, text, w=normal(96, 288) / 16, bias=normal(288) / 8)
    runs = {f"matmul/{form}", f"attention/{form}", "selfattention/plain", "multihead/plain"}
    assert_close(kernels, {"x": normal(2, 50, 96)}, form, runs)


def stored_bytes():
    return sum(len(tensor.raw_data) for tensor in onnx.load("out.onnx").graph.initializer)


def assert_looks_up(kernels, form, others, runs):
    for ids in ([[3, -1, 1000], [0, 17, 1029]], [[5]], np.zeros((2, 0))):
        assert_close(kernels, {"ids": np.array(ids, np.int64)} | others, form, runs)
    with pytest.raises(Exception, match="out of data bounds"):
        open_session("out.onnx").run(None, {"ids": np.array([[1030]])} | others)


@EVERY_FORMAT
def test_a_tied_table_is_stored_once(build, form):
    table = normal(1030, 312)
    text = """g (int64[a,b] ids, float[c,312] x) => (found, y) {
        found = Gather (table, ids) head = Transpose (table) y = MatMul (x, head) }"""
    kernels = narrow(build, form, text, table=table)
    assert_looks_up(kernels, form, {"x": normal(3, 312)}, {f"matmul/{form}"})
    assert stored_bytes() < 1.25 * table.size * form.bits / 8


@pytest.mark.parametrize("width", [96, 67])
@FOR_COLUMNS
def test_a_table_is_stored_as_integers(build, form, width):
    units = (10 ** np.linspace(-9, 9, width)).astype(np.float32)
    table = normal(1030, width) * units
    text = "g (int64[a,b] ids) => (y) { found = Gather (table, ids) y = Div (found, units) }"
    kernels = narrow(build, form, text, table=table, units=units)
    assert_looks_up(kernels, form, {}, set())
    assert stored_bytes() < 1.15 * table.size * form.bits / 8


@EVERY_FORMAT
def test_a_rounded_layer_is_a_region_even_by_itself(build, form):
    """In float32, the conv family would be the faster on this one."""
    model = parse("g (float[1,64,48,48] x) => (y) { y = Conv (x, w) }", w=normal(19, 64, 1, 5))
    kernels = build(model, options={"narrow": {"format": form.name}})
    assert_close(kernels, {"x": normal(1, 64, 48, 48)}, form, {f"region/{form}"})


def test_activations_are_rough_under_a_budget(build):
    text = """g (float[n] x, float[a,64] rows) => (gelu, sigmoid, y) {
        g = Gelu (x) gelu = Neg (g) n = Neg (x) s = Sigmoid (n) sigmoid = Neg (s)
        y = MatMul (rows, w) }"""
    kernels = narrow(build, INT16, text, w=normal(64, 64))
    x = np.concatenate([np.linspace(-80, 80, 40001), [-1e30, 1e30, np.inf, np.nan]], dtype="f")
    feed = {"x": x, "rows": normal(1, 64)}
    gelu, sigmoid, _ = kernels.session.run(None, feed)
    exact = kernels.original.run(None, feed)[0]
    np.testing.assert_allclose(gelu[:-4], exact[:-4], rtol=0, atol=7e-5)
    np.testing.assert_array_equal(gelu[-4:], exact[-4:])
    assert np.abs(gelu[:-4] - exact[:-4]).max() > 1e-5
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(-sigmoid, 1 / (1 + np.exp(x.astype(float))), rtol=1e-5)
