"""No pass rounds to float16 where onnxruntime would have carried float32."""

import random

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from helpers import normal, op_counts, open_session, parse
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

import graphpass
from graphpass.ops.float16 import lacks_float16_kernel

WEIGHTS = {
    "w": (normal(64, 64) / 8).astype("e"),
    "ones": np.ones(64, "e"),
    "one": np.float16(1),
    "low": np.float16(1e-4),
    "large": np.float16(2048),
    "tiny": np.float32(1e-9),
    "last": np.array([-1]),
    "rows": np.array([-1, 64]),
    "order": np.arange(64)[::-1],
}
OPTIONS = [{}, {"target": "portable"}, {"skip": "widen-float16"}]
# Each leads from `s`, which is far beyond float16, to `c`.
BETWEEN = [
    "c = Clip (s, low)",
    "c = Max (s, low)",
    "c = Round (s)",
    "c = Floor (s)",
    "c = Gather <axis = 1> (s, order)",
    "c = Reshape (s, rows)",
    "c = Identity (s)",
    "c = Cast <to = 10> (s)",
    "c = ReduceMax (s, last)",
    "c = CumSum (s, last)",
    "c = com.microsoft.Gelu (s)",
    "d = Cast <to = 11> (s) e = Abs (d) c = Cast <to = 10> (e)",
    "d = Cast <to = 1> (s) c = CastLike (d, s)",
    "d = Greater (s, large) c = Where (d, s, large)",
    "d = Transpose (s) e = Mul (d, one) c = Transpose (e)",
    "d = Reshape (s, rows) e = Neg (d) f = Neg (e) c = Gather <axis = 1> (f, order)",
    "d = Mul (large, large) c = Add (s, d)",
    "d = Cast <to = 10> (tiny) e = Mul (s, d) c = Div (e, d)",
    "d = LayerNormalization (s, ones) c = Abs (d)",
    "d = ReduceMean (s, last) e = Sub (s, d) f = Mul (e, e) g = ReduceMean (f, last)"
    " h = Add (g, low) i = Sqrt (h) j = Div (e, i) k = Mul (j, ones) c = Abs (k)",
]


def assert_rounds_no_more(text, is_finite=True, **options):
    model = parse(text, **{name: w for name, w in WEIGHTS.items() if name in text})
    feed = {"x": (normal(4, 64) * 500).astype("e")}
    want = open_session(model).run(None, feed)[0].astype("f")
    kept = np.isfinite(want)
    assert kept.all() or not is_finite
    result = graphpass.optimize(model, "out.onnx", check=False, **options)
    for library in {None, result.library}:
        level = ort.SessionOptions()
        if library:
            level.register_custom_ops_library(str(library.absolute()))
        for session in open_session("out.onnx", library), ort.InferenceSession("out.onnx", level):
            got = session.run(None, feed)[0].astype("f")
            assert np.isfinite(got[kept]).all(), text
            if is_finite:
                np.testing.assert_allclose(got, want, 2e-3, 1e-2)
            if options:  # onnxruntime's optimizer rewrites what is left in float16.
                break
    return result


def body(between):
    return f"t = MatMul (x, w) s = Mul (t, t) {between} y = Sqrt (c)"


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("between", BETWEEN)
def test_values_beyond_float16_survive(between, options):
    assert_rounds_no_more(f"g (float16[n,64] x) => (y) {{ {body(between)} }}", **options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_in_branches_and_functions(options):
    inner = body("d = Clip (s, low) e = Mul (d, one) c = Identity (e)")
    text = f"""g (float16[n,64] x) => (z) {{
        top = ReduceMax <keepdims = 0> (x) test = Greater (top, one)
        z = If (test) <then_branch = a () => (y) {{ {inner} }},
                       else_branch = b () => (u) {{ u = Neg (x) }}>
    }}"""
    assert_rounds_no_more(text, **options)
    header = '<ir_version: 10, opset_import: ["": 20, "local": 1]>'
    text = f"""{header} g (float16[n,64] x) => (z) {{ z = local.f (x, w, low, one) }}
        <domain: "local", opset_import: ["": 20]> f (x, w, low, one) => (y) {{ {inner} }}"""
    assert_rounds_no_more(text, **options)


@pytest.mark.parametrize("seed", range(20))
def test_random_chains(seed):
    chance, steps = random.Random(seed), []
    for index in range(3):
        words = chance.choice(BETWEEN).replace("(", "( ").replace(")", " )").replace(",", " ,")
        names = {name: f"{name}{index}" for name in "defghijk"}
        names |= {"s": f"c{index - 1}" if index else "s", "c": f"c{index}" if index < 2 else "c"}
        steps += [names.get(word, word) for word in words.split()]
    text = f"g (float16[n,64] x) => (y) {{ {body(' '.join(steps))} }}"
    if "ReduceMax" not in text or ("Gather" not in text and "Reshape" not in text):
        assert_rounds_no_more(text, is_finite=False, library=False, **chance.choice(OPTIONS[1:]))
        assert_rounds_no_more(text, is_finite=False, library=False)


def test_an_op_that_jumps_gets_what_onnxruntime_rounds():
    text = """g (float16[n,64] x) => (y) {
        t = MatMul (x, w) a = Transpose (t) b = Gather (a, order) y = Floor (b)
    }"""
    model = parse(text, w=np.eye(64, dtype="e") - np.float16(2**-20), order=WEIGHTS["order"])
    graphpass.optimize(model, "out.onnx", check=False, library=False)
    assert (open_session("out.onnx").run(None, {"x": np.ones((2, 64), "e")})[0] == 1).all()


def test_the_rest_is_still_simplified():
    text = "g (float16[n,64] x) => (y) { a = Identity (x) b = Identity (a) y = Exp (b) }"
    graphpass.optimize(parse(text), "out.onnx", check=False, target="portable")
    assert op_counts() == {"Exp": 1}


def test_no_op_is_taken_for_one_with_a_kernel():
    """An op that has gained a kernel since is harmless, as it is merely not rounded."""
    with_kernel, without = {}, set()
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and kernel.domain == "":
            first, last = kernel.version_range
            types = {name for names in kernel.type_constraints.values() for name in names}
            if "tensor(float16)" in types:
                with_kernel.setdefault(kernel.op_name, []).append(range(first, last + 1))
            elif "tensor(float)" in types:
                without.update((kernel.op_name, v) for v in (9, 13, 20) if first <= v <= last)
    for op_type, opset in without:
        if not any(opset in versions for versions in with_kernel.get(op_type, [])):
            schema = onnx.defs.has(op_type, opset) and onnx.defs.get_schema(op_type, opset)
            allowed = schema and {t for c in schema.type_constraints for t in c.allowed_type_strs}
            if allowed and "tensor(float16)" in allowed:
                assert lacks_float16_kernel(ir.node(op_type, []), opset), (op_type, opset)
