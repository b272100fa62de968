"""What onnxruntime's optimizer makes of a group's body, where there is no library."""

import numpy as np
import onnxruntime as ort
from helpers import normal, op_counts, parse

import graphpass


def test_a_norm_of_a_vector_with_a_scale_of_one_element():
    text = """g (float[5] v) => (y) { x = Neg (v) p = Pow (x, two) r = ReduceMean (p, last)
        a = Add (r, two) s = Sqrt (a) d = Div (x, s) m = Mul (d, scale) y = Add (m, scale) }"""
    model = parse(text, 18, two=np.float32(2), last=[-1], scale=np.float32([3]))
    graphpass.optimize(model, "out.onnx", check=False, library=False)
    v = normal(5)
    (y,) = ort.InferenceSession("out.onnx").run(None, {"v": v})
    assert op_counts()["group"] > 0
    np.testing.assert_allclose(y, -v / np.sqrt((v**2).mean() + 2) * 3 + 3, rtol=1e-5)
