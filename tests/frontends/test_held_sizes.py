"""A fixed dim gets another size only if the model's constants let it, or if it is a batch."""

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
BRANCHES = """y = If (flag)
    <then_branch = a () => (bad) {{ bad = {} }}, else_branch = b () => (u) {{ u = Flatten (x) }}>"""
# The batch is B in each. These are rewritten, and all have it on the first axis of their result.
HELD = [
    "y = Reshape (x, [B, -1])",
    "y = Reshape (x, [B, 36])",
    "y = Reshape (x, [B, -1, 9])",
    "r = Reshape (x, [-1, 9]) s = Softmax (r) y = Reshape (s, [B, 4, 9])",
    "t = Transpose <perm = [1, 0, 2, 3]> (x) r = Reshape (t, [4, B, -1])"
    " y = Transpose <perm = [1, 0, 2]> (r)",
    # The batch lies inside the merged axis here.
    "t = Transpose <perm = [1, 0, 2, 3]> (x) m = Reshape (t, [-1, 9]) s = Softmax (m)"
    " r = Reshape (s, [4, B, 9]) y = Transpose <perm = [1, 0, 2]> (r)",
    "c = Concat <axis = 0> ([B], [-1]) y = Reshape (x, c)",
    "c = ConstantOfShape ([B, 1, 3, 3]) y = Concat <axis = 1> (x, c)",
    "o = ConstantOfShape ([1]) c = Expand (o, [B, 1, 3, 3]) y = Concat <axis = 1> (c, x)",
    "o = ConstantOfShape ([1, 1, 3, 3]) c = Tile (o, [B, 1, 1, 1]) y = Concat <axis = 1> (c, x)",
    'y = Resize (x, "", "", [B, 4, 6, 6])',
    "y = Slice (x, [0, 1], [B, 3], [0, 1])",
    "h = ConstantOfShape ([1, B, 2]) " + LSTM.format("g", ', "", "", h') + " y = Squeeze (g, [0])",
    BRANCHES.format("Reshape (x, [B, -1])"),
    "y = local.flat (x, [B, -1])",
    "c = ConstantOfShape ([B, 1, 1, 1]) y = Add (x, c)",
    "m = ReduceMean (x, [1]) y = Expand (m, [B, 4, 3, 3])",
    "c = ConstantOfShape ([B, 2]) f = Flatten (x) y = Gemm (f, dense, c)",
    "y = Gather (x, rows)",
    "y = GatherND (x, places)",
    "i = Expand ([2], [B, 1, 3, 3]) y = GatherElements <axis = 1> (x, i)",
    # This is how an attention with the sequence first merges its heads.
    "t = Transpose <perm = [1, 0, 2, 3]> (x) h = Reshape (t, [4, -1, 3]) m = Reshape (h, [-1, 9])"
    " r = Reshape (m, [4, B, 9]) y = Transpose <perm = [1, 0, 2]> (r)",
    "s = Shape (x) c = ConstantOfShape ([B, 4, 1, 1]) e = Expand (c, s) y = Add (x, e)",
    # Only folding shows the sizes after this Pad.
    "m = Reshape ([0, 0, 0, 0, 1, 1, 0, 2], [4, 2]) t = Transpose (m) p = Reshape (t, [-1])"
    " q = Pad (x, p) y = Reshape (q, [B, 100])",
]
# No row has a result of its own in these, and the node at fault is `bad`.
MIXED = [
    "bad = Split (x, [B])",
    "bad = GatherND (x, [L, 2])",
    "u = ConstantOfShape ([3, 3]) bad = ScatterND (x, [L, 2], u)",
    "bad = Softmax <axis = 0> (x)",
    "bad = ReduceMax (x) y = Sub (x, bad)",
    "f = Flatten (x) t = Transpose (f) bad = MatMul (f, t)",
    "r = Relu (x) bad = CumSum (r, zero) y = Neg (bad)",
    "n = IsNaN (x) bad = NonZero (n) s = Size (bad) c = Cast <to = 1> (s) y = Add (x, c)",
    # Only a run shows this one.
    "s = Shape <end = 1> (x) n = Cast <to = 1> (s) bad = Mul (x, n) y = Neg (bad)",
]
MIXED_AT = {
    1: ["bad = Squeeze (x, [0])", "bad = Squeeze (x)"],
    2: [
        "bad = Gather (x, [1])",
        "bad = Slice (x, [0], [1], [0])",
        "c = ConstantOfShape ([3, B]) f = Flatten (x) bad = MatMul (c, f)",
        'c = ConstantOfShape ([B]) bad = Einsum <equation = "b...,b->b..."> (x, c)',
        "c = Cast <to = 1> (rows) r = Reshape (c, [B, 1, 1, 1]) bad = Add (x, r)",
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
    rows = np.arange(shape[0])
    own = {"rows": rows, "places": np.stack([rows, rows * 0 + 2], 1), "zero": np.array(0)}
    constants = {name: data for name, data in (WEIGHTS | own).items() if name in body}

    def named(match):
        items = match[0].replace("B", str(shape[0])).replace("L", str(shape[0] - 1))
        constants[name := f"ints{len(constants)}"] = np.array(json.loads(items))
        return name

    body = re.sub(r"(?<!= )\[[-\dBL, ]+\]", named, body)
    flag = ", bool flag = {1}" if "flag" in body else ""
    text = f"""<ir_version: 10, opset_import: ["": 20, "local": 1]>
        g (float{list(shape)} x{flag}) => ({"y" if "y =" in body else "bad"}) {{ {body} }}
        <domain: "local", opset_import: ["": 20]> flat (a, s) => (b) {{ b = Reshape (a, s) }}"""
    model = parse(text, **constants)
    open_session(model).run(None, {"x": normal(*shape)})
    return model


def resize(model, shape):
    return graphpass.optimize(model, "out.onnx", shapes={"x": shape}, check=False, library=False)


@pytest.mark.parametrize(
    ("batch", "body"), [(batch, body) for batch in (1, 2) for body in MIXED + MIXED_AT[batch]]
)
def test_a_batch_whose_rows_mix_is_refused(batch, body):
    with pytest.raises(graphpass.InputError, match=r"node 'bad' (is built|would not give)"):
        resize(model_of(body, (batch, 4, 3, 3)), ["batch", 4, 3, 3])


def test_a_dim_of_another_name_may_mix():
    resize(model_of("y = Softmax <axis = 0> (x)", (2, 4, 3, 3)), ["time", 4, 3, 3])
    assert open_session("out.onnx").get_outputs()[0].shape == ["time", 4, 3, 3]


@pytest.mark.parametrize("size", ["batch", 6])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("body", GENERIC + HELD)
def test_each_row_keeps_its_result(batch, body, size):
    model, x = model_of(body, (batch, 4, 3, 3)), normal(6, 4, 3, 3)
    resize(model, [size, 4, 3, 3])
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
    with pytest.raises(graphpass.InputError, match="Concat node 'y'"):
        resize(model, ["n", 3])
    graphpass.optimize(model, "out.onnx", shapes={"x": ["n", 3], "z": ["n", 3]}, check=False)


def test_a_batch_on_the_second_axis_beside_a_dynamic_length():
    text = """g (float[t,1,8] x) => (float[t,1,8] y)
        <int64[3] a = {-1, 2, 4}, int64[3] b = {-1, 1, 8}> {
        heads = Reshape (x, a) s = Softmax <axis = 0> (heads) y = Reshape (s, b) }"""
    result = graphpass.optimize(parse(text), "out.onnx", shapes={"x": ["t", "batch", 8]})
    x = normal(7, 3, 8)
    want = np.exp(x) / np.exp(x).sum(0)
    assert result.check.passed
    assert_same(open_session("out.onnx").run(None, {"x": x}), [want])


def test_indices_into_a_flattened_mask_of_any_length():
    text = """g (float[1,t] x) => (y) <int64 zero = {0}, int64 one = {1}, int64[1] front = {0}> {
        s = Shape (x) t = Gather (s, one) r = Range (zero, t, one) i = Unsqueeze (r, front)
        f = Flatten <axis = 2> (x) y = Gather (f, i) }"""
    graphpass.optimize(parse(text), "out.onnx", shapes={"x": ["batch", "t"]}, check=False)
    x = normal(3, 7)
    assert_same(open_session("out.onnx").run(None, {"x": x}), [x[..., None]])


def test_check_holds_another_model_to_the_rows_of_the_original():
    original = model_of("f = Reshape (x, [1, -1]) y = Softmax (f)", (1, 4, 3, 3))
    text = "g (float[batch,4,3,3] x) => (y) {{ f = Flatten (x) {} }}"
    mixing = "e = Exp (f) s = ReduceSum (e) y = Div (e, s)"
    for body, passes in ("y = Softmax (f)", True), (mixing, False):
        shapes = {"x": ["batch", 4, 3, 3]}
        assert graphpass.check(original, parse(text.format(body)), shapes=shapes).passed == passes


def test_the_rows_of_your_own_inputs_are_held_too():
    # Only an input of 123 makes this model use the size of its batch.
    body = """c = Constant <value = float {15252}> () m = Mul (x, x) s = Add (m, x) e = Equal (s, c)
        f = Cast <to = 1> (e) n = Shape <end = 1> (x) k = Cast <to = 1> (n) bad = Mul (f, k)
        y = Add (x, bad)"""
    model, shapes = model_of(body, (1, 4, 3, 3)), {"x": ["batch", 4, 3, 3]}
    x = np.full((3, 4, 3, 3), 123, np.float32)
    with pytest.raises(graphpass.InputError, match="'bad' would not give each row"):
        graphpass.optimize(model, "out.onnx", shapes=shapes, inputs={"x": x})


@pytest.mark.parametrize("pick", ["i = Identity (at)", "i = Sub (at, four)"])
def test_each_row_picks_by_an_index_of_its_own(pick):
    text = f"""g (float[1,4,3] x) => (y) <int64 four = {{4}}, int64[2] flat = {{4, 3}}> {{
        m = ReduceMax <keepdims = 0> (x, last) at = ArgMax <axis = 1, keepdims = 0> (m) {pick}
        f = Reshape (x, flat) y = Gather (f, i) }}"""
    resize(parse(text, last=[2]), ["batch", 4, 3])
    x = normal(7, 4, 3)
    assert_same(open_session("out.onnx").run(None, {"x": x}), [x[range(7), x.max(2).argmax(1)]])


def test_a_batch_beside_a_cut():
    text = """g (float[1,4] x) => (float[1,4] y, float[1,4] loss) { r = Relu (x) y = Neg (r)
        n = Shape <end = 1> (r) k = Cast <to = 1> (n) loss = Mul (r, k) }"""
    graphpass.optimize(parse(text), "out.onnx", shapes={"x": ["batch", 4]}, outputs="y")
    graphpass.optimize(parse(text), "o.onnx", shapes={"r": ["batch", 4]}, start_at="r", outputs="y")
    with pytest.raises(graphpass.InputError, match="'loss' would not give each row"):
        graphpass.optimize(parse(text), "out.onnx", shapes={"r": ["batch", 4]}, start_at="r")


def test_another_dim_may_get_the_size_with_which_rows_are_tried():
    resize(parse("g (float[1,3] x) => (y) { y = Reshape (x, s) }", s=[1, -1, 1]), ["batch", 5])
    assert_same(open_session("out.onnx").run(None, {"x": normal(2, 5)}), [normal(2, 5)[..., None]])
