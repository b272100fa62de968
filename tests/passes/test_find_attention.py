"""The record of an attention names its parts, whether or not a kernel can take it."""

import numpy as np
import onnx_ir as ir
import pytest
from helpers import parse

from graphpass.passes.attention import attention_nodes, find_attention
from graphpass.passes.patterns import NoMatchError
from graphpass.shapes.analysis import Facts

ATTENTION = """g (T[1,4,n,8] q, T[1,2,m,8] k, T[1,2,m,8] v, bool[n,m] seen, T[n,m] bias) => (y) {
    scaled = Mul (q, half) keys = Gather <axis = 1> (k, twice) values = Gather <axis = 1> (v, twice)
    turned = Transpose <perm = [0, 1, 3, 2]> (keys) products = MatMul (scaled, turned)
    SCORES
    w = Softmax (scores) missing = IsNaN (w) guarded = Where (missing, zero, w)
    mixed = MatMul (guarded, values) y = Transpose <perm = [0, 2, 1, 3]> (mixed)
}"""
MASKED = "masked = Where (seen, products, zero) scores = Add (bias, masked)"


def site(scores, dtype="float"):
    text = ATTENTION.replace("SCORES", scores).replace("T[", f"{dtype}[")
    half, zero = np.array([0.5, 0], dtype[0])
    model = ir.from_proto(parse(text, half=half, zero=zero, twice=np.array([0, 0, 1, 1])))
    (softmax,) = (node for node in model.graph if node.op_type == "Softmax")
    return softmax, Facts(model), 20


@pytest.mark.parametrize("dtype", ["float", "double"])
def test_the_parts(dtype):
    softmax, facts, opset = site(MASKED, dtype)
    found = find_attention(softmax, facts, opset)
    borders = found.query, found.key, found.value, found.result
    assert [border.tensor.name for border in borders] == ["q", "k", "v", "y"]
    assert [border.order for border in borders] == [(), (0, 1, 3, 2), (), (0, 2, 1, 3)]
    assert (found.scale, found.repeats, found.zeroes_nan) == (0.5, 2, True)
    assert [node.op_type for node in found.score_ops] == ["Where", "Add"]
    assert [mask.name for mask in found.masks] == ["seen", "bias"] and found.bias.name == "bias"
    assert set(found.nodes) == set(softmax.graph)
    assert bool(attention_nodes(softmax, facts, opset)) == (dtype == "float")


def test_a_lone_factor_of_the_scores_goes_into_the_scale():
    found = find_attention(*site("scores = Div (products, half)"))
    assert (found.scale, found.score_ops, found.masks, found.bias) == (1, (), (), None)


def test_what_is_added_before_another_op_is_no_bias():
    found = find_attention(*site("biased = Add (products, bias) scores = Tanh (biased)"))
    assert [mask.name for mask in found.masks] == ["bias"] and found.bias is None


def test_the_reason_names_the_value():
    with pytest.raises(NoMatchError, match="scores comes from no matmul"):
        find_attention(*site("scores = Add (products, products)"))
