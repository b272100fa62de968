"""The generated kernels against exact results and against onnxruntime, on every instruction set."""

import math

import numpy as np
import pytest
from helpers import assert_same, parse

from graphpass.kernels.formulas import FORMULAS

pytestmark = pytest.mark.every_arch

ULP_BOUNDS = {
    "Exp": (np.exp, 2),
    "Log": (np.log, 2),
    "Tanh": (np.tanh, 4),
    "Sigmoid": (lambda x: np.where(x < -87, 0, 1 / (1 + np.exp(-x))), 4),
    "Erf": (np.vectorize(math.erf), 3),
    "Sin": (np.sin, 3),
    "Cos": (np.cos, 3),
    "Softplus": (lambda x: np.logaddexp(x, 0), 4),
    "Elu": (lambda x: np.where(x < 0, np.expm1(x), x), 3),
}
SPECIAL = np.array(
    [0, -0.0, 1, -1, 0.5, -2.5, 3, 7, 1e-40, 30, -30, 3e38, -3e38, np.inf, -np.inf, np.nan], "f"
)
BINARY = "Add Sub Mul Div Pow Max Min Sum Mean PRelu Equal Greater GreaterOrEqual Less LessOrEqual"
BOOLEAN = {"And", "Or", "Xor", "Not", "Where", "Cast"}


def after_neg(ops):
    """A Neg before each op makes a group, and changes nothing that a second one cannot undo."""
    inputs = {op: f"n{op}, b" if op in BINARY.split() else f"n{op}" for op in ops}
    body = "".join(f"n{op} = Neg (a{op}) {op}_y = {op} ({inputs[op]})\n" for op in ops)
    sources = ", ".join(f"float[n] a{op}" for op in ops)
    results = ", ".join(f"{op}_y" for op in ops)
    return parse(f"g ({sources}, float[n] b) => ({results}) {{ {body} }}", opset=24)


def test_error_bounds(build):
    random = np.random.default_rng(0)
    any_float = random.integers(0, 2**32, 200_000, np.uint32).view(np.float32)
    scaled = (random.uniform(-1, 1, 50_000) * scale for scale in (1, 5, 100, 1e5))
    x = np.concatenate([any_float[np.isfinite(any_float)], *scaled], dtype=np.float32)
    kernels = build(after_neg(ULP_BOUNDS))
    assert kernels.ops == {"fused": len(ULP_BOUNDS)}
    results = kernels.session.run(None, {f"a{op}": -x for op in ULP_BOUNDS} | {"b": x})
    for (op, (exact, bound)), got in zip(ULP_BOUNDS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            want = exact(x.astype(np.float64))
            rounded = want.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite], op)
        ulps = np.abs(got[finite] - want[finite]) / np.spacing(np.abs(rounded[finite]))
        assert ulps.max() <= bound, (op, x[finite][ulps.argmax()], ulps.max())


def test_special_values_behave_as_in_onnxruntime(build):
    ops = sorted(set(FORMULAS) - BOOLEAN)
    a, b = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    kernels, feed = build(after_neg(ops)), {f"a{op}": -a for op in ops} | {"b": b}
    assert kernels.ops == {"fused": len(ops)}
    results, expected = (session.run(None, feed) for session in (kernels.session, kernels.original))
    for op, got, want in zip(ops, results, expected, strict=True):
        # onnxruntime's own sine and cosine are only approximate for the largest floats.
        compared = np.abs(a) != 3e38 if op in ("Sin", "Cos") else slice(None)
        try:
            assert_same(got[compared], want[compared])
            zeros = (got == 0) & (want == 0)
            assert_same(np.signbit(got[zeros]), np.signbit(want[zeros]))
        except AssertionError as error:
            raise AssertionError(op) from error


def test_integers_and_bools(build):
    model = parse("""
        g (float[n] x, int32[n] i, int64[n] l, bool[n] m, uint8[n] u) => (y, z, w) {
            wide = Cast <to = 7> (i)
            product = Mul (wide, l)
            size = Abs (product)
            z = Max (size, l)
            negative = Less (l, wide)
            either = Xor (negative, m)
            w = Not (either)
            pixel = Cast <to = 1> (u)
            whole = Cast <to = 6> (x)
            back = Cast <to = 1> (whole)
            y = Where (w, pixel, back)
        }""")
    random = np.random.default_rng(0)
    feed = {
        "x": random.uniform(-9, 9, 37).astype(np.float32),
        "i": random.integers(-(2**31), 2**31, 37, np.int32),
        "l": random.integers(-(2**31), 2**31, 37),
        "m": random.random(37) < 0.5,
        "u": random.integers(0, 256, 37, np.uint8),
    }
    kernels = build(model)
    assert kernels.ops == {"fused": 1}
    kernels.agree(feed)


def test_bytes_are_moved_and_cast_but_not_computed_with(build):
    model = parse("""
        g (uint8[2,n] u) => (wrapped, swapped, y) {
            doubled = Add (u, u)
            wrapped = Cast <to = 1> (doubled)
            top, bottom = Split <axis = 0, num_outputs = 2> (u)
            wide = Cast <to = 6> (top)
            sum = Add (wide, wide)
            y = Cast <to = 1> (sum)
            swapped = Concat <axis = 0> (bottom, top)
        }""")
    kernels = build(model)
    assert kernels.ops["Add"] == 1
    kernels.agree({"u": np.arange(182, 256, dtype=np.uint8).reshape(2, 37)}, runs={"pointwise"})
