"""`--precision` stays within its budget, and says what it did."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import normal, open_session, parse
from helpers import run_in_process as run

import graphpass
from graphpass.backends.cpu.formats import INT8, INT16
from graphpass.backends.cpu.isa import BYTE_DOT, meets
from graphpass.backends.cpu.toolchain import native_macros
from graphpass.driver.precision.choose import Chooser
from graphpass.driver.precision.integers import IntegerSearch
from graphpass.driver.precision.search import Search
from graphpass.driver.precision.trials import real_inputs
from graphpass.progress import Step, no_progress
from graphpass.verify.compare.budget import Budget, relative_error
from graphpass.verify.compare.usage import budget_used
from graphpass.verify.feeds import Case

SQUARE = normal(96, 96) / 10
# The two halves of `twins` cancel in `touchy`, but their errors do not.
TWINS = np.concatenate([SQUARE, SQUARE + normal(96, 96, seed=1) / 400], axis=1)
MODEL = parse(
    """g (float[n,96] x) => (float[n,96] y, float[n,96] touchy) {
    [first] a = MatMul (x, w0) b = Tanh (a) [second] y = Gemm <transB = 1> (b, w1)
    [twins] both = MatMul (x, twins) left, right = Split <axis = 1, num_outputs = 2> (both)
    touchy = Sub (left, right) }""",
    w0=normal(96, 96, seed=2) / 10,
    w1=normal(96, 96, seed=3) / 10,
    twins=TWINS,
)
SETS = [{"x": normal(24, 96, seed=seed)} for seed in (4, 5)]


def optimize(model=MODEL, **options):
    return graphpass.optimize(model, "out.onnx", **{"inputs": SETS, "measure": False} | options)


def bits_of(result):
    return {layer.name: layer.bits for layer in result.precision.layers}


@pytest.mark.parametrize(("precision", "budget", "twins"), [(16, 0.002, 32), (8, 0.05, 16)])
def test_a_sensitive_layer_stays_wider(precision, budget, twins):
    steps = []
    result = optimize(precision=precision, progress=steps.append)
    assert bits_of(result) == {"first": precision, "second": precision, "twins": twins}
    report = result.precision
    assert "too much error" in report.layers[2].reason and report.layers[2].budget_used > 1
    assert report.layers[2].share == pytest.approx(0.5)
    assert len(report.chosen_on) == len(report.held_out) == 1
    assert 0 < report.errors["y"] <= report.max_error["y"] == budget
    assert [step.done for step in steps if isinstance(step, Step)] == [0, 1, 2]
    assert result.bytes_after < result.bytes_before
    fresh = {"x": normal(50, 96, seed=6)}
    for library in (None, result.library):
        outputs = (
            s.run(None, fresh) for s in (open_session(MODEL), open_session("out.onnx", library))
        )
        assert max(map(relative_error, *outputs)) <= budget
    assert Path("out.onnx").read_bytes() == Path(optimize(precision=precision).output).read_bytes()


def test_the_command_line_and_a_later_check():
    onnx.save(MODEL, "in.onnx")
    np.savez("x.npz", **SETS[0])
    flags = "--inputs x.npz --max-error touchy=0.9 --json r.json --markdown r.md --no-check"
    done = run("optimize", "in.onnx", "--precision", "8", *flags.split())
    assert done.returncode == 0 and "8 in 3 layers (100% of the multiply-adds)" in done.out
    assert "match within the budget on 2 input sets" in done.out
    report = json.loads(Path("r.json").read_text())["precision"]
    assert report["max_error"] == {"y": 0.05, "touchy": 0.9}
    assert report["held_out"] == ["x.npz, rolled"]
    assert "| `touchy` | " in Path("r.md").read_text()

    done = run("check", "in.onnx", "in.opt.onnx", "--inputs", "x.npz")
    flags = done.err.partition("To allow that, pass ")[2].split()
    assert done.returncode == 1 and flags == "--max-error y=0.05 --max-error touchy=0.9".split()
    done = run("check", "in.onnx", "in.opt.onnx", "--inputs", "x.npz", "--layers", *flags)
    assert done.returncode == 0
    rows = [line.split() for line in done.out.partition("growth\n")[2].splitlines()[:4]]
    # It has by far the largest error, but only amplifies that of the rounded layers.
    assert rows[3][0] == "touchy" == max(rows, key=lambda row: float(row[2]))[0]
    done = run("check", "in.onnx", "in.opt.onnx", "--inputs", "x.npz", "--max-error", "0.05")
    assert done.returncode == 1 and "'touchy'" in done.out and "over the budget of 0.05" in done.out


def test_inputs_that_it_did_not_choose_by_count():
    text = "g (float[n,96] x, float[n,96] base) => (y) { p = MatMul (x, w) y = Sub (p, base) }"
    x = normal(24, 96)
    sets = [{"x": x, "base": 0 * x}, {"x": x, "base": 0.9 * x @ SQUARE}]
    assert set(bits_of(optimize(parse(text, w=SQUARE), precision=8, inputs=sets)).values()) == {16}


@pytest.mark.parametrize("guard", ["the finished model", "the check"])
def test_a_model_outside_its_budget_is_not_written(monkeypatch, guard):
    """The probe rounds nothing in `twins`, so that each choice seems to hold."""
    run = IntegerSearch._run

    def too_kind(search, choice, feed):
        return run(search, {key: f for key, f in choice.items() if key != "layer_2"}, feed)

    monkeypatch.setattr(IntegerSearch, "_run", too_kind)
    if guard == "the check":
        monkeypatch.setattr(Search, "confirms", lambda search, staged: True)
    result = optimize(precision=8)
    assert bits_of(result)["twins"] > 8 and max(result.precision.errors.values(), default=0) < 0.05


def offset_sets(levels):
    """The more of the product `base` takes away, the larger is the relative error."""
    rows = (normal(24, 96, seed=seed) for seed in range(len(levels)))
    return [{"x": x, "base": level * x @ SQUARE} for x, level in zip(rows, levels, strict=True)]


OFFSET = parse(
    "g (float[n,96] x, float[n,96] base) => (y) { [only] p = MatMul (x, w) y = Sub (p, base) }",
    w=SQUARE,
)


def test_the_margin_grows_with_the_spread_between_the_sets():
    """The worst set is the same in both, and inside the budget."""
    even = optimize(OFFSET, precision=8, inputs=offset_sets([0.5] * 8), max_error=1)
    worst = even.precision.errors["y"]
    budget = {"precision": 8, "max_error": 2 * worst}
    result = optimize(OFFSET, inputs=offset_sets([0.5] * 8), **budget)
    assert bits_of(result) == {"only": 8} and 0.5 < result.precision.forecast < 1
    spread = optimize(OFFSET, inputs=offset_sets([0.5, -1] * 4), **budget)
    assert bits_of(spread) == {"only": 16}


def test_a_lone_set_gets_a_wider_margin():
    results = (optimize(OFFSET, precision=8, inputs=offset_sets([0] * n)) for n in (1, 8))
    lone, many = (r.precision.forecast * 0.05 / r.precision.errors["y"] for r in results)
    assert lone > 1.8 and lone > 1.3 * many


def test_a_large_item_does_not_hide_the_error_of_a_small_one():
    sets = offset_sets([0, 0])
    for own in sets:
        own["base"][5] = 0.95 * own["x"][5] @ SQUARE
    assert bits_of(optimize(OFFSET, precision=8, inputs=sets)) == {"only": 16}


def test_a_logit_near_zero_counts_as_a_typical_one():
    budget, want = Budget({None: 0.05}), np.array([[10], [0.001], [-10]], np.float32)
    assert budget_used(budget, "y", want, want + 0.1, batch=0) == pytest.approx(0.245, abs=0.01)


def test_the_measures_of_a_task():
    sets = offset_sets([0, 0, 0])

    def bits(**budget):
        return bits_of(optimize(OFFSET, precision=8, inputs=sets, **budget))["only"]

    def worst_element(allowed):
        return lambda want, got: np.abs(want["y"] - got["y"]).max() / allowed

    assert bits(min_cosine=0.999, top_k=10, loss=worst_element(1)) == 8
    assert bits(min_cosine={"y": 0.99999}) == bits(loss=worst_element(0.01)) == 16
    # Two elements of each row are nearly tied for the top.
    for own in sets:
        own["base"][:, :2] = (own["x"] @ SQUARE)[:, :2] - np.float32([9, 8.997])
    assert (bits(top_k=2), bits(top_k=1)) == (8, 16)
    with pytest.raises(graphpass.InputError, match="has to return a number"):
        bits(loss=lambda want, got: True)


def test_a_cosine_does_not_loosen_the_check_of_32_bits():
    assert not optimize(min_cosine=0.5, top_k=3).check.judged_by_budget()


@pytest.mark.parametrize("dummy", [np.zeros((24, 96), "f"), np.ones((1, 96), "f")])
def test_dummy_inputs_are_refused_unless_real_ones_come_too(dummy):
    with pytest.raises(graphpass.InputError, match=r"dummies of an export.*graphpass\.record"):
        optimize(precision=16, inputs={"x": dummy})
    assert not Path("out.onnx").exists()
    report = optimize(precision=16, inputs=[{"x": dummy}, *SETS]).precision
    assert report.chosen_on[-1] == "inputs 2"


def test_one_token_at_a_time_is_real_unless_it_is_always_1():
    def sets(*tokens):
        return [Case("", {"ids": np.array([[token]])}) for token in tokens]

    assert real_inputs(sets(1, 2)) == real_inputs(sets(7)) == {"ids"}
    with pytest.raises(graphpass.InputError, match="dummies"):
        real_inputs(sets(1, 1, 1))


def test_real_inputs_show_which_features_are_outliers():
    """Four features are large and nearly cancel, so the error of their weights is most of all."""
    weights = np.concatenate([SQUARE[:2], -SQUARE[:2] * 1.01, SQUARE[4:]])
    model = parse("g (float[n,96] x) => (y) { y = MatMul (x, w) }", w=weights)
    sets = [{"x": np.where(np.arange(96) < 4, 60, own["x"]).astype("f")} for own in SETS]
    result = optimize(model, precision=8, inputs=sets, max_error=1)
    blind = graphpass.optimize(model, "blind.onnx", options={"narrow": {"bits": 8}}, check=False)
    runs = (
        open_session(*each).run(None, sets[1])[0]
        for each in ([model], [blind.output, blind.library])
    )
    assert result.precision.errors["y"] < 0.6 * relative_error(*runs)


def test_a_layer_that_only_dummies_reach_keeps_16_bits():
    text = """g (float[n,96] x, float[n,96] state) => (y) {
        [fed] p = MatMul (x, w) [idle] q = MatMul (state, u) y = Add (p, q) }"""
    sets = [own | {"state": 0 * own["x"]} for own in SETS]
    result = optimize(parse(text, w=SQUARE, u=SQUARE.T.copy()), precision=8, inputs=sets)
    assert bits_of(result) == {"fed": 8, "idle": 16}
    assert result.precision.layers[1].reason == "no real data reaches it"


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_table_is_a_layer(is_tied):
    head = "Transpose (table)" if is_tied else "Identity (w)"
    text = f"""g (int64[n,t] ids) => (y) {{ [lookup] rows = Gather (table, ids) r = Tanh (rows)
        turned = {head} [head] y = MatMul (r, turned) }}"""
    model = parse(text, table=normal(2048, 128), **{} if is_tied else {"w": normal(128, 64)})
    sets = [{"ids": np.random.default_rng(seed).integers(2048, size=(3, 9))} for seed in (0, 1)]
    result = optimize(model, precision=8, inputs=sets)
    assert bits_of(result) == ({"head": 8} if is_tied else {"head": 8, "lookup": 8})
    assert result.bytes_after < 0.3 * result.bytes_before


def test_a_budget_that_no_layer_fits_gives_the_same_results():
    result = optimize(precision=16, max_error={"y": 1e-5, "touchy": 1e-4})
    assert set(bits_of(result).values()) == {32} and result.check.passed
    assert not onnx.load("out.onnx").metadata_props


@pytest.mark.parametrize(("precision", "note"), [(16, "weak evidence"), (8, "no layer gets fewer")])
def test_generated_inputs_allow_only_16_bits(precision, note):
    result = optimize(precision=precision, inputs=())
    assert bits_of(result)["first"] == 16
    assert any(note in each and "graphpass.record" in each for each in result.notes)


def test_why_layers_stay_wide():
    model = parse(
        """g (float[n,96] x, bool flag) => (ramp, small, y) {
        [length] p = MatMul (x, w) top = ReduceMax <keepdims = 0> (p) end = Ceil (top)
        ramp = Range (zero, end, one)
        [tiny] small = MatMul (x, few)
        y = If (flag) <then_branch = t () => (a) { [taken] a = MatMul (x, u) },
                       else_branch = e () => (b) { [skipped] b = MatMul (x, v) }> }""",
        **{name: normal(96, 96, seed=seed) for seed, name in enumerate("wuv")},
        few=normal(96, 8),
        zero=np.float32(0),
        one=np.float32(1),
    )
    result = optimize(model, precision=16, inputs=[s | {"flag": np.array(True)} for s in SETS])
    reasons = {layer.name: layer.reason for layer in result.precision.layers}
    assert reasons.pop("taken") is None and bits_of(result)["taken"] == 16
    expected = {"length": "decides a size", "tiny": "too few channels", "skipped": "does not run"}
    assert all(expected[name] in reason for name, reason in reasons.items()) and len(reasons) == 3


def test_an_attention_and_a_convolution_are_layers():
    model = parse(
        """g (float[1,64,8,8] x) => (y) {
        [conv] image = Conv (x, w) tokens = Reshape (image, shape)
        key = Transpose <perm = [0,2,1]> (tokens)
        scores = MatMul (tokens, key) [attend] p = Softmax (scores) y = MatMul (p, tokens) }""",
        w=normal(96, 64, 1, 1) / 32,
        shape=np.array([1, 96, 64]),
    )
    result = optimize(model, precision=8, inputs={"x": normal(1, 64, 8, 8)})
    has_dot_product = meets(native_macros(), BYTE_DOT)
    assert bits_of(result) == {"conv": 8, "attend": 8 if has_dot_product else 16}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": 4}, "32, 16, 8"),
        ({"precision": 8, "target": "portable"}, "target cpu"),
        ({"precision": 16, "target": "portable", "skip": "float16"}, "the pass float16"),
        ({"loss": lambda want, got: 0}, "precision of 16 or 8"),
        ({"precision": 16, "skip": "narrow"}, "the pass narrow"),
        ({"precision": 16, "max_error": {"z": 1}}, "no output 'z'"),
        ({"precision": 16, "max_error": -1}, "not negative"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(graphpass.InputError, match=message):
        optimize(**options)
    assert not Path("out.onnx").exists()


def test_a_cpu_that_gains_nothing_keeps_the_results(monkeypatch):
    monkeypatch.setattr("graphpass.backends.cpu.backend.CpuBackend.features", frozenset())
    result = optimize(precision=8)
    assert "keeps 32 bits" in result.notes[0] and not result.check.judged_by_budget()


def test_a_machine_that_cannot_run_the_kernels_does_not_measure_their_error(monkeypatch):
    monkeypatch.setattr("graphpass.backends.cpu.quantize.native_macros", set)
    result = optimize(precision=8)
    assert "on both this machine and the library's CPU" in result.notes[0]
    assert not result.check.judged_by_budget()


def test_the_budget_goes_to_the_layers_that_save_most_for_their_error():
    errors = {"large": 0.6, "small": 0.5, "cheap": 0.1, "broken": np.inf}

    def measure(plan):
        return np.linalg.norm([errors[key] / (60 if f == INT16 else 1) for key, f in plan.items()])

    sizes = {"large": 10, "small": 1, "cheap": 1, "broken": 100}
    gains = {key: {INT16: size, INT8: 2 * size} for key, size in sizes.items()}
    chooser = Chooser(gains, measure, measure, no_progress)
    assert chooser.choice_within(0.7) == {"large": INT8, "small": INT16, "cheap": INT8}
    assert chooser.choice_within(0.55) == {"large": INT16, "small": INT8, "cheap": INT8}
