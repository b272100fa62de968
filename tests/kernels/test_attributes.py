"""Kernels know today's attributes, and leave a node with any other alone."""

import onnx
import onnx_ir as ir
import pytest
from helpers import normal, parse

from graphpass import optimize
from graphpass.kernels.attributes import require_known_attributes
from graphpass.kernels.formulas import FORMULAS
from graphpass.kernels.rows import ROW_FORMULAS

OTHERS = """AveragePool BatchNormalization Concat Conv ConvInteger ConvTranspose GlobalAveragePool
    MatMul MatMulInteger MaxPool Resize Slice Split Transpose""".split()


@pytest.mark.parametrize("opset", range(9, onnx.defs.onnx_opset_version() + 1))
def test_every_attribute_of_an_op_with_a_kernel_is_known(opset):
    for op_type in (*FORMULAS, *ROW_FORMULAS, *OTHERS):
        if onnx.defs.has(op_type, opset):
            names = onnx.defs.get_schema(op_type, opset).attributes
            require_known_attributes(ir.Node("", op_type, [], [ir.AttrInt64(n, 0) for n in names]))


@pytest.mark.parametrize(
    "node",
    [
        "Tanh <novel = 1> (c)",
        "Softmax <novel = 1> (c)",
        "Conv <novel = 1> (c, w)",
        "MaxPool <kernel_shape = [2, 2], novel = 1> (c)",
        "GlobalAveragePool <novel = 1> (c)",
    ],
)
def test_a_node_with_another_attribute_is_left_alone(node):
    text = f"g (float[n,16,9,9] x) => (y) {{ c = Conv (x, w) m = {node} y = Sigmoid (m) }}"
    optimize(parse(text, w=normal(16, 16, 1, 1)), "out.onnx", library=False, check=False)
    nodes = onnx.load("out.onnx").graph.node
    assert any(attribute.name == "novel" for each in nodes for attribute in each.attribute)
