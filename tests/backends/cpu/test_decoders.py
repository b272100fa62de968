"""What decoders are made of: 16-bit weights, rotary embeddings, shared heads and a cache."""

import itertools

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from family_cases.rotary import TURN
from helpers import assert_same, normal, parse

from graphpass import optimize


def in_16_bits(dtype, *shape):
    narrow = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, dtype))
    return (normal(*shape) / np.float32(shape[0] ** 0.5)).astype(narrow).astype("f")


def stored_types():
    tensors = onnx.load("out.onnx").graph.initializer
    return sorted(
        onnx.TensorProto.DataType.Name(t.data_type) for t in tensors if np.prod(t.dims) > 9999
    )


def test_weights_in_16_bits(build):
    text = """g (float[n,523] x, int64[m] ids) => (y, z, logits, rows) {
        p = MatMul (x, u) q = Add (p, bias) y = Relu (q)
        r = MatMul (y, v) z = Tanh (r)
        flipped = Transpose (table) logits = MatMul (z, flipped) rows = Gather (table, ids)
    }"""
    u, v, table = (
        in_16_bits("BFLOAT16", 523, 272),
        in_16_bits("FLOAT16", 272, 251),
        in_16_bits("BFLOAT16", 300, 251),
    )
    v[0, :2] = 2**-24, -0.0
    kernels = build(parse(text, u=u, v=v, table=table, bias=normal(272)))
    assert stored_types() == ["BFLOAT16", "BFLOAT16", "FLOAT16"]
    for rows in (1, 2, 3, 4, 5, 8, 9, 25, 131):
        path = "matmul/halves-streamed" if rows <= 8 else "matmul/halves-widened"
        feed = {"x": normal(rows, 523), "ids": np.array([0, -1, 17])}
        kernels.agree(feed, runs={"matmul/forwards", "matmul/direct", path})


def test_a_last_block_that_fills_no_tile_is_streamed(build):
    # A product that writes straight to its output would have taller blocks.
    text = "g (float[n,64] x) => (y) { p = MatMul (x, w) y = Tanh (p) }"
    kernels = build(parse(text, w=in_16_bits("FLOAT16", 64, 1024)))
    # With tiles of 3, 6 or 8 rows, one of these leaves one row over.
    for rows in (1921, 2773, 5419):
        kernels.agree({"x": normal(rows, 64)})
    assert {"matmul/halves-streamed", "matmul/halves-widened"} <= set(kernels.variants_run())


@pytest.mark.parametrize(
    ("opset", "spoils", "options", "expected"),
    [
        (20, True, {}, "FLOAT"),
        (11, False, {}, "FLOAT"),
        (20, False, {"narrow": False}, "FLOAT"),
        (13, False, {}, "BFLOAT16"),
    ],
)
def test_weights_get_16_bits_only_if_each_is_exact(opset, spoils, options, expected):
    w = in_16_bits("BFLOAT16", 512, 256)
    w[0, 0], w[-1, -1] = 2.0**100, 0.1 if spoils else 0.5
    model = parse("g (float[n,512] x) => (y) { y = MatMul (x, w) }", opset, w=w)
    optimize(model, "out.onnx", options={"pack-matmul": options}, library=False, check=False)
    assert stored_types() == [expected]


def test_a_float16_model_is_computed_in_float32(build):
    text = """g (float16[n,256] x) => (y, wide, rounded) {
        p = MatMul (x, w) q = Add (p, bias) square = Mul (q, q) y = Softmax (square)
        wide = Cast <to = 1> (q) rounded = Floor (q)
    }"""
    w, bias, x = (
        in_16_bits("FLOAT16", 256, 256),
        normal(256).astype("e"),
        normal(9, 256).astype("e"),
    )
    kernels = build(parse(text, w=w.astype("e"), bias=bias))
    assert stored_types() == ["FLOAT16"] and kernels.ops["matmul"] == 1
    q = x.astype("d") @ w + bias
    weights = np.exp(q * q)
    for session in (kernels.session, kernels.bodies):
        y, wide, rounded = session.run(None, {"x": x})
        np.testing.assert_allclose(y, weights / weights.sum(-1, keepdims=True), 6e-4, 2**-24)
        np.testing.assert_allclose(wide, q, 1e-5, 1e-5)
        np.testing.assert_array_equal(rounded, np.floor(wide).astype("e"), strict=True)
    assert "matmul/halves-widened" in kernels.variants_run()


@pytest.mark.parametrize("width", [6, 80])
def test_rotary_embeddings(build, width):
    text = f"""g (float[a,b,c,{width}] heads, float[d,e,f,{width}] cos, float[g,{width}] sin,
                  float[h,i,j,k] past) => (y) {{
        {TURN} new = Add (by_cos, by_sin) y = Concat <axis = 2> (past, new) }}"""
    kernels = build(parse(text))
    assert kernels.ops == {"rotary": 1}
    for items, new, past, apart in itertools.product((1, 2), (0, 1, 5), (0, 700), (False, True)):
        feed = {"heads": normal(items, new, 3, width), "past": normal(items, 3, past, width)}
        feed |= {"cos": normal(items, 3 if apart else 1, new, width), "sin": normal(1, width)}
        kernels.agree(feed, runs={"rotary/appended"} if new else set())
    kernels.refuse(feed | {"past": normal(2, 2, 7, width)})
    kernels.refuse(feed | {"sin": normal(4, width)})
    empty = {"heads": normal(2, 5, 0, width), "past": normal(2, 3, 0, width)}
    (unwritten,) = kernels.session.run(None, feed | empty | {"cos": normal(1, 1, 1, width)})
    assert_same(unwritten, np.zeros((2, 3, 5, width), np.float32))


