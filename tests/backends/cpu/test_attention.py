import itertools

import numpy as np
import pytest
from helpers import assert_same, normal, parse
from kernel_cases import AWKWARD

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
    for queries, keys in itertools.product((1, 5, 53), (1, 7, 17, 49, 257)):
        for depth, width in [(1, 1), (16, 32), (19, 7)]:
            for mask in [(1, 1, 1, 1), (2, 1, 1, keys), (1, 1, queries, keys)]:
                kernels.agree(by_token(queries, keys, depth, width, mask))
    kernels.agree(by_token(5, 9, 8, 8, (1, 1, 1, 9), key_heads=1))
    kernels.agree(by_token(0, 9, 8, 8, (1, 1, 1, 9)))
    kernels.agree(by_token(301, 423, 32, 32, (2, 1, 1, 423)), callers=2, runs={"attention/scored"})
    for hidden in (-np.inf, -3e38, np.nan):
        feed = by_token(20, 40, 8, 8, (2, 1, 20, 40))
        feed["mask"][0, 0, :, 25:] = feed["mask"][1, 0, 3] = hidden
        kernels.agree(feed)
    kernels.refuse(by_token(5, 9, 8, 8, (1, 1, 1, 8)))
    kernels.refuse(by_token(5, 9, 8, 8, (1, 1, 1, 9)) | {"key": normal(2, 9, 3, 7)})
    kernels.refuse(by_token(5, 9, 8, 8, (1, 1, 1, 9)) | {"value": normal(2, 8, 3, 8)})


def test_plain_attention(build):
    model = parse("""
        g (float[q,d] query, float[d,k] key, float[b,k,w] value) => (y) <float root = {3}> {
            products = MatMul (query, key)
            scores = Div (products, root)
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


def test_chunks_of_keys_may_be_hidden_or_far_larger_than_the_rest(build):
    kernels = build(parse(BY_TOKEN))
    for queries, keys, variant in [(2, 4500, "attention/streamed"), (11, 1100, "attention/scored")]:
        runs = {variant, "attention/chunked"}
        kernels.agree(by_token(queries, keys, 19, 21, (2, 1, 1, keys)), callers=2, runs=runs)
        for level in (-np.inf, np.finfo("f").min, 200, np.inf, np.nan):
            feed = by_token(queries, keys, 8, 8, (2, 1, queries, keys))
            feed["mask"][0, 0, 0, :-3] = feed["mask"][0, 0, 1, 3:] = level
            feed["mask"][1, 0, 0] = feed["mask"][1, 0, 1, -1] = level
            kernels.agree(feed, runs=runs)


def test_huge_values_have_a_finite_mean(build):
    kernels = build(parse(BY_TOKEN))
    for queries, keys in itertools.product((2, 11), (40, 2100)):
        feed = by_token(queries, keys, 8, 21, (1, 1, 1, keys))
        feed["value"][1, :, 2, -1] = 2e38
        kernels.agree(feed)
        assert "attention/rescaled" in kernels.variants_run()


@pytest.mark.parametrize(("key", "value"), [("kd", "kw"), ("dk", "wk")])
def test_a_few_queries_stream_either_layout(build, key, value):
    as_given, swapped = "Identity", "Transpose <perm = [0, 2, 1]>"
    model = parse(f"""
        g (float[h,q,d] query, float[i,a,b] key, float[i,c,e] value, float[j,1,k] bias) => (y) {{
            keys = {as_given if key == "dk" else swapped} (key)
            values = {as_given if value == "kw" else swapped} (value)
            products = MatMul (query, keys)
            scores = Add (products, bias)
            weights = Softmax (scores)
            y = MatMul (weights, values)
        }}""")
    kernels = build(model)
    assert kernels.ops == {"attention": 1}

    def feed(heads, key_heads, queries, **sizes):
        return {
            "query": normal(heads, queries, sizes["d"]),
            "key": normal(key_heads, *map(sizes.get, key), seed=1),
            "value": normal(key_heads, *map(sizes.get, value), seed=2),
            "bias": normal(heads, 1, sizes["k"]),
        }

    streamed = {"attention/streamed"}
    for queries, keys, depth in itertools.product((1, 3), AWKWARD[2:], (2, 16, 35)):
        kernels.agree(feed(2, 2, queries, k=keys, d=depth, w=depth + 1), runs=streamed)
    # Heads that share a key and a value count as queries.
    kernels.agree(feed(4, 1, 1, k=50, d=16, w=16), runs=streamed)
    kernels.agree(feed(60, 1, 1, k=50, d=16, w=16), runs={"attention/scored"})

    long = feed(1, 1, 1, k=9000, d=32, w=32)
    kernels.agree(long, runs=streamed | {"attention/chunked"})
    # With more heads there are more tasks, which share the chunks of each in another way.
    several = {name: np.repeat(array, 3, 0) for name, array in long.items()}
    (alone,), (together,) = kernels.session.run(None, long), kernels.session.run(None, several)
    np.testing.assert_array_equal(together, np.repeat(alone, 3, 0))
