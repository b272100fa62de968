"""An axis is followed only through an op that treats each of its positions by itself."""

import numpy as np
import onnx_ir as ir
import pytest
from helpers import normal, open_session, parse

from graphpass.shapes.analysis import Facts
from graphpass.shapes.assumptions import assume
from graphpass.shapes.dims import is_positive
from graphpass.shapes.follow import Axis, spread

SHAPE = (2, 3, 4)
CONSTANTS = {
    "w": normal(4, 5),
    "left": normal(5, 3),
    "row": normal(4),
    "channels": normal(3),
    "one": np.array([1]),
    "two": np.array([2]),
    "picks": np.array([[1, 0], [2, 2]]),
    "merged": np.array([6, 4]),
    "parted": np.array([2, 3, 2, 2]),
    "askew": np.array([2, 4, 3]),
    "wider": np.array([5, 1, 1, 1]),
}


@pytest.mark.parametrize(
    ("formula", "followed"),
    [
        ("Mul (x, row)", [0, 1, 2]),
        ("MatMul (x, w)", [0, 1]),
        ("MatMul (left, x)", [0, 2]),
        ("MatMul (x, row)", []),
        ("LayerNormalization (x, row)", [0, 1]),
        ("InstanceNormalization (x, channels, channels)", []),
        ("Softmax <axis = 1> (x)", [0, 2]),
        ("ReduceSum <keepdims = 0> (x, one)", [0, 2]),
        ("ReduceMax (x, two)", [0, 1]),
        ("Concat <axis = 1> (x, x)", [0, 2]),
        ("Slice (x, one, two, one)", [0, 2]),
        ("Gather <axis = 1> (x, picks)", [0, 2]),
        ("Transpose <perm = [2, 0, 1]> (x)", [0, 1, 2]),
        ("Reshape (x, merged)", [0, 1, 2]),
        ("Reshape (x, parted)", [0, 1]),
        ("Reshape (x, askew)", [0]),
        ("Unsqueeze (x, one)", [0, 1, 2]),
        ("Expand (x, wider)", [0, 1, 2]),
        ("com.microsoft.BiasGelu (x, row)", [0, 1]),
        ("com.microsoft.SkipLayerNormalization (x, x, row)", [0, 1]),
        ("CumSum (x, one)", []),
    ],
)
def test_changing_one_position_changes_no_other(formula, followed):
    proto = parse(f"g (float[2,3,4] x) => (y) {{ y = {formula} }}", **CONSTANTS)
    model, session, x = ir.from_proto(proto), open_session(proto), normal(*SHAPE)
    for index, size in enumerate(SHAPE):
        sources = {model.graph.inputs[0]: (Axis(index, size),)}
        axes = spread(model.graph, Facts(model), 20, sources).get(model.graph.outputs[0], ())
        assert bool(axes) == (index in followed)
        for axis in axes:
            other = x.copy()
            np.moveaxis(other, index, 0)[1] *= normal(*np.delete(SHAPE, index))
            before, after = (session.run(None, {"x": each})[0] for each in (x, other))
            places = np.nonzero(before != after)[axis.index]
            assert set(places // axis.inner % size) == {1}


def assumed(text):
    model = ir.from_proto(parse(text))
    found = assume(model, Facts(model))
    return [str(group) for group in found.groups], found.facts[model.graph.outputs[0]].shape


def test_dims_are_assumed_equal_by_name_and_where_they_meet():
    groups, shape = assumed("g (float[a,n] x, float[a,m] z, float[k] w) => (y) { y = Add (x, z) }")
    assert groups == [
        "input 0[0] = input 1[0] > 0",
        "input 0[1] = input 1[1] > 0",
        "input 2[0] > 0",
    ]
    assert all(dim.atom.kind == "symbol" and is_positive(dim) for dim in shape)


def test_a_cache_may_be_empty():
    groups, _ = assumed(
        "g (float[p,4] past, float[n,4] x) => (y) { y = Concat <axis = 0> (past, x) }"
    )
    assert groups == ["input 0[0]", "input 1[0] > 0"]
