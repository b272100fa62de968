"""The table of axes holds against onnxruntime: an op commutes with picks along other axes."""

import numpy as np
import onnx_ir as ir
import pytest
from helpers import normal, open_session, parse

from graphpass.ops.axes import last_axes, own_axes, permutation


def model(call, opset=20):
    text = f"""g (float[3,3,3] x) => (y)
        <int64[1] one = {{1}}, int64[1] two = {{2}}, int64[2] ends = {{-1, 1}},
         float[3] same = {{1, 1, 1}}, float[3,3] ones = {{1, 1, 1, 1, 1, 1, 1, 1, 1}}>
        {{ y = {call} }}"""
    proto = parse(text, opset)
    return proto, ir.from_proto(proto).graph[0]


@pytest.mark.parametrize(
    ("call", "opset", "own", "last"),
    [
        ("Tanh (x)", 20, [], 0),
        ("Softmax (x)", 20, [2], 1),
        ("Softmax <axis = 1> (x)", 20, [1], 0),
        ("LogSoftmax (x)", 12, [1, 2], 2),
        ("LayerNormalization <axis = -2> (x, ones)", 20, [1, 2], 2),
        ("InstanceNormalization (x, same, same)", 20, [2], 1),
        ("ReduceSum (x, ends)", 20, [1, 2], 2),
        ("ReduceMean <axes = [0]> (x)", 13, [0], 0),
        ("Concat <axis = -3> (x, x)", 20, [0], 0),
        ("Gather <axis = 1> (x, two)", 20, [1], 0),
        ("Slice (x, one, two, one)", 20, [1], 0),
        ("Transpose (x)", 20, [0, 2], 0),
    ],
)
def test_the_other_axes_are_independent(call, opset, own, last):
    proto, node = model(call, opset)
    assert (own_axes(node, 3, opset), last_axes(node, 3, opset)) == (own, last)
    session, x = open_session(proto), normal(3, 3, 3)
    (whole,) = session.run(None, {"x": x})
    for axis in set(range(3)) - set(own):
        (picked,) = session.run(None, {"x": x.take([2, 0, 0], axis)})
        np.testing.assert_allclose(picked, whole.take([2, 0, 0], axis), 1e-6, 1e-6)


@pytest.mark.parametrize("call", ["Reshape (x, ends)", "ReduceSum (x)", "local.Softmax (x)"])
def test_any_axis_may_be_one_of_an_op_that_names_none(call):
    assert own_axes(model(call)[1], 3, 20) is None


def test_axes_that_are_dropped_make_no_rows():
    assert last_axes(model("ReduceSum <keepdims = 0> (x, two)")[1], 3, 20) == 0


def test_permutations():
    assert permutation(model("Transpose (x)")[1], 3) == (2, 1, 0)
    assert permutation(model("Transpose (x)")[1]) is None
    assert permutation(model("Transpose <perm = [0, 0, 1]> (x)")[1], 3) is None
