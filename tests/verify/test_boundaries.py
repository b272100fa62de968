"""Generated inputs reach the rare values and lengths at which two models differ."""

import numpy as np
import pytest
from helpers import parse

import graphpass

f32 = np.float32
HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "local": 1]>'
FLOATS = "(float[n,4] x)"
TREE = """y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, nodes_treeids = [0, 0, 0],
    nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0], nodes_values = [77.25, 0.0, 0.0],
    nodes_modes = ["@", "LEAF", "LEAF"], nodes_truenodeids = [1, 0, 0],
    nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0], target_nodeids = [1, 2],
    target_ids = [0, 0], target_weights = [1.0, 2.0]> (x)"""

# Each entry has the inputs, a body, and what its @ stands for in the two models.
PAIRS = {
    "a word of an encoder": (
        "(string[n] x)",
        'y = ai.onnx.ml.LabelEncoder <keys_strings = ["cat", "dog"], values_int64s = [1, @]> (x)',
        ("2", "3"),
    ),
    "a word that an encoder lacks": (
        "(string[n] x)",
        """y = ai.onnx.ml.LabelEncoder
            <keys_strings = ["cat", "dog"], values_int64s = [1, 2], default_int64 = @> (x)""",
        ("8", "9"),
    ),
    "a number of an encoder": (
        "(int64[n] x)",
        "y = ai.onnx.ml.LabelEncoder <keys_int64s = [1990, 70001], values_int64s = [1, @]> (x)",
        ("2", "3"),
    ),
    "a word that is compared": (
        "(string[n] x)",
        """k = Constant <value = string {"cat"}> () e = Equal (x, k)
        v = Constant <value_float = @> () y = Where (e, v, one)""",
        ("2.0", "3.0"),
    ),
    "the split of a tree": (FLOATS, TREE, ("BRANCH_LEQ", "BRANCH_LT")),
    "a tie": (FLOATS, "y = @ (x, fraction)", ("Greater", "GreaterOrEqual")),
    "NaN": (FLOATS, "t = IsNaN (x) y = Where (t, @, x)", ("one", "fraction")),
    "infinity": (FLOATS, "t = IsInf (x) y = Where (t, @, x)", ("one", "fraction")),
    "an imputer": (
        FLOATS,
        """y = ai.onnx.ml.Imputer <imputed_value_floats = [@], replaced_value_float = nan> (x)""",
        ("2.0", "3.0"),
    ),
    "a length that is cut off": (
        "(float[1,length] x)",
        "y = Slice (x, first, @, second)",
        ("limit", "endless"),
    ),
    "a length that is compared": (
        "(float[1,length] x)",
        "s = Shape <start = 1> (x) t = Greater (s, limit) y = Where (t, @, x)",
        ("one", "fraction"),
    ),
}
WEIGHTS = {
    "one": f32(1),
    "fraction": f32(0.37),
    "first": [0],
    "second": [1],
    "limit": [512],
    "endless": [2**62],
}


def model_of(inputs, body):
    used = {name: data for name, data in WEIGHTS.items() if name in body}
    return parse(f"{HEADER} g {inputs} => (y) {{ {body} }}", **used)


@pytest.mark.parametrize("name", PAIRS)
def test_a_difference_is_found_at(name):
    inputs, body, choices = PAIRS[name]
    first, second = (model_of(inputs, body.replace("@", choice)) for choice in choices)
    assert graphpass.check(first, first).verdict == "match"
    report = graphpass.check(first, second)
    assert report.verdict == "mismatch" and not report.interface
    assert not any(run.error for run in report.runs)


def test_an_encoder_in_a_function_may_get_its_keys_from_the_call():
    model = parse(f"""{HEADER} g (int64[n] x) => (y) {{ y = local.f <keys = [1, 2]> (x) }}
        <domain: "local", opset_import: ["ai.onnx.ml": 3]> f <keys> (x) => (y) {{
        y = ai.onnx.ml.LabelEncoder <keys_int64s: ints = @keys, values_int64s = [5, 6]> (x) }}""")
    assert graphpass.check(model, model).verdict == "match"


def test_the_channels_of_a_group_norm():
    body = "y = GroupNormalization <num_groups = 11> (x, k, k)"
    model = parse(f"g (float[b,c,t] x) => (y) {{ {body} }}", 21, k=np.ones(22, f32))
    assert {run.shapes["x"][1] for run in graphpass.check(model, model).runs} == {22}


@pytest.mark.parametrize(("op", "count"), [("Neg", 18), ("Relu", 19)])
def test_the_number_of_sets_for_a_small_model(op, count):
    model = model_of(FLOATS, f"y = {op} (x)")
    assert len({run.inputs for run in graphpass.check(model, model).runs}) == count


def test_the_number_of_sets_for_a_large_model(monkeypatch):
    monkeypatch.setattr("graphpass.verify.inputs.generate._EXPLORING_BYTES", 0)
    values = model_of(FLOATS, "y = Neg (x)")
    tokens = parse(
        "g (int64[n] x) => (y) { y = Gather (table, x) }", table=np.arange(50, dtype=f32)
    )
    for model, count in ((values, 6), (tokens, 4)):
        assert len({run.inputs for run in graphpass.check(model, model).runs}) == count
