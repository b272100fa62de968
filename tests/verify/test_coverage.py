"""Generated inputs try every kind of mask, size limit, branch and default."""

import numpy as np
import pytest
from helpers import normal, parse

import graphpass
from graphpass.verify.inputs.styles import Padding

f32 = np.float32
WEIGHTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "first": [0],
    "second": [1],
    "third": [2],
    "nought": f32(0),
    "unit": f32(1),
    "lowest": f32(-np.inf),
    "table": normal(50, 4),
}


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr("graphpass.verify.inputs.generate._EXPLORING_BYTES", 0)


def model_of(text, choice, **more):
    text = text.replace("@", str(choice))
    return parse(text, **{name: data for name, data in (WEIGHTS | more).items() if name in text})


def verdicts(text, right, wrong, **options):
    reference, other = model_of(text, right), model_of(text, wrong)
    return [graphpass.check(reference, each, **options).verdict for each in (reference, other)]


@pytest.mark.parametrize("shape", [(11,), (1, 11), (3, 11), (2, 1, 5, 11), (3, 11, 1)])
def test_the_patterns_of_masks(shape):
    random = np.random.default_rng(0)
    last = {each: each.pattern(shape, random).reshape(-1, 11)[-1] for each in Padding}
    assert last[Padding.NONE].all() and not last[Padding.WHOLE_ROW].any()
    assert list(last[Padding.RIGHT][[0, -1]]) == list(last[Padding.LEFT][[-1, 0]]) == [1, 0]
    assert list(last[Padding.HOLES][:3]) == [1, 0, 1]
    assert set(last[Padding.NUMBERED]) == {0, 1, 2, 3}


POOLED = """g (int64[b,s] ids, TYPE[b,s] NAME) => (y) {
    x = Gather (table, ids) given = Cast <to = 7> (NAME) @
    m = Cast <to = 1> (kept) row = Unsqueeze (m, second) y = MatMul (row, x) }"""
MISREADINGS = {
    "the first token is shown": """head = Slice (given, first, second, second)
        some = ReduceMax (given, second) d = Sub (some, head) top = Equal (head, zero)
        e = Cast <to = 7> (top) f = Mul (e, some) kept = Add (given, f)""",
    "a row is not empty": """some = ReduceMax (given, second) none = Equal (some, zero)
        kept = Where (none, one, given)""",
    "there are no holes": """n = Shape <start = 1> (given) w = Squeeze (n) at = Range (zero, w, one)
        left = CumSum (given, one) right = CumSum <reverse = 1> (given, one) p = Mul (left, right)
        inside = Greater (p, zero) c = Cast <to = 7> (inside) kept = Max (c, given)""",
    "all values are 0 or 1": "kept = Min (given, one)",
}


@pytest.mark.parametrize("name", MISREADINGS)
@pytest.mark.parametrize("mask", ["int64 attention_mask", "int32 valid", "float mask", "bool keep"])
def test_a_large_model_gets_every_kind_of_mask(as_if_large, mask, name):
    dtype, label = mask.split()
    text = POOLED.replace("TYPE", dtype).replace("NAME", label)
    is_same = dtype == "bool" and name == "all values are 0 or 1"
    expected = ["match", "match" if is_same else "mismatch"]
    assert verdicts(text, "kept = Identity (given)", MISREADINGS[name]) == expected


def test_a_bias_hides_a_whole_row(as_if_large):
    text = """g (float[b,s,s] x, float[b,s,s] bias) => (y) {
        t = Tanh (x) a = Add (t, bias) p = Softmax (a) @ }"""
    guarded = "bad = IsNaN (p) y = Where (bad, nought, p)"
    assert verdicts(text, guarded, "y = Identity (p)") == ["match", "mismatch"]


def test_a_padding_token_pads(as_if_large):
    text = """g (int64[b,s] ids) => (y) { x = Gather (table, ids) pad = Equal (ids, one)
        p = Cast <to = 1> (pad) n = ReduceMin (p, second) all = Unsqueeze (n, third)
        e = Mul (all, @) y = Add (x, e) }"""
    assert verdicts(text, "nought", "unit") == ["match", "mismatch"]