REPEAT = """
    {x}5 = Unsqueeze ({x}, two) {x}_wide = Expand ({x}5, times) {x}_shape = Shape ({x})
    {x}_items = Gather ({x}_shape, zero) {x}_keys = Gather ({x}_shape, two)
    {x}_target = Concat <axis = 0> ({x}_items, six, {x}_keys, width)
    {x}6 = Reshape ({x}_wide, {x}_target)
"""


def test_shared_heads_are_not_copied(build):
    text = f"""g (float[a,6,q,24] query, float[b,2,s,24] k, float[c,2,t,24] v, float[d,h,r,u] mask)
        => (y) <int64[1] zero = {{0}}, int64[1] two = {{2}}, int64[1] six = {{6}},
                int64[1] width = {{24}}, int64[5] times = {{1, 1, 3, 1, 1}}> {{
        {REPEAT.format(x="k")} {REPEAT.format(x="v")}
        flipped = Transpose <perm = [0, 1, 3, 2]> (k6) scores = MatMul (query, flipped)
        masked = Add (scores, mask) weights = Softmax (masked) y = MatMul (weights, v6)
    }}"""
    kernels = build(parse(text))
    assert kernels.ops == {"attention": 1}
    for items, queries, keys, heads in itertools.product((1, 2), (1, 3, 50), (1, 77), (1, 6)):
        feed = {"query": normal(items, 6, queries, 24) / 4, "mask": normal(1, heads, queries, keys)}
        kernels.agree(feed | {"k": normal(items, 2, keys, 24), "v": normal(1, 2, keys, 24, seed=1)})
        assert "attention/shared" in kernels.variants_run()


def group_query(is_packed, half):
    parts = 'q, "", ""' if is_packed else "q, k, v"
    others = "" if is_packed else "float[c,d,64] k, float[e,f,64] v,"
    return parse(
        f"""g (float[a,b,{320 if is_packed else 192}] q, {others} float[g,2,h,32] past_k,
               float[i,2,j,32] past_v, int32[n] last, int32 total) => (y, keys, values) {{
            y, keys, values = com.microsoft.GroupQueryAttention
                <num_heads = 6, kv_num_heads = 2, do_rotary = {int(half > 0)}>
                ({parts}, past_k, past_v, last, total{", cos, sin" if half else ""}) }}""",
        **({"cos": np.cos(normal(2200, half)), "sin": np.sin(normal(2200, half))} if half else {}),
    )


def step(is_packed, lengths, new, capacity):
    items = len(lengths)
    feed = {"q": normal(items, new, 320 if is_packed else 192)}
    if not is_packed:
        feed |= {"k": normal(items, new, 64), "v": normal(items, new, 64, seed=1)}
    return feed | {
        "past_k": normal(items, 2, capacity, 32),
        "past_v": normal(items, 2, capacity, 32, seed=1),
        "last": np.array(lengths, np.int32) - 1,
        "total": np.array(max(lengths), np.int32),
    }


@pytest.mark.parametrize(("is_packed", "half"), [(True, 16), (False, 8), (False, 0)])
def test_group_query_attention(build, is_packed, half):
    kernels = build(group_query(is_packed, half))
    assert kernels.ops == {"groupquery": 1}
    prompts = [([1], 1, 0), ([5], 5, 0), ([61, 61], 61, 0), ([600], 600, 0), ([7], 7, 30)]
    later = [
        ([2], 1, 1),
        ([40, 17], 1, 39),
        ([9], 1, 30),
        ([2101], 1, 2100),
        ([23], 3, 20),
        ([580], 60, 520),
    ]
    for lengths, new, capacity in prompts + later:
        kernels.agree(step(is_packed, lengths, new, capacity))
        assert {"groupquery/copied", "attention/shared"} <= kernels.variants_run()
    padded = step(is_packed, [20, 11], 20, 0)  # The results for the padding are not defined.
    ours, theirs = (session.run(None, padded)[0] for session in (kernels.session, kernels.original))
    assert_same([ours[0], ours[1, :11]], [theirs[0], theirs[1, :11]])
    for lengths in ([0], [50]):
        with pytest.raises(Exception, match="does not fit its cache"):
            kernels.session.run(None, step(is_packed, lengths, 1, 30))


@pytest.mark.parametrize("half", [8, 0])
def test_a_layer_that_borrows_a_cache_appends_nothing(build, half):
    kernels = build(group_query(False, half))
    for lengths, new, capacity in [([7], 1, 7), ([9, 4], 1, 30), ([5], 5, 30), ([60], 20, 60)]:
        nothing = normal(len(lengths), 0, 64)
        kernels.agree(step(False, lengths, new, capacity) | {"k": nothing, "v": nothing})
        assert "groupquery/copied" in kernels.variants_run()
    kernels.refuse(step(False, [8], 1, 7) | {"k": nothing, "v": nothing})


def test_a_cache_that_is_bound_as_past_and_present_is_extended_in_place(build):
    kernels, caches = build(group_query(True, 16)), []
    for session in (kernels.session, kernels.original):
        buffers = {name: normal(1, 2, 16, 32) for name in ("past_k", "past_v")}
        results = []
        for length, new in [(4, 4), (5, 1), (6, 1)]:
            binding = session.io_binding()
            for name, data in (step(True, [length], new, 16) | buffers).items():
                binding.bind_cpu_input(name, data)
            binding.bind_output("y")
            for name, data in zip(("keys", "values"), buffers.values(), strict=True):
                binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(data))
            session.run_with_iobinding(binding)
            results.append(binding.copy_outputs_to_cpu()[0])
        caches.append([*results, *buffers.values()])
    assert_same(*caches)
    assert {name for name in kernels.variants_run() if "groupquery" in name} == {
        "groupquery/in-place"
    }
