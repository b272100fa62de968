import itertools

import numpy as np
from helpers import assert_same, normal, parse

BY_TOKEN = """
    g (float[b,q,h,d] query, float[c,k,i,e] key, float[c,k,i,w] value, float[m,1,n,l] mask) => (y)
    <float scale = {0.25}, float zero = {0}>
    {
        q1 = Transpose <perm = [0, 2, 1, 3]> (query)
        q2 = Mul (q1, scale)
        k1 = Transpose <perm = [0, 2, 3, 1]> (key)
        v1 = Transpose <perm = [0, 2, 1, 3]> (value)
        products = MatMul (q2, k1)
        scores = Add (products, mask)
        weights = Softmax (scores)
        missing = IsNaN (weights)
        guarded = Where (missing, zero, weights)
        mixed = MatMul (guarded, v1)
        y = Transpose <perm = [0, 2, 1, 3]> (mixed)
    }"""


def by_token(queries, keys, depth, width, mask, key_heads=3):
    return {
        "query": normal(2, queries, 3, depth),
        "key": normal(2, keys, key_heads, depth, seed=1),
        "value": normal(2, keys, key_heads, width, seed=2),
        "mask": normal(*mask),
    }


def test_masked_attention(build):
    kernels = build(parse(BY_TOKEN))
    assert kernels.ops == {"attention": 1}
    for queries, keys in itertools.product((1, 5, 33), (1, 7, 17, 49, 257)):
        for depth, width in [(1, 1), (16, 32), (19, 7)]:
            for mask in [(1, 1, 1, 1), (2, 1, 1, keys), (1, 1, queries, keys)]:
                kernels.agree(by_token(queries, keys, depth, width, mask))
    kernels.agree(by_token(5, 9, 8, 8, (1, 1, 1, 9), key_heads=1))
    kernels.agree(by_token(0, 9, 8, 8, (1, 1, 1, 9)))
    kernels.agree(by_token(301, 523, 32, 32, (2, 1, 1, 523)), callers=2, runs={"attention/scored"})
    for hidden in (-np.inf, -3e38, np.nan):
        feed = by_token(20, 40, 8, 8, (2, 1, 20, 40))
        feed["mask"][0, 0, :, 25:] = feed["mask"][1, 0, 3] = hidden
        kernels.agree(feed)
    kernels.refuse(by_token(5, 9, 8, 8, (1, 1, 1, 8)))
    kernels.refuse(by_token(5, 9, 8, 8, (1, 1, 1, 9)) | {"key": normal(2, 9, 3, 7)})
    kernels.refuse(by_token(5, 9, 8, 8, (1, 1, 1, 9)) | {"value": normal(2, 8, 3, 8)})


def test_plain_attention(build):
    model = parse("""
        g (float[q,d] query, float[d,k] key, float[b,k,w] value) => (y) {
            scores = MatMul (query, key)
            weights = Softmax (scores)
            y = MatMul (weights, value)
        }""")
    kernels = build(model)
    assert kernels.ops == {"attention": 1}
    for queries, keys, depth in [(1, 1, 1), (3, 5, 0), (37, 130, 9)]:
        feed = {"query": normal(queries, depth), "key": normal(depth, keys, seed=1)}
        kernels.agree(feed | {"value": normal(2, keys, 11)}, runs={"attention/plain"})
    # Before 1.32, onnxruntime leaves such an empty sum uninitialized.
    no_keys = {"query": normal(3, 4), "key": normal(4, 0), "value": normal(2, 0, 11)}
    assert_same(kernels.session.run(None, no_keys), [np.zeros((2, 3, 11), np.float32)])
