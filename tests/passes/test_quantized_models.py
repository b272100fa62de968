"""Beside QuantizeLinear and DequantizeLinear, onnxruntime must fuse as it does in the original."""

import numpy as np
import onnxruntime as ort
import pytest
from helpers import normal, op_counts, parse

import graphpass

SIZE = 64
TAIL = "t = Tanh (h) y = Mul (t, h)"
QUANTIZED = "xq = QuantizeLinear (x, step, zero) a = DequantizeLinear (xq, step, zero)"
REQUANTIZED = "hq = QuantizeLinear (h, coarse, zero) y = DequantizeLinear (hq, coarse, zero)"
BODIES = {
    "transposing Gemm": f"h = Gemm <transB = 1> (x, w, b) {TAIL}",
    "plain Gemm": f"h = Gemm (x, w, b) {TAIL}",
    "scaled Gemm": f"h = Gemm <alpha = 0.5> (x, w, b) {TAIL}",
    "Gemm without a bias": f"h = Gemm <beta = 0.0> (x, w, b) {TAIL}",
    "flipped twice": f"f = Transpose (x) h = Gemm <transA = 1> (f, w, b) {TAIL}",
    "flipped weights": f"f = Transpose (w) h = Gemm <transB = 1> (x, f, b) {TAIL}",
    "MatMul and bias": f"m = MatMul (x, w) h = Add (m, b) {TAIL}",
    "MatMul and residual": f"m = MatMul (x, w) h = Add (m, x) {TAIL}",
    "scaled MatMul": f"m = MatMul (x, w) h = Mul (m, step) {TAIL}",
    "scaled operand": f"e = Tanh (x) m = Mul (step, e) h = MatMul (m, w) {TAIL}",
    "weights times ones": f"v = Mul (w, ones) h = MatMul (x, v) {TAIL}",
    "negated twice": f"u = Neg (w) v = Neg (u) h = MatMul (x, v) {TAIL}",
    "reshaped and back": f"u = Reshape (w, flat) v = Reshape (u, square) h = MatMul (x, v) {TAIL}",
    "shared weights": "e = Exp (x) m = MatMul (x, w) h = MatMul (e, w) y = Mul (m, h)",
    "loop": """y = Scan <num_scan_inputs = 1, body = b (float[64] row) => (float[64] out) {
        out = MatMul (row, w) }> (x)""",
    "float weights and bias": f"{QUANTIZED} m = MatMul (a, dense) h = Add (m, b) {REQUANTIZED}",
    "folded scale": f"{QUANTIZED} m = Gemm (a, dense, b) h = Mul (m, b) {REQUANTIZED}",
    "neutral result": f"{QUANTIZED} m = MatMul (a, w) h = Mul (m, ones) {REQUANTIZED}",
    "neutral input": f"{QUANTIZED} m = Mul (a, ones) h = Gemm (m, dense, b) {REQUANTIZED}",
}


def quantized_model(body, axis=1):
    return parse(
        f"""g (float[n,64] x) => (float[n,64] y) {{
            w = DequantizeLinear <axis = {axis}> (q, scales) {body} }}""",
        21,
        q=(normal(SIZE, SIZE) * 40).clip(-127, 127).astype(np.int8),
        scales=abs(normal(SIZE)) * np.float32(0.003),
        dense=normal(SIZE, SIZE, seed=1) / 8,
        b=normal(SIZE, seed=2),
        ones=np.ones(SIZE, np.float32),
        step=np.float32(1 / 32),
        coarse=np.float32(1 / 16),
        zero=np.uint8(128),
        flat=np.int64([-1]),
        square=np.int64([SIZE, SIZE]),
    )


def run(source, level, library=None):
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    options.intra_op_num_threads = 1
    if library:
        options.register_custom_ops_library(str(library.absolute()))
    return ort.InferenceSession(source, options).run(None, {"x": normal(40, SIZE)})[0]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_is_no_lossier_than_the_original(body, axis):
    levels, source = ort.GraphOptimizationLevel, quantized_model(body, axis).SerializeToString()
    exact = run(source, levels.ORT_DISABLE_ALL)
    allowed = 1e-4 + 2 * abs(run(source, levels.ORT_ENABLE_ALL) - exact).max()
    eager = {"batchmm": {"min_side": 2, "min_tree": 2}}
    result = graphpass.optimize(source, "out.onnx", check=False, options=eager)
    for library in {None, result.library}:
        assert abs(run("out.onnx", levels.ORT_ENABLE_ALL, library) - exact).max() <= allowed


def test_a_reshape_between_markers_still_gets_a_constant_shape():
    body = (
        f"{QUANTIZED} s = Shape (x) t = Concat <axis = 0> (s, one) h = Reshape (a, t) {REQUANTIZED}"
    )
    model = parse(
        f"g (float[n,4] x) => (y) {{ {body} }}",
        step=np.float32(0.1),
        coarse=np.float32(0.2),
        zero=np.uint8(128),
        one=np.int64([1]),
    )
    graphpass.optimize(model, "out.onnx", check=False, target="portable")
    assert op_counts() == {"QuantizeLinear": 2, "DequantizeLinear": 2, "Reshape": 1}
