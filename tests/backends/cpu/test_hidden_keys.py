"""An attention skips the keys that a mask hides, and only where that changes nothing."""

import numpy as np
import pytest
from helpers import normal, parse

LOWEST = np.finfo(np.float32).min
SKIPPED = "attention/skipped"
ADDED = "scores = Add (products, mask)"
PLAIN = "weights = Softmax (scores)"
GUARDED = "w = Softmax (scores) missing = IsNaN (w) weights = Where (missing, zero, w)"


def attention(score_ops=ADDED, softmax=PLAIN, key_order="0, 1, 3, 2", value_order="0, 1, 2, 3"):
    inputs = ", ".join(f"float[?,?,?,?] {name}" for name in ("query", "key", "value", "mask"))
    return parse(f"""g ({inputs}) => (y) <float zero = {{0}}, float cap = {{5}},
                                          float fill = {{-1e4}}, float lowest = {{{LOWEST}}}> {{
        keys = Transpose <perm = [{key_order}]> (key)
        values = Transpose <perm = [{value_order}]> (value)
        products = MatMul (query, keys)
        {score_ops}
        {softmax}
        y = MatMul (weights, values) }}""")


def patterns(length):
    """Each is true where a query sees a key, and has two items."""
    key = np.arange(length)
    query, ends = key[:, None], np.array([length // 2, length]).reshape(2, 1, 1, 1)
    seen = {
        "causal": key <= query,
        "right": key < ends,
        "left": key >= length - ends,
        "window": abs(key - query) < 9,
        "blocks": key // 50 == query // 50,
        "causal and left": (key <= query) & (key >= length - ends),
        "both axes": (key < ends) & (query < ends),
    }
    return {
        name: flags.reshape((1,) * (4 - flags.ndim) + flags.shape) for name, flags in seen.items()
    }


def feed_for(seen, fill=LOWEST, depth=19):
    length = seen.shape[-1]
    return {
        "query": normal(2, 3, length, depth) / 4,
        "key": normal(2, 3, length, depth, seed=1),
        "value": normal(2, 3, length, 33, seed=2),
        "mask": np.where(seen, 0, fill).astype(np.float32),
    }


def skips(kernels, feed, callers=1):
    kernels.variants_run()
    kernels.agree(feed, callers)
    return SKIPPED in kernels.variants_run()


@pytest.mark.parametrize("softmax", [PLAIN, GUARDED], ids=["plain", "guarded"])
def test_every_pattern_is_skipped(build, softmax):
    kernels = build(attention(softmax=softmax))
    for length, fills in [(131, (LOWEST, -np.inf, -1e9)), (601, (LOWEST,))]:
        for name, seen in patterns(length).items():
            for fill in fills:
                assert skips(kernels, feed_for(seen, fill), callers=2), (name, fill)
    assert skips(kernels, feed_for(patterns(131)["causal"], -1e4))
    assert not skips(kernels, feed_for(np.ones((1, 1, 131, 131), bool)))


@pytest.mark.parametrize(
    ("score_ops", "is_monotone"),
    [
        ("hidden = Less (mask, zero) scores = Where (hidden, fill, products)", True),
        ("a = Add (products, mask) b = Add (mask, a) scores = Max (b, lowest)", True),
        ("a = Div (products, cap) b = Tanh (a) c = Mul (b, cap) scores = Add (c, mask)", True),
        ("scores = Sub (mask, products)", True),
        ("seen = Exp (mask) a = Mul (products, seen) scores = Add (a, mask)", True),
        ("a = Abs (products) scores = Sub (mask, a)", False),
        ("a = Div (cap, products) b = Tanh (a) scores = Add (b, mask)", False),
        ("a = Mul (products, mask) b = Tanh (a) scores = Add (b, mask)", False),
    ],
)
def test_f_has_to_be_monotone(build, score_ops, is_monotone):
    kernels = build(attention(score_ops))
    assert kernels.ops["attention"] == 1
    assert skips(kernels, feed_for(patterns(131)["window"], -1e9)) == is_monotone


@pytest.mark.parametrize("sign", ["Add", "Sub"])
def test_a_fill_hides_only_what_it_outweighs(build, sign):
    kernels = build(attention(f"scores = {sign} (mask, products)"))
    seen = patterns(131)["right"]
    assert not skips(kernels, feed_for(seen, -20))
    for fill, size, is_hidden in [(-1e4, 3e4, False), (-1e9, 3e4, True), (-1e9, 3e9, False)]:
        feed = feed_for(seen, fill)
        feed["query"][..., 0], feed["key"][..., 0] = 1, 0
        feed["key"][0, :, -1, 0] = size if sign == "Add" else -size
        assert skips(kernels, feed) == is_hidden


@pytest.mark.parametrize(
    ("key", "value"),
    [((0, 1, 3, 2), (0, 1, 2, 3)), ((0, 1, 2, 3), (0, 1, 3, 2)), ((0, 3, 2, 1), (0, 3, 1, 2))],
)
def test_what_is_not_finite_is_not_hidden(build, key, value):
    kernels = build(attention(ADDED, PLAIN, str(key)[1:-1], str(value)[1:-1]))

    def laid_out(feed):
        keys = feed["key"].swapaxes(2, 3).transpose(np.argsort(key))
        return feed | {
            "key": keys.copy(),
            "value": feed["value"].transpose(np.argsort(value)).copy(),
        }

    seen = patterns(131)["right"]
    assert skips(kernels, laid_out(feed_for(seen)))
    for name in ("key", "value", "mask"):
        for number, position in [(np.nan, 130), (np.inf, 130), (np.nan, 77)]:
            feed = feed_for(seen)
            feed[name][(0, 0, 0, position) if name == "mask" else (0, 1, position, -1)] = number
            kernels.agree(laid_out(feed))


@pytest.mark.parametrize("softmax", [PLAIN, GUARDED], ids=["plain", "guarded"])
def test_random_masks_with_single_exceptions(build, softmax):
    kernels = build(attention(softmax=softmax))
    random, skipped = np.random.default_rng(0), 0
    for _ in range(40):
        length = random.integers(120, 200)
        seen = patterns(length)[random.choice(list(patterns(1)))]
        batch = [(1, 1), (2, 1), (1, 3), (2, 3)][random.integers(4)]
        seen = np.broadcast_to(seen[: batch[0]], (*batch, length, length))
        fill = random.choice([LOWEST, -np.inf])
        feed = feed_for(seen, fill, depth=48)
        for number in (0, np.nan, np.inf, 50):
            feed["mask"][tuple(random.integers(seen.shape))] = number
        feed["mask"][tuple(random.integers(seen.shape[:3]))] = fill
        skipped += skips(kernels, feed)
    assert skipped >= 35


@pytest.mark.parametrize("softmax", [PLAIN, GUARDED], ids=["plain", "guarded"])
def test_a_wholly_masked_row_within_each_block(build, softmax):
    kernels = build(attention(softmax=softmax))
    seen = patterns(131)["window"].copy()
    seen[:, :, 5::24] = False
    for fill in (LOWEST, -np.inf):
        assert not skips(kernels, feed_for(seen, fill))


def test_a_query_may_see_only_what_the_others_do_not(build):
    kernels = build(attention())
    feed = feed_for(np.broadcast_to(patterns(131)["right"], (2, 1, 131, 131)))
    feed["query"][0, 0, 20] = 0
    feed["mask"][0, 0, 20], feed["mask"][0, 0, 20, -1] = -2e4, -1e4
    assert skips(kernels, feed)


def test_the_mask_of_onnxruntime(build):
    kernels = build(
        parse("""g (float[b,n,96] x, int32[b,n] mask) => (y) {
        y = com.microsoft.MultiHeadAttention <num_heads = 3> (x, x, x, "", mask) }""")
    )
    for name in ("left", "right"):
        feed = {"x": normal(2, 131, 96), "mask": patterns(131)[name][:, 0, 0].astype(np.int32)}
        assert skips(kernels, feed)
        feed["x"][0, [0, -1]] = np.nan
        assert not skips(kernels, feed)
