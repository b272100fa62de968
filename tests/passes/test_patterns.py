"""The matcher finds formulas, and says where a graph parts from one."""

import onnx_ir as ir
import pytest
from helpers import parse

from graphpass.passes.patterns import NoMatchError, Number, Op, Pattern

X, W, FACTOR = Pattern(), Pattern(), Number()


def result(body, outputs="y"):
    text = f"""g (float[3] a, float[3] b) => ({outputs})
        <float one = {{1}}, float two = {{2}}, float[1,1] wide = {{1}}> {{ {body} }}"""
    return ir.from_proto(parse(text)).graph.outputs[0]


@pytest.mark.parametrize("total", ["Add (p, one)", "Add (one, p)"])
@pytest.mark.parametrize("product", ["Mul (a, t)", "Mul (t, a)"])
def test_sums_and_products_match_in_either_order(product, total):
    match = (X * Op("Erf|Tanh", W) + 1).require(result(f"t = Tanh (b) p = {product} y = {total}"))
    assert (match[X].name, match[W].name) == ("a", "b")
    assert [node.op_type for node in match.nodes] == ["Add", "Mul", "Tanh"]


def test_every_way_is_tried():
    found = (X * W).matches(result("y = Mul (a, b)"))
    assert [match[X].name for match in found] == ["a", "b"]
    scaled = X * FACTOR | X / FACTOR
    match = scaled.require(result("y = Div (a, two)"))
    assert (match.node(scaled).op_type, match.number(FACTOR)) == ("Div", 2)


def test_a_number_adds_no_axis():
    total = result("y = Add (a, wide)")
    assert (X + 1).match(total, rank=2)
    assert not (X + 1).match(total, rank=1)
    assert not (X + Number(1, is_bare=True)).match(total, rank=2)


def test_only_the_result_and_shared_values_may_be_read_elsewhere():
    total = result("n = Neg (a) y = Add (n, b) z = Mul (n, y)", "y, z")
    assert not (Op("Neg", X) + W).match(total)
    assert (Op("Neg", X, shared=True) + W).match(total)


def test_further_operands_have_to_be_allowed():
    total = result("y = Sum (a, b, a)")
    assert Op("Sum", X, ...).match(total)
    assert not Op("Sum", X, W).match(total)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Sub (a, b)", "y comes from no Add"),
        ("p = Div (a, a) y = Add (p, one)", "p comes from no Mul"),
        ("p = local.Mul (a, a) y = Add (p, one)", "p comes from no Mul"),
        ("p = Mul (a, b) y = Add (p, one)", "b is not a"),
        ("p = Mul (a, a) y = Add (two, p)", "two is 2, and not 1"),
        ("p = Mul (a, a) y = Add (p, b)", "b is no constant scalar"),
        ("p = Mul (a, a) y = Add (p, p)", "p is read elsewhere too"),
    ],
)
def test_the_reason_is_that_of_the_furthest_attempt(body, reason):
    with pytest.raises(NoMatchError, match=f"^{reason}$"):
        (X * X + 1).require(result(body))
