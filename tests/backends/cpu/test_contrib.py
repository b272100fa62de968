"""The ops that onnxruntime's own optimizer leaves in an encoder."""

import itertools

import numpy as np
import pytest
from helpers import normal, optimize_and_compare, parse

from graphpass import optimize

PROJECTION = {"w": normal(40, 144) / 6, "b": normal(144)}


def test_skip_norms_and_gelus(build):
    text = """g (float[3,b,70] x, float[1,d,70] skip) => (y, sum, rms, bias_gelu, fast, quick) {
        y, "", "", sum = com.microsoft.SkipLayerNormalization (x, skip, gain, "", bias)
        rms = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.01> (x, x, gain)
        product = MatMul (y, w) bias_gelu = com.microsoft.BiasGelu (product, bias)
        plain = com.microsoft.Gelu (rms) fast = com.microsoft.FastGelu (plain, bias)
        opposite = Neg (x) quick = com.microsoft.QuickGelu <alpha = 1.3> (opposite)
    }"""
    kernels = build(parse(text, gain=normal(70), bias=normal(70, seed=1), w=normal(70, 70) / 8))
    assert kernels.ops == {"fused": 4, "matmul": 1}
    for rows in (1, 19):
        kernels.agree({"x": normal(3, rows, 70), "skip": normal(1, rows, 70, seed=1)})
        assert {"rows", "pointwise", "matmul/forwards"} <= kernels.variants_run()


def test_a_skip_with_another_number_of_items_is_left_alone():
    text = """g (float[a,5,70] x, float[b,5,70] skip) => (y) {
        y = com.microsoft.SkipLayerNormalization (x, skip, gain) }"""
    feeds = [{"x": normal(a, 5, 70), "skip": normal(b, 5, 70)} for a, b in [(4, 2), (1, 3)]]
    assert optimize_and_compare(parse(text, gain=normal(70)), feeds).groups == 0


@pytest.mark.parametrize("version", [8, 10])
@pytest.mark.parametrize(
    "nodes",
    [
        'y, "", "", z = com.microsoft.SkipLayerNormalization (x, x, gain)',
        'y, "", "" = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x) z = Shape (x)',
    ],
)
def test_results_that_are_skipped_cause_no_warning(caplog, nodes, version):
    model = parse(f"g (float[a,b,70] x) => (y, z) {{ {nodes} }}", 17, gain=normal(70))
    model.ir_version = version
    assert optimize_and_compare(model, [{"x": normal(2, 5, 70)}]).groups == 1
    assert not caplog.records


@pytest.mark.parametrize("mask_dims", ["n", "n,m"])
def test_self_attention(build, mask_dims):
    text = f"""g (float[a,b,40] x, int32[{mask_dims}] mask) => (y) {{
        y = com.microsoft.Attention <num_heads = 4> (x, w, b, mask) }}"""
    kernels = build(parse(text, **PROJECTION))
    assert kernels.ops == {"selfattention": 1}
    for length in (1, 5, 17, 130):
        masks = [[length, length // 2 + 1], [length, length, 0, length // 2]]
        masks.append([length, length // 2 + 1, *[0, length, 2 * length] * 2])
        if mask_dims != "n":
            masks = [(normal(2, length) > 0) | (np.arange(length) == 0), [[0], [1]]]
        for mask in masks[: 1 if length == 1 else None]:
            kernels.agree({"x": normal(2, length, 40), "mask": np.array(mask, np.int32)})
            assert "selfattention/masked" in kernels.variants_run()
    kernels.refuse(
        {"x": normal(2, 5, 40), "mask": np.ones((3,) * len(mask_dims.split(",")), np.int32)}
    )


def test_multi_head_attention(build):
    text = """g (float[a,b,36] q, float[c,d,36] k, float[e,f,20] v, int32[m,n] mask) => (y, z) {
        y = com.microsoft.MultiHeadAttention <num_heads = 4> (q, k, v, b, mask)
        z = com.microsoft.MultiHeadAttention <num_heads = 2, scale = 0.3> (q, k, k) }"""
    kernels = build(parse(text, b=normal(92)))
    assert kernels.ops == {"multihead": 2}
    for queries, keys in itertools.product((1, 9, 50), (1, 17, 130)):
        feed = {"q": normal(2, queries, 36, seed=1), "k": normal(2, keys, 36)}
        mask = ((normal(2, keys) > 0) | (np.arange(keys) == 0)).astype(np.int32)
        kernels.agree(feed | {"v": normal(2, keys, 20), "mask": mask})
        assert {"multihead/biased", "multihead/plain"} <= kernels.variants_run()
    kernels.refuse(feed | {"v": normal(2, 3, 20), "mask": mask})


def test_a_single_key_can_be_hidden(build):
    text = """g (float[a,b,8] q, float[c,d,8] k, int32[m,n] mask) => (y) {
        y = com.microsoft.MultiHeadAttention <num_heads = 2, mask_filter_value = -inf>
            (q, k, k, "", mask) }"""
    feed = {"q": normal(2, 3, 8), "k": normal(2, 1, 8), "mask": np.array([[1], [0]], np.int32)}
    build(parse(text)).agree(feed, runs={"multihead/plain", "attention/streamed"})


def test_an_empty_batch_need_not_divide_into_heads(build):
    text = """g (float[a,b,c] q) => (y) {
        y = com.microsoft.MultiHeadAttention <num_heads = 2> (q, q, q) }"""
    kernels = build(parse(text))
    kernels.agree({"q": normal(0, 3, 9)}, runs={"multihead/plain"})
    kernels.refuse({"q": normal(1, 3, 9)})


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("y = com.microsoft.MultiHeadAttention <num_heads = 4> (x)", "an axis of their own"),
        (
            "y = com.microsoft.Attention <num_heads = 4, unidirectional = 1> (x, w, b)",
            "unidirectional",
        ),
        ('y = com.microsoft.Attention <num_heads = 4> (x, w, b, "", "", x)', "an input beyond"),
        ("y, mean = com.microsoft.SkipLayerNormalization (x, x, b) z = Neg (mean)", "statistics"),
        (
            "y = com.microsoft.GroupQueryAttention <num_heads = 1, softcap = 5.0> (x)",
            "softcap",
        ),
        (
            'y = com.microsoft.MatMulNBits <K = 40, N = 1, block_size = 16> (x, w, b, "", b)',
            "order",
        ),
        ("n = Neg (x) y = com.microsoft.QuickGelu <beta = 2.0> (n)", "the attribute beta"),
    ],
)
def test_what_is_not_handled_is_left_alone(node, reason):
    results = "y, z" if "z =" in node else "y"
    model = parse(f"g (float[a,b,40] x) => ({results}) {{ {node} }}", **PROJECTION)
    result = optimize(model, "out.onnx", arch="avx2", library=False, check=False)
    remarks = [remark.reason for record in result.passes for remark in record.remarks]
    assert result.groups == 0 and any(reason in remark for remark in remarks), remarks
