"""A fixed dim gets another size only if the model's constants let it."""

import json
import re
from contextlib import nullcontext

import numpy as np
import pytest
from helpers import assert_same, normal, open_session, parse

import graphpass

WEIGHTS = {
    "filters": normal(5, 4, 3, 3),
    "dense": normal(36, 2),
    "gates": normal(1, 8, 36),
    "state_gates": normal(1, 8, 2),
}
LSTM = """f = Flatten (x) s = Unsqueeze (f, [0]) "", {} = LSTM <hidden_size = 2>
    (s, gates, state_gates{})"""
BRANCHES = """top = ReduceMax <keepdims = 0> (x) test = Cast <to = 9> (top) y = If (test)
    <then_branch = a () => (bad) {{ bad = {} }}, else_branch = b () => (u) {{ u = Flatten (x) }}>"""
# The batch is B in each, and the node that holds it is `bad`.
HELD = [
    "bad = Reshape (x, [B, -1])",
    "bad = Reshape (x, [B, 36])",
    "bad = Reshape (x, [B, -1, 9])",
    "bad = Reshape (x, [4, -1])",
    "t = Transpose <perm = [1, 0, 2, 3]> (x) bad = Reshape (t, [4, B, -1])",
    "c = Concat <axis = 0> ([B], [-1]) bad = Reshape (x, c)",
    "c = ConstantOfShape ([B, 1, 3, 3]) bad = Concat <axis = 1> (x, c)",
    "o = ConstantOfShape ([1]) c = Expand (o, [B, 1, 3, 3]) bad = Concat <axis = 1> (c, x)",
    "o = ConstantOfShape ([1, 1, 3, 3]) c = Tile (o, [B, 1, 1, 1]) bad = Concat <axis = 1> (c, x)",
    'bad = Resize (x, "", "", [B, 4, 6, 6])',
    "bad = Split (x, [B])",
    "bad = Slice (x, [0], [B], [0])",
    "bad = Gather (x, [L])",
    "bad = GatherND (x, [L, 2])",
    "u = ConstantOfShape ([3, 3]) bad = ScatterND (x, [L, 2], u)",
    "h = ConstantOfShape ([1, B, 2]) " + LSTM.format("bad", ', "", "", h'),
    BRANCHES.format("Reshape (x, [B, -1])"),
    "bad = local.flat (x, [B, -1])",
]
HELD_AT = {
    1: ["bad = Squeeze (x, [0])", "bad = Squeeze (x)"],
    2: [
        "c = ConstantOfShape ([B, 1, 1, 1]) bad = Add (x, c)",
        "bad = Expand (x, [B, 4, 3, 3])",
        "bad = Reshape (x, [8, -1])",
        "c = ConstantOfShape ([B, 2]) f = Flatten (x) bad = Gemm (f, dense, c)",
        "c = ConstantOfShape ([3, B]) f = Flatten (x) bad = MatMul (c, f)",
        'c = ConstantOfShape ([B]) bad = Einsum <equation = "b...,b->b..."> (x, c)',
    ],
}
GENERIC = [
    "c = Conv (x, filters) r = Relu (c) p = GlobalAveragePool (r) y = Flatten (p)",
    'c = Conv <auto_pad = "SAME_UPPER"> (x, filters) y = Reshape (c, [-1, 45])',
    "f = Reshape (x, [-1, 36]) y = MatMul (f, dense)",
    "f = Reshape (x, [0, -1]) g = Gemm (f, dense) y = Softmax (g)",
    "f = Reshape (x, [-1, 9]) g = Softmax (f) y = Reshape (g, [-1, 4, 9])",
    "s = Shape <end = 1> (x) c = Concat <axis = 0> (s, [-1]) y = Reshape (x, c)",
    "c = ConstantOfShape ([1, 4, 1, 1]) y = Add (x, c)",
    "m = ReduceMean (x, [2, 3]) y = Expand (m, [1, 4, 3, 3])",
    "s = Slice (x, [0, 0], [9223372036854775807, 1], [0, 1]) y = Squeeze (s, [1])",
    "a, y = Split <axis = 1> (x, [1, 3])",
    "y = Tile (x, [1, 2, 1, 1])",
    LSTM.format("h", "") + " y = Squeeze (h, [0])",
    BRANCHES.format("Reshape (x, [0, -1])"),
    "y = local.flat (x, [-1, 36])",
]


