"""Every rule against finite differences, in float64 where onnxruntime has the op."""

import re

import numpy as np
import pytest
from helpers import open_session, parse

from graphpass.autodiff.split import split_forward_backward
from graphpass.autodiff.sweep import RULES
from graphpass.formats.load import model_from_proto
from graphpass.formats.save import to_proto
from graphpass.frontends.edits import Edits
from graphpass.passes.base import Context
from graphpass.pipeline.manager import run_pipeline
from graphpass.pipeline.spec import Catalog
from graphpass.pipeline.targets import target_for

UNARY = """
    Abs Atan Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu
    Mish Neg Relu Round Selu Sigmoid Sign Sin Softmax Softplus Softsign Swish Tanh ThresholdedRelu
    Transpose Flatten Trilu ReduceSum LogSoftmax
""".split()
BINARY = "Add Sub Mul Div Max Min Sum Mean".split()
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
POOL = "kernel_shape = [3, 2], strides = [2, 2]"
WINDOWS = "strides = [2, 1], pads = [1, 0, 2, 1], dilations = [1, 2], group = 2"

# The node, with constant lists in braces; and the shape of each input. Those named p are positive.
CASES = [
    *((f"{op} (a)", [(3, 5)]) for op in UNARY),
    *((f"{op} (p)", [(3, 5)]) for op in ("Log", "Sqrt", "Reciprocal")),
    *((f"{op} (a, p)", [(2, 1, 4), (3, 1)]) for op in BINARY),
    *((f"Reduce{op} <keepdims = {k}> (p, {{0, -1}})", [(2, 3, 4)])
      for op in REDUCTIONS for k in (0, 1)),
    *(("MatMul (a, b)", [a, b]) for a, b in [
        ((3, 4), (4, 2)), ((2, 3, 4), (4, 5)), ((2, 1, 3, 4), (5, 4, 2)), ((3, 4), (2, 4, 2)),
        ((4,), (4, 2)), ((2, 3, 4), (4,)), ((4,), (4,)), ((4,), (2, 4, 3)),
    ]),
    *(
        (f"Gemm <transA = {m}, transB = {n}, alpha = 0.5, beta = 2.0> (a, b, c)",
         [(3, 4)[:: 1 - 2 * m], (4, 2)[:: 1 - 2 * n], (3, 1) if m else (2,)])
        for m in (0, 1) for n in (0, 1)
    ),
    ("Pow (p, b)", [(2, 1), (3,)]),
    ("PRelu (a, b)", [(2, 3), (3,)]),
    ("Max (a, b, c)", [(2, 3), (3,), ()]),
    ('Gelu <approximate = "tanh"> (a)', [(7,)]),
    ("Clip (a, n, p)", [(4, 9), (), ()]),
    ("Less (a, b) y = Where (t, a, b)", [(4, 1), (5,)]),
    ("Cast <to = 11> (a) y = CastLike (t, a)", [(3,)]),
    ("Reshape (a, {0, -1, 2})", [(3, 4)]),
    ("Transpose <perm = [1, 2, 0]> (a)", [(2, 3, 4)]),
    ("Unsqueeze (a, {0, -1})", [(3,)]),
    ("Squeeze (a, {1})", [(3, 1)]),
    ("Expand (a, {2, 1, 4})", [(3, 1)]),
    ("Tile (a, {2, 3})", [(3, 2)]),
    ("Concat <axis = -1> (a, b, a)", [(2, 3), (2, 1)]),
    ("Split <axis = 1> (a, {1, 3})", [(2, 4)]),
    ("Slice (a, {-3, 1}, {99, 2}, {1, 0})", [(3, 5)]),
    ("Slice (a, {-1}, {-99}, {1}, {-2})", [(3, 5)]),
    ("Gather <axis = 1> (a, {2, 0, 2, -1})", [(2, 3, 2)]),
    ("Constant <value_int = -2> () y = Gather (a, t)", [(3, 2)]),
    ("GatherElements (a, {1, 1, 0})", [(3,)]),
    ("GatherND (a, {1, 0})", [(2, 3, 2)]),
    ('ScatterElements <reduction = "add"> (a, {1, 1}, b)', [(3,), (2,)]),
    ("Constant <value_int = 1> () y = CumSum <exclusive = 1> (a, t)", [(2, 4)]),
    ("Pad (a, {1, 0, 0, -1})", [(2, 4)]),
    ('Pad <mode = "reflect"> (a, {1, 2, 0, 1})', [(2, 4)]),
    ("Softmax <axis = 0> (a)", [(3, 2)]),
    ("LayerNormalization <axis = 1> (a, b, c)", [(2, 3, 4), (3, 4), (3, 4)]),
    ("RMSNormalization (a, b)", [(2, 5), (5,)]),
    ("InstanceNormalization (a, b, c)", [(2, 3, 5), (3,), (3,)]),
    ("BatchNormalization (a, b, c, d, p)", [(2, 3, 4), (3,), (3,), (3,), (3,)]),
    ("Conv (a, b, c)", [(2, 3, 7), (4, 3, 3), (4,)]),
    (f"Conv <{WINDOWS}> (a, b)", [(2, 4, 7, 6), (6, 2, 3, 2)]),
    ('Conv <auto_pad = "SAME_LOWER", strides = [2]> (a, b)', [(1, 2, 8), (3, 2, 3)]),
    (f"ConvTranspose <{WINDOWS}, output_padding = [1, 0]> (a, b, c)",
     [(2, 4, 3, 4), (4, 3, 3, 2), (6,)]),
    (f"MaxPool <{POOL}, pads = [1, 0, 1, 1]> (a)", [(2, 2, 6, 5)]),
    (f"AveragePool <{POOL}, pads = [1, 0, 1, 1]> (a)", [(2, 2, 6, 5)]),
    (f"AveragePool <{POOL}, pads = [1, 0, 0, 0], ceil_mode = 1, count_include_pad = 1> (a)",
     [(1, 2, 7, 5)]),
    ("GlobalAveragePool (a)", [(2, 3, 4, 2)]),
    ("GlobalMaxPool (a)", [(2, 3, 4)]),
]  # fmt: skip