def test_a_length_of_zero(as_if_large):
    text = """g (float[b,s] x, int64[b] n) => (y) { l = Unsqueeze (n, second) k = Max (l, @)
        d = Shape <start = 1> (x) w = Squeeze (d) at = Range (zero, w, one) shown = Less (at, k)
        also = Less (at, l) both = Or (shown, also) y = Where (both, x, nought) }"""
    assert verdicts(text, "zero", "one") == ["match", "mismatch"]


CUT = "k = Constant <value_ints = [@]> ()"
LIMITS = {
    "a batch": f"(float[b,3,8,8] x) => (y) {{ {CUT} y = Slice (x, first, k, first) }}",
    "channels": f"(float[1,c,2,2] x) => (y) {{ {CUT} y = Slice (x, first, k, second) }}",
    "a height behind a stride": f"""(float[1,1,h,w] x) => (y) {{ {CUT}
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
        y = Slice (p, first, k, third) }}""",
    "a sliding window": f"""(float[1,s] x) => (y) {{ {CUT} d = Shape <start = 1> (x) w = Squeeze (d)
        j = Range (zero, w, one) i = Unsqueeze (j, second) gap = Sub (i, j) near = Less (gap, k)
        y = Where (near, x, nought) }}""",
    "a band": """(float[s,s] x) => (y) {
        k = Constant <value_int = @> () y = Trilu <upper = 0> (x, k) }""",
    "a count of tokens": f"""(int64[1,s] mask) => (y) {{ {CUT}
        at = CumSum (mask, one) y = Min (at, k) }}""",
    "a cache": f"""(float[1,1,s,2] x, float[1,1,p,2] past) => (y, present) {{ {CUT}
        present = Concat <axis = 2> (past, x) y = Slice (past, first, k, third) }}""",
}


@pytest.mark.parametrize("name", LIMITS)
def test_inputs_go_past(as_if_large, name):
    assert verdicts(f"g {LIMITS[name]}", 2**40, 300) == ["match", "mismatch"]


def test_given_inputs_get_company_for_a_limit_that_only_one_model_has():
    found = verdicts(f"g {LIMITS['a batch']}", 2**40, 300, inputs={"x": normal(2, 3, 8, 8)})
    assert found == ["match", "mismatch"]


@pytest.mark.parametrize(
    ("change", "right", "wrong"),
    [
        ("f = Cast <to = 1> (j) l = Log (f) p = Min (l, @)", "high", "low"),
        ("h = Cast <to = @> (j) p = Cast <to = 1> (h)", 1, 10),
        ("p = Gather (@, j)", "long", "spoilt"),
    ],
)
def test_one_input_is_as_long_as_is_cheap(change, right, wrong):
    text = f"""g (float[1,s] x) => (y) {{ d = Shape <start = 1> (x) w = Squeeze (d)
        j = Range (zero, w, one) {change} y = Add (x, p) }}"""
    more = {"high": f32(99), "low": f32(7), "long": normal(700), "spoilt": normal(700)}
    more["spoilt"][-1] = 0
    models = (model_of(text, choice, **more) for choice in (right, wrong))
    assert graphpass.check(*models).verdict == "mismatch"


def test_either_of_two_dims_is_the_larger(as_if_large):
    text = """g (float[1,1,h,w] x) => (y) { a = Shape <start = 2, end = 3> (x)
        b = Shape <start = 3> (x) m = Min (a, b) n = Cast <to = 1> (@) y = Div (x, n) }"""
    assert verdicts(text, "m", "a") == verdicts(text, "m", "b") == ["match", "mismatch"]


def test_a_cap_on_boxes_is_never_a_match():
    text = f"""g (float[1,n,4] boxes, float[1,1,n] scores) => (y) {{ {CUT}
        y = NonMaxSuppression (boxes, scores, k) }}"""
    assert verdicts(text, 300, 100) in (["match", "mismatch"], ["match", "inconclusive"])


def test_a_shorter_table_shows():
    text = """g (float[s,4] x) => (y) { n = Shape <end = 1> (x) p = Slice (@, first, n)
        y = Add (x, p) }"""
    tables = {"long": normal(900, 4), "short": normal(900, 4)[:600]}
    report = graphpass.check(*(model_of(text, name, **tables) for name in tables))
    assert report.verdict == "mismatch" and report.failure.shapes["x"][0] > 600


def test_a_limit_that_costs_too_much_to_pass():
    assert verdicts(f"g {LIMITS['a band']}", 50_000, 60_000) == ["match", "inconclusive"]


