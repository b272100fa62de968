"""Facts flow through onnxruntime's own ops, and hold when it runs them."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from family_cases import cases_of, integers
from helpers import normal, op_counts, parse
from soundness import assert_facts_hold

import graphpass
from graphpass.formats.load import model_from_proto
from graphpass.shapes.analysis import Facts

CONSTANTS = {
    "s": np.float32(0.1),
    "z": np.uint8(128),
    "vector": normal(32),
    "matrix": normal(32, 32),
    "bytes": integers("uint8", 32, 32),
    "filters": integers("uint8", 5, 3, 3, 3),
    "deep": integers("uint8", 5, 32, 2, 3),
    "row": integers("uint8", 32),
    "table": normal(9, 8),
    "scales": normal(32, 2),
    "picks": np.array([[1, 2, 3]], np.int32),
    "start": np.array([0]),
    "kernels": normal(16, 3, 3, 3),
    "wide": integers("uint8", 32, 96),
    "biases": normal(96),
    "gates": integers("uint8", 1, 32, 128),
    "scale": np.float32([0.1]),
    "zero": np.uint8([128]),
    "pairs": np.array([[1, 2]]),
    "nibbles": integers("uint8", 512),
}
NODES = {
    "RotaryEmbedding <num_heads = 2> (x, start, table, table)": "n,3,32",
    "MultiHeadAttention <num_heads = 2> (x, x, x)": "n,3,32",
    'EmbedLayerNormalization (picks, "", matrix, matrix, "", vector, vector)': "1,3,32",
    "SkipLayerNormalization (x, x, vector)": "n,3,32",
    "FusedMatMul <transA = 1> (x, x)": "n,32,32",
    "FusedMatMul <transB = 1> (x, x)": "n,3,3",
    "FusedMatMul <transBatchA = 1, transBatchB = 1, transB = 1> (x, x)": "3,n,n",
    "FusedMatMul <transBatchA = 1, transBatchB = 1, transA = 1> (x, x)": "3,32,32",
    "TransposeMatMul <transB = 1> (x, x)": "n,3,3",
    'FusedConv <activation = "Relu", strides = [1, 2]> (image, kernels)': "n,16,2,15",
    'FusedGemm <activation = "Relu", transA = 1> (table, table)': "8,8",
    "BiasGelu (x, vector)": "n,3,32",
    "FastGelu (x)": "n,3,32",
    "Gelu (x)": "n,3,32",
    "QuickGelu (x)": "n,3,32",
    "Inverse (matrix)": "32,32",
    "Trilu (x)": "n,3,32",
    "GatherND (x, pairs)": "1,32",
    "QuantizeLinear (x, s)": "n,3,32",
    "QuantizeLinear (x, s, z)": "n,3,32",
    "DequantizeLinear (q, s, z)": "n,3,4,32",
    "QAttention <num_heads = 2> (tokens, wide, biases, s, s)": "n,3,32",
    'QEmbedLayerNormalization (picks, "", bytes, bytes, "", row, row, "", s, s, "", s, s, '
    'z, z, "", z, z)': "1,3,32",
    'DynamicQuantizeLSTM <hidden_size = 32> (x, gates, gates, "", "", "", "", "", scale, zero, '
    "scale, zero)": "n,1,3,32",
    "MatMulBnb4 <K = 32, N = 32, block_size = 32, quant_type = 1> (x, nibbles, vector)": "n,3,32",
    "NhwcMaxPool <kernel_shape = [2, 2], strides = [1, 2]> (q)": "n,2,2,32",
    "QLinearAveragePool <kernel_shape = [2, 3], strides = [1, 2]> (q, s, z, s, z)": "n,3,3,15",
    "QLinearAveragePool <kernel_shape = [2, 3], channels_last = 1> (q, s, z, s, z)": "n,2,2,32",
    "QLinearConv <channels_last = 1> (q, s, z, deep, s, z, s, z)": "n,2,2,5",
    "QLinearConv (q, s, z, filters, s, z, s, z)": "n,5,2,30",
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
    inputs += ", float[n,3,4,32] image, uint8[n,3,32] tokens"
    results = "y, lengths" if "EmbedLayer" in node else "y"
    model = parse(f"g ({inputs}) => (y) {{ {results} = {node} }}", **CONSTANTS)
    feed = {"x": normal(2, 3, 32), "q": integers("uint8", 2, 3, 4, 32), "flags": normal(32) > 0}
    feed |= {"image": normal(2, 3, 4, 32), "tokens": integers("uint8", 2, 3, 32)}
    assert_facts_hold(model, [feed])
    fact = result_of(model)
    dims = [str(dim) if isinstance(dim, int) else "n" for dim in fact.shape]
    assert fact.dtype is not None and ",".join(dims) == shape


@pytest.mark.parametrize("node", NODES, ids=lambda text: text.split()[0])
def test_a_type_holds_where_no_shape_is_known(node):
    inputs = "float[] x, uint8[] q, bool[] flags, float[] image, uint8[] tokens"
    results = "y, lengths" if "EmbedLayer" in node else "y"
    model = parse(f"g ({inputs}) => (y) {{ {results} = {node} }}", **CONSTANTS)
    feed = {"x": normal(2, 3, 32), "q": integers("uint8", 2, 3, 4, 32), "flags": normal(32) > 0}
    feed |= {"image": normal(2, 3, 4, 32), "tokens": integers("uint8", 2, 3, 32)}
    assert_facts_hold(model, [feed])


NETWORK = """g (float[{shape}] x) => (y) {{
    first = Transpose <perm = {order}> (x)
    a = Conv <pads = [1, 0, 1, 2], strides = [2, 1]> (first, w) b = Relu (a)
    c = MaxPool <kernel_shape = [3, 2], strides = [2, 2], ceil_mode = {ceil}> (b)
    d = Conv <dilations = [2, 2], pads = [2, 2, 2, 2]> (c, v) e = Add (d, c)
    f = Resize (e, "", twice) h = AveragePool <kernel_shape = [2, 3], pads = [0, 1, 0, 1]> (f)
    i = GlobalAveragePool (h) j = GlobalMaxPool (h) k = Add (i, j) l = Mul (h, k)
    m = Conv <auto_pad = "SAME_UPPER"> (l, u) y = Transpose <perm = [0, 2, 3, 1]> (m)
}}"""


@pytest.mark.parametrize("level", ["EXTENDED", "ALL"])
@pytest.mark.parametrize(("channels", "is_last", "ceil"), [(3, 0, 0), (20, 1, 0), (32, 0, 1)])
@pytest.mark.parametrize("is_fixed", [False, True])
def test_what_the_optimizer_saves(level, channels, is_last, ceil, is_fixed):
    def laid_out(batch, height, width):
        return (batch, height, width, channels) if is_last else (batch, channels, height, width)

    sizes = [(2, 14, 11)] if is_fixed else [(2, 14, 11), (1, 9, 16)]
    shape = ",".join(map(str, laid_out(*(sizes[0] if is_fixed else "nhw"))))
    text = NETWORK.format(shape=shape, ceil=ceil, order=[0, 3, 1, 2] if is_last else [0, 1, 2, 3])
    weights = {"w": normal(32, channels, 3, 3), "v": normal(32, 32, 3, 3), "u": normal(9, 32, 3, 3)}
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath, options.log_severity_level = "saved.onnx", 4
    original = parse(text, 17, twice=np.float32([1, 1, 2, 2]), **weights)
    ort.InferenceSession(original.SerializeToString(), options)
    saved = onnx.load("saved.onnx")
    assert any(node.domain for node in saved.graph.node)
    assert_facts_hold(saved, [{"x": normal(*laid_out(*size))} for size in sizes])
    fact = result_of(saved)
    assert fact.dtype is not None and fact.shape[-1] == 9


@pytest.mark.parametrize("family", ["blockwise", "groupquery", "selfattention"])
def test_the_ops_that_have_kernels(family):
    for case in cases_of(family):
        assert_facts_hold(case.model(), [case.feed()])
        assert all(isinstance(dim, int) for dim in result_of(case.model()).shape)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_no_weights_are_packed_where_the_facts_end(op_type):
    body = f"a = com.microsoft.SampleOp (x) y = {op_type} (a, w)"
    model = parse(f"g (float[1,16,9] x) => (y) {{ {body} }}", w=normal(16, 16, 1))
    graphpass.optimize(model, "out.onnx", check=False, library=False)
    assert op_counts() == {"SampleOp": 1, op_type: 1}
