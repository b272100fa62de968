"""Each bound holds the numbers that onnxruntime computes, and an unknown op has none."""

from dataclasses import asdict

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import normal, open_session, parse
from masked_models import DEPTH, draw_form, feeds, masked_model

from graphpass.passes.unread.bounds import Bounds
from graphpass.shapes.analysis import Facts


def bounds_of(proto, limit=3):
    model = ir.from_proto(proto)
    bounds = Bounds(Facts(model), model.opset_imports[""])
    bounds.limit(model.graph.inputs[0], limit)
    for node in model.graph:
        bounds.add(node)
    return bounds, {value.name: value for node in model.graph for value in node.outputs}


def inner_values(proto, names, feed):
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return dict(zip(names, open_session(proto).run(None, feed), strict=True))


@pytest.mark.parametrize(
    "formula",
    [
        *(
            f"{op} (x)"
            for op in "Abs Cos Erf Gelu HardSigmoid HardSwish Mish Neg Relu Sigmoid".split()
        ),
        *(f"{op} (x)" for op in "Sin Softmax Tanh ReduceMean Transpose".split()),
        *(f"{op} (x, w)" for op in "Add Div Max Min Mul Sub Sum MatMul LayerNormalization".split()),
        *(f"{op} (x)" for op in "Elu Exp LeakyRelu ReduceMax Softplus".split()),
        *(f"{op} (x, last)" for op in ["ReduceL2", "ReduceSum"]),
        "Clip (x, three)",
        "Log (w)",
        "Mul (x, x)",
        "Pow (x, three)",
        "Gemm <alpha = 2.0, beta = -3.0, transB = 1> (x, w, three)",
        "MatMul (w, x)",
        "Reciprocal (w)",
        "Sqrt (w)",
    ],
)
def test_the_rule_of_an_op_holds_at_the_extremes(formula):
    weights = {"w": abs(normal(4, 4)) + 0.1, "three": np.float32(3), "last": np.array([1])}
    if formula.startswith("LayerNorm"):
        weights["w"] = weights["w"][0]
    proto = parse(f"g (float[4,4] x) => (y) {{ y = {formula} }}", **weights)
    bounds, values = bounds_of(proto)
    low, high = bounds[values["y"]]
    for x in [np.full((4, 4), 3), np.full((4, 4), -3), 3 * np.eye(4), normal(4, 4).clip(-3, 3)]:
        y = inner_values(proto, ["y"], {"x": x.astype(np.float32)})["y"]
        assert low - 1e-5 * abs(low) <= y.min() and y.max() <= high + 1e-5 * abs(high)


@pytest.mark.parametrize(
    "formula", ["Tan (x)", "Log (x)", "Sqrt (x)", "Div (x, x)", "Mul (x, huge)"]
)
def test_what_may_not_be_finite_has_no_bound(formula):
    proto = parse(
        f"g (float[4] x) => (z) {{ y = {formula} \n z = Tanh (y) }}", huge=np.float32(3e38)
    )
    bounds, values = bounds_of(proto)
    assert bounds[values["z"]] is None and bounds.causes[values["z"]] is values["y"].producer()


@pytest.mark.parametrize("seed", range(6))
def test_a_transformer_stays_within_its_bounds(seed):
    random = np.random.default_rng(seed)
    form = asdict(draw_form(random)) | {"source": "features", "dims": "static", "norm": "spelled"}
    proto = masked_model(**form | {"attention": "spelled", "layout": "copied sizes", "fill": "1e4"})
    bounds, values = bounds_of(proto, limit=100)
    bounded = [name for name, value in values.items() if bounds[value]]
    found = inner_values(proto, bounded, feeds("features", random)["right"])
    heads = 0
    for name, data in found.items():
        low, high = bounds[values[name]]
        assert low - 1e-5 <= data.min() and data.max() <= high + 1e-5, name
        if name.startswith("Reshape") and data.shape[-1] == DEPTH:
            norm = bounds.head_norm(values[name], DEPTH)
            assert np.linalg.norm(data, axis=-1).max() <= norm < 10
            heads += 1
    assert heads == 6