def model_of(body, shape):
    """A list in an operand's place becomes a constant."""
    constants = {name: data for name, data in WEIGHTS.items() if name in body}

    def named(match):
        items = match[0].replace("B", str(shape[0])).replace("L", str(shape[0] - 1))
        constants[name := f"ints{len(constants)}"] = np.array(json.loads(items))
        return name

    body = re.sub(r"(?<!= )\[[-\dBL, ]+\]", named, body)
    text = f"""<ir_version: 10, opset_import: ["": 20, "local": 1]>
        g (float{list(shape)} x) => ({"y" if "y =" in body else "bad"}) {{ {body} }}
        <domain: "local", opset_import: ["": 20]> flat (a, s) => (b) {{ b = Reshape (a, s) }}"""
    model = parse(text, **constants)
    open_session(model).run(None, {"x": normal(*shape)})
    return model


def resize(model, shape):
    return graphpass.optimize(model, "out.onnx", shapes={"x": shape}, check=False, library=False)


@pytest.mark.parametrize("size", ["batch", 6])
@pytest.mark.parametrize(
    ("batch", "body"), [(batch, body) for batch in (1, 2) for body in HELD + HELD_AT[batch]]
)
def test_a_held_batch_is_refused(batch, body, size):
    with pytest.raises(graphpass.InputError, match=r"axis 0 of the input 'x'.* 'bad' is built"):
        resize(model_of(body, (batch, 4, 3, 3)), [size, 4, 3, 3])


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("body", GENERIC)
def test_each_item_of_a_generic_model_keeps_its_result(batch, body):
    model, x = model_of(body, (batch, 4, 3, 3)), normal(6, 4, 3, 3)
    resize(model, ["batch", 4, 3, 3])
    original = open_session(model)
    want = [original.run(None, {"x": part})[0] for part in np.split(x, 6 // batch)]
    assert_same(open_session("out.onnx").run(None, {"x": x}), [np.concatenate(want)])


@pytest.mark.parametrize(
    ("body", "is_held"),
    [
        ("c = Conv (x, filters) p = GlobalMaxPool (c) y = Reshape (p, [1, 5])", False),
        ("r = Reshape (x, [1, 4, -1]) y = Gather <axis = 2> (r, [0])", False),
        ('y = Resize (x, "", "", [1, 4, 7, 7])', False),
        ("y = Slice (x, [1], [-1], [2])", False),
        (
            "s = Shape <start = 2> (x) a = Concat <axis = 0> ([-1], s) r = Reshape (x, a)"
            " b = Concat <axis = 0> ([2, 2], s) y = Reshape (r, b)",
            False,
        ),
        ("f = Flatten (x) bad = Gemm (f, dense)", True),
        ("bad = Reshape (x, [1, -1, 3, 3])", True),
        ("bad = AveragePool <kernel_shape = [3, 3]> (x)", True),
        ("bad = Slice (x, [1], [3], [2])", True),
        ('r = Relu (x) bad = Resize (r, "", "", [1, 4, 6, 6])', True),
    ],
)
def test_the_sizes_of_an_image(body, is_held):
    model = model_of(body, (1, 4, 3, 3))
    with pytest.raises(graphpass.InputError, match="'bad'") if is_held else nullcontext():
        resize(model, [1, 4, "height", "width"])


def test_inputs_change_together():
    model = parse("g (float[2,3] x, float[2,3] z) => (y) { y = Concat <axis = 1> (x, z) }")
    with pytest.raises(graphpass.InputError, match="Concat 'y'"):
        resize(model, ["n", 3])
    graphpass.optimize(model, "out.onnx", shapes={"x": ["n", 3], "z": ["n", 3]}, check=False)
