"""Computing constant nodes with onnxruntime, whose answers are the ones that count."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from graphpass.graph.constants import Array
from graphpass.runtime.sessions import run_once
from graphpass.runtime.setup import Setup

EXCHANGEABLE_DTYPES = frozenset(
    ir.DataType[name]
    for name in """
    BOOL DOUBLE FLOAT FLOAT16 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64
    """.split()
)
"""The numeric types that onnxruntime takes from numpy and gives back."""

_IR_VERSION = 10


def evaluate(
    nodes: Sequence[ir.Node],
    known: Mapping[ir.Value, Array],
    wanted: Sequence[ir.Value],
    opset: int,
) -> list[Array]:
    """Run `nodes`, which read only `known` values and each other. Raises `RunError`."""
    graph = onnx.GraphProto(name="constants")
    feed = {value.name or "": array for value, array in known.items()}
    for name, array in feed.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, array.shape))
    for node in nodes:
        ir.serde.serialize_node_into(graph.node.add(), node)
        graph.node[-1].ClearField("name")
    graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in wanted)
    model = onnx.helper.make_model(
        graph, ir_version=_IR_VERSION, opset_imports=[onnx.helper.make_opsetid("", opset)]
    )
    return list(run_once(Setup(model.SerializeToString(), threads=1), feed).values())