def build(text, shapes, dtype, is_static):
    names = list(dict.fromkeys(re.findall(r"(?<=[( ])[abcdnp](?=[,)])", text)))
    lists = {f"k{i}": numbers for i, numbers in enumerate(re.findall(r"\{(.*?)\}", text))}
    for name, numbers in lists.items():
        text = text.replace(f"{{{numbers}}}", name, 1)
    results = "t" if "y =" in text else "y, unused" if "Split" in text else "y"
    kind = {np.float64: "double", np.float32: "float"}[dtype]
    declared = []
    for name, shape in zip(names, shapes, strict=True):
        dims = (str(size) if is_static else f"{name}{axis}" for axis, size in enumerate(shape))
        declared.append(f"{kind}[{','.join(dims)}] {name}")
    graph = f"g ({', '.join(declared)}) => (y) {{ {results} = {text} }}".replace("[]", "")
    constants = {name: np.array(numbers.split(","), np.int64) for name, numbers in lists.items()}
    random = np.random.default_rng(1)
    feed = {}
    for name, shape in zip(names, shapes, strict=True):
        # Distinct values, away from every kink.
        size = int(np.prod(shape))
        data = (random.permutation(size) + random.uniform(0.3, 0.7, size)) / size * 4 - 2
        data = np.where(np.abs(data - np.round(data * 2) / 2) < 0.02, data + 0.04, data)
        data = {"p": np.abs(data) + 0.5, "n": -np.abs(data) - 0.5}.get(name, data)
        feed[name] = np.asarray(data.reshape(shape), dtype)
    return parse(graph, opset=24, **constants), feed


def differentiated(model, wrt):
    loaded = model_from_proto(type(model).FromString(model.SerializeToString()), None, "model")
    Edits(wrt=wrt).apply(loaded)
    context = Context(loaded, target_for("portable").for_gradients())
    run_pipeline(context, Catalog().pipeline("cut-regions,differentiate,simplify"))
    halves = split_forward_backward(context)
    return to_proto(halves.forward.model), to_proto(halves.backward.model)


def run(session, known):
    results = session.run(None, {value.name: known[value.name] for value in session.get_inputs()})
    return {value.name: data for value, data in zip(session.get_outputs(), results, strict=True)}


def assert_matches_differences(model, feed, wrt):
    original, (forward, backward) = (
        open_session(model),
        map(open_session, differentiated(model, wrt)),
    )
    random = np.random.default_rng(0)
    seeds = {
        n: np.asarray(random.standard_normal(a.shape), a.dtype)
        for n, a in run(original, feed).items()
    }
    known = run(forward, feed) | feed | {f"{name}.grad": seed for name, seed in seeds.items()}
    gradients = run(backward, known)
    for name in wrt:
        step, tolerance = (1e-6, 1e-6) if feed[name].dtype == np.float64 else (3e-3, 3e-3)
        expected = np.zeros_like(feed[name])
        for index in np.ndindex(expected.shape):
            for sign in (1, -1):
                moved = feed[name].copy()
                moved[index] += sign * step
                outputs = run(original, feed | {name: moved})
                expected[index] += (
                    sign
                    * sum(np.vdot(outputs[n] - known[n], s.astype("d")) for n, s in seeds.items())
                    / (2 * step)
                )
        np.testing.assert_allclose(
            gradients[f"{name}.grad"], expected, tolerance, tolerance, err_msg=name, strict=True
        )


def runs_in_float64(text, shapes):
    model, feed = build(text, shapes, np.float64, is_static=True)
    try:
        for half in (model, *differentiated(model, list(feed))):
            open_session(half)
    except Exception as error:
        if not re.search("NOT_IMPLEMENTED|Type Error", str(error)):
            raise
        return False
    return True


@pytest.mark.parametrize(
    ("text", "shapes"), CASES, ids=[f"{n} {c[0][:20]}" for n, c in enumerate(CASES)]
)
def test_rule(text, shapes):
    dtype = np.float64 if runs_in_float64(text, shapes) else np.float32
    for is_static in (True, False):
        model, feed = build(text, shapes, dtype, is_static)
        assert_matches_differences(model, feed, list(feed))


def test_every_rule_has_a_case():
    assert set(RULES) <= {op for text, _ in CASES for op in re.findall(r"[A-Z]\w+", text)}


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("Gemm <transB = 1> (a, b, c) y = Mul (t, t)", [(3, 4), (2, 4), (2,)]),
        ("MatMul (a, b) u = Add (t, c) y = Mul (u, u)", [(2, 3, 4), (4, 2), (2,)]),
    ],
    ids=["2-D linear", "batched linear"],
)
def test_second_derivatives(text, shapes):
    model, feed = build(text, shapes, np.float64, is_static=False)
    forward, backward = differentiated(model, list(feed))
    known = run(open_session(forward), feed) | feed
    known["y.grad"] = np.cos(known["y"])
    inputs = {value.name: known[value.name] for value in backward.graph.input}
    assert_matches_differences(
        backward, inputs, [n for n, a in inputs.items() if a.dtype.kind == "f"]
    )