def branching(condition, then="p = Mul (x, @)"):
    return f"""g (float[n,4] x) => (y) {{ {condition} y = If (c) <
        then_branch = a () => (p) {{ {then} }}, else_branch = b () => (q) {{ q = Abs (x) }}> }}"""


NEVER = "s = ReduceSum <keepdims = 0> (x) t = Sin (s) c = Greater (t, unit)"
SIZE = "d = Shape <end = 1> (x) k = Constant <value_ints = [SIZE]> () c = TEST (d, k)"
NESTED = f"""{NEVER.replace("c =", "e =")} p = If (e) <
    then_branch = i () => (u) {{ u = Mul (x, @) }}, else_branch = j () => (v) {{ v = Neg (x) }}>"""
SOMETIMES = "m = ReduceMax <keepdims = 0> (x) c = Greater (m, unit)"


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (branching(SOMETIMES), "mismatch"),
        (branching(SIZE.replace("SIZE", "9000").replace("TEST", "Greater")), "mismatch"),
        (branching(SIZE.replace("SIZE", "77").replace("TEST", "Equal")), "mismatch"),
        (branching(NEVER), "inconclusive"),
        (branching(SOMETIMES, NESTED), "inconclusive"),
        (branching("d = Shape <start = 1> (x) c = Equal (d, third)"), "match"),
    ],
    ids=["by values", "past a size", "at a size", "never", "nested", "proven dead"],
)
def test_a_branch_that_differs(text, verdict):
    assert verdicts(text, "unit", "nought") == ["match", verdict]
    assert graphpass.optimize(model_of(text, "unit"), "out.onnx", measure=False).check.passed
    graphpass.save_golden(model_of(text, "unit"), "g.npz")
    assert graphpass.check("out.onnx", golden="g.npz").passed
    assert graphpass.check(model_of(text, "nought"), golden="g.npz").verdict == verdict


def test_a_loop_that_never_runs():
    text = f"""g (float[n,4] x) => (y) {{ {NEVER} y = Loop (one, c, x) <
        body = b (int64 i, bool go, float[n,4] h) => (bool on, float[n,4] o) {{
        on = Identity (go) t2 = Tanh (h) o = Mul (t2, @) }}> }}"""
    assert graphpass.optimize(model_of(text, "nought"), "out.onnx").check.passed
    assert verdicts(text, "unit", "nought") == ["match", "inconclusive"]


def test_given_inputs_get_company_for_a_branch_but_stored_outputs_cannot():
    text, feed = branching(SOMETIMES), {"x": -abs(normal(3, 4))}
    assert verdicts(text, "unit", "nought", inputs=feed) == ["match", "mismatch"]
    report = graphpass.check(model_of(text, "unit"), inputs=feed, expected={"y": -feed["x"]})
    assert report.no_evidence == ("no input runs the then branch of the If that gives 'y'",)


@pytest.mark.parametrize("inputs", [(), {"x": normal(2, 4)}])
@pytest.mark.parametrize(
    ("declared", "default", "use"),
    [
        ("float[4,r]", np.zeros((4, 0), f32), "m = MatMul (x, d) e = ReduceSum (m, second)"),
        ("float[4]", np.zeros(4, f32), "e = Mul (x, d)"),
        ("bool", np.array(False), "e = Where (d, x, nought)"),
    ],
)
def test_an_input_with_a_default_is_fed(as_if_large, declared, default, use, inputs):
    text = f"g (float[n,4] x, {declared} d) => (y) {{ {use} f = Mul (e, @) y = Add (x, f) }}"
    right, wrong = (model_of(text, factor, d=default) for factor in ("unit", "nought"))
    assert graphpass.check(right, right, inputs=inputs).passed
    assert graphpass.check(right, wrong, inputs=inputs).verdict == "mismatch"


def test_a_default_that_allows_for_no_other_value():
    text = """g (float[n,4] x, int64[1] width, float[4] gain) => (y) { g = Mul (x, gain)
        n = Shape <end = 1> (x) s = Concat <axis = 0> (n, width) y = Reshape (g, s) }"""
    model = parse(text, width=[4], gain=normal(4))
    report = graphpass.check(model, model)
    assert report.passed and any("gain" in run.shapes for run in report.runs)
