"""Facts flow through onnxruntime's own ops, and hold when it runs them."""

import numpy as np
import pytest
from family_cases import cases_of, integers
from helpers import normal, parse
from soundness import assert_facts_hold

from graphpass.formats.load import model_from_proto
from graphpass.shapes.analysis import Facts

CONSTANTS = {
    "s": np.float32(0.1),
    "z": np.uint8(128),
    "vector": normal(32),
    "matrix": normal(32, 32),
    "bytes": integers("uint8", 32, 32),
    "filters": integers("uint8", 5, 3, 3, 3),
    "table": normal(9, 8),
    "scales": normal(32, 2),
    "picks": np.array([[1, 2, 3]], np.int32),
    "start": np.array([0]),
}
NODES = {
    "RotaryEmbedding <num_heads = 2> (x, start, table, table)": "n,3,32",
    "MultiHeadAttention <num_heads = 2> (x, x, x)": "n,3,32",
    'EmbedLayerNormalization (picks, "", matrix, matrix, "", vector, vector)': "1,3,32",
    "SkipLayerNormalization (x, x, vector)": "n,3,32",
    "FusedMatMul <transA = 1> (x, x)": "n,32,32",
    "FusedMatMul <transB = 1> (x, x)": "n,3,3",
    "DynamicQuantizeMatMul (x, bytes, s)": "n,3,32",
    "MatMulIntegerToFloat (q, bytes, s, s)": "n,3,4,32",
    "GatherBlockQuantized <block_size = 32> (bytes, picks, scales)": "1,3,64",
    "QLinearAdd (q, s, z, z, s, z, s, z)": "n,3,4,32",
    "QLinearMul (z, s, z, q, s, z, s, z)": "n,3,4,32",
    "QLinearSigmoid (q, s, z, s, z)": "n,3,4,32",
    "QLinearLeakyRelu (q, s, z, s, z)": "n,3,4,32",
    "QLinearSoftmax <opset = 13> (q, s, z, s, z)": "n,3,4,32",
    "QLinearGlobalAveragePool (q, s, z, s, z)": "n,3,1,1",
    "QLinearGlobalAveragePool <channels_last = 1> (q, s, z, s, z)": "n,1,1,32",
    "QLinearConcat <axis = -2> (s, z, q, s, z, q, s, z)": "n,3,8,32",
    "QLinearWhere (flags, q, s, z, z, s, z, s, z)": "n,3,4,32",
    "QGemm <transB = 1> (bytes, s, z, bytes, s, z)": "32,32",
    'QGemm (bytes, s, z, bytes, s, z, "", s, z)': "32,32",
}
NODES = {f"com.microsoft.{node}": shape for node, shape in NODES.items()} | {
    "QLinearConv (q, s, z, filters, s, z, s, z)": "n,5,2,30",
    "QLinearMatMul (q, s, z, bytes, s, z, s, z)": "n,3,4,32",
    "SimplifiedLayerNormalization (x, vector)": "n,3,32",
}


def result_of(proto):
    model = model_from_proto(proto, None, "model")
    return Facts(model)[model.graph.outputs[0]]


@pytest.mark.parametrize(("node", "shape"), NODES.items(), ids=lambda text: text.split()[0])
def test_rule(node, shape):
    inputs = "float[n,3,32] x, uint8[n,3,4,32] q, bool[32] flags"
    results = "y, lengths" if "EmbedLayer" in node else "y"
    model = parse(f"g ({inputs}) => (y) {{ {results} = {node} }}", **CONSTANTS)
    feed = {"x": normal(2, 3, 32), "q": integers("uint8", 2, 3, 4, 32), "flags": normal(32) > 0}
    assert_facts_hold(model, [feed])
    fact = result_of(model)
    dims = [str(dim) if isinstance(dim, int) else "n" for dim in fact.shape]
    assert fact.dtype is not None and ",".join(dims) == shape


@pytest.mark.parametrize("family", ["blockwise", "groupquery", "selfattention"])
def test_the_ops_that_have_kernels(family):
    for case in cases_of(family):
        assert_facts_hold(case.model(), [case.feed()])
        assert all(isinstance(dim, int) for dim in result_of(case.model()).shape)
