"""Computing constant nodes with onnxruntime, whose answers are the ones that count."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from graphpass.graph.constants import Array
from graphpass.runtime.sessions import run_once
from graphpass.runtime.setup import SessionSetup

EXCHANGEABLE_DTYPES = frozenset(
    ir.DataType[name]
    for name in """
    BOOL DOUBLE FLOAT FLOAT16 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64
    """.split()
)
"""The numeric types that onnxruntime takes from numpy and gives back."""

FOLDABLE_DTYPES = EXCHANGEABLE_DTYPES | {ir.DataType.BFLOAT16}
"""The types that `evaluate` takes and gives. bfloat16 comes back by way of float32."""

_IR_VERSION = 10
_BFLOAT16 = ir.DataType.BFLOAT16


def evaluate(
    nodes: Sequence[ir.Node],
    known: Mapping[ir.Value, Array],
    wanted: Mapping[ir.Value, ir.DataType | None],
    opset: int,
) -> dict[ir.Value, Array]:
    """Run `nodes`, which read only `known` values and each other. Raises `RunError`."""
    graph = onnx.GraphProto(name="constants")
    feed = {}
    for value, array in known.items():
        name = value.name or ""
        if array.dtype == _BFLOAT16.numpy():
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        else:
            dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, array.shape))
            feed[name] = array
    for node in nodes:
        ir.serde.serialize_node_into(graph.node.add(), node)
        graph.node[-1].ClearField("name")
    for value, wanted_dtype in wanted.items():
        name = value.name or ""
        if wanted_dtype == _BFLOAT16:
            cast = onnx.helper.make_node(
                "Cast", [name], [f"{name} as float32"], to=ir.DataType.FLOAT.value
            )
            graph.node.append(cast)
            name = cast.output[0]
        graph.output.add(name=name)
    model = onnx.helper.make_model(
        graph, ir_version=_IR_VERSION, opset_imports=[onnx.helper.make_opsetid("", opset)]
    )
    results = run_once(SessionSetup(model.SerializeToString(), threads=1), feed).values()
    return {
        value: array.astype(_BFLOAT16.numpy()) if wanted[value] == _BFLOAT16 else array
        for value, array in zip(wanted, results, strict=True)
    }
