import itertools

import numpy as np
import pytest
from helpers import normal, parse

LOWEST = np.finfo(np.float32).min
RANKS = {"q": 4, "k": 4, "v": 4, "mask": 4, "past_k": 4, "past_v": 4}


def model(attributes="", inputs="q, k, v, mask", outputs="y", dtype="float", opset=23, **ranks):
    declared = ", ".join(
        f"{dtype if name == 'mask' else 'float'}[{','.join('?' * (RANKS | ranks)[name])}] {name}"
        for name in inputs.split(", ")
        if name in RANKS
    )
    op = f"Attention <{attributes}>" if attributes else "Attention"
    return parse(f"g ({declared}) => ({outputs}) {{ {outputs} = {op} ({inputs}) }}", opset=opset)


def heads(queries, keys, shared=2, depth=16, width=19):
    return {
        "q": normal(2, 4, queries, depth),
        "k": normal(2, shared, keys, depth, seed=1),
        "v": normal(2, shared, keys, width, seed=2),
    }


def side_by_side(feed):
    return {name: x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1) for name, x in feed.items()}


@pytest.mark.parametrize("attributes", ["", "is_causal = 1, scale = 0.3", "softcap = 1.5"])
def test_without_a_mask(build, attributes):
    kernels = build(model(attributes, "q, k, v"))
    assert kernels.ops == {"onnxattention": 1}
    for queries, keys, shared in itertools.product((1, 2, 9, 53), (1, 7, 130), (1, 2, 4)):
        kernels.agree(heads(queries, keys, shared))
    for wrong in [(0, 5), (5, 0), (5, 5, 3), (5, 5, 2, 0), (5, 5, 2, 4, 0)]:
        kernels.refuse(heads(*wrong))
    for name, shape in [("k", (1, 2, 5, 16)), ("k", (2, 2, 5, 15)), ("v", (2, 2, 6, 19))]:
        kernels.refuse(heads(5, 5) | {name: normal(*shape)})


@pytest.mark.parametrize(("dtype", "causal"), list(itertools.product(("bool", "float"), (0, 1))))
def test_masks(build, dtype, causal):
    kernels = build(model(f"is_causal = {causal}, softcap = 3.0", dtype=dtype, opset=24))
    assert kernels.ops == {"onnxattention": 1}
    fills = [None] if dtype == "bool" else [-np.inf, LOWEST, -1e9, np.inf, np.nan]
    sizes = [(1, 1), (1, 40), (5, 3), (60, 70)]
    for (queries, keys), batch, fill in itertools.product(sizes, [(1, 1), (2, 1), (1, 4)], fills):
        seen = normal(*batch, queries, keys) > -0.5
        seen[..., 2::7, :] = seen[-1, -1, :, :2] = False
        mask = seen if fill is None else np.where(seen, normal(*seen.shape, seed=3), fill)
        feed = heads(queries, keys) | {"mask": mask if fill is None else mask.astype(np.float32)}
        kernels.agree(feed)
        feed["v"][1, 1, -1, 3] = feed["k"][0, 1, -1, 0] = np.nan
        kernels.agree(feed)
    for shape in [(1, 1, 1, 7), (1, 1, 5, 1), (1, 2, 5, 7), (3, 1, 5, 7)]:
        kernels.refuse(heads(5, 7) | {"mask": np.ones(shape, feed["mask"].dtype)})


@pytest.mark.parametrize("shape", [(100, 150), (4, 100, 150)])
def test_three_axes_and_hidden_keys(build, shape):
    attributes = "q_num_heads = 4, kv_num_heads = 2, is_causal = 1"
    kernels = build(model(attributes, dtype="bool", q=3, k=3, v=3, mask=len(shape)))
    runs = {"onnxattention/plain", "attention/scored", "attention/shared"}
    feed = side_by_side(heads(100, 150, depth=128)) | {"mask": np.ones(shape, bool)}
    kernels.agree(feed, callers=2, runs=runs | {"attention/skipped"})
    kernels.refuse(feed | {"v": normal(2, 150, 7)})
    feed["v"][:, -1] = np.nan
    kernels.agree(feed, runs=runs | {"attention/rescaled"})


@pytest.mark.parametrize("rank", [3, 4])
def test_a_cache(build, rank):
    attributes = "is_causal = 1" + (", q_num_heads = 4, kv_num_heads = 2" if rank == 3 else "")
    inputs, outputs = "q, k, v, mask, past_k, past_v", "y, keys, values"
    kernels = build(model(attributes, inputs, outputs, "bool", q=rank, k=rank, v=rank))
    for (queries, keys), past in itertools.product([(1, 1), (1, 3), (2, 3), (50, 50)], (0, 1, 37)):
        feed = heads(queries, keys) if rank == 4 else side_by_side(heads(queries, keys))
        feed |= {"past_k": normal(2, 2, past, 16), "past_v": normal(2, 2, past, 19, seed=3)}
        feed["mask"] = normal(2, 1, queries, past + keys) > -0.5
        kernels.agree(feed)
        assert "onnxattention/cached" in kernels.variants_run()
    kernels.agree_in_place(feed, "past_k", "keys")
    kernels.agree_in_place(feed, "q", "y")
    kernels.refuse(feed | {"past_v": normal(2, 2, 36, 19)})


def test_a_cache_without_a_past(build):
    kernels = build(model("is_causal = 1", "q, k, v", "y, keys, values"))
    kernels.agree(heads(9, 9, 4), runs={"onnxattention/cached", "attention/scored"})


def test_one_tensor_in_several_slots(build):
    kernels = build(parse("g (float[a,b,c,c] x) => (y) { y = Attention (x, x, x, x) }", opset=23))
    assert kernels.ops == {"onnxattention": 1}
    kernels.agree({"x": normal(2, 3, 20, 20)})
