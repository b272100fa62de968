"""ONNX's own inference covers the ops without a rule, and is trusted only as far as it is sound."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from graphpass.ops.kinds import REDUCTIONS
from graphpass.shapes.dims import Dim, symbol
from graphpass.shapes.fact import UNKNOWN, Fact, Site

# For any other op ONNX may guess a size, or round it otherwise than onnxruntime does.
_EXACT_SIZES = frozenset(
    """
    ArgMax ArgMin Attention DepthToSpace DequantizeLinear Det EyeLike GRU GridSample LSTM
    QuantizeLinear RMSNormalization RNN RandomNormal RandomUniform SpaceToDepth
    """.split()
)

# Their rank depends on run-time values, of which ONNX's inference assumes the usual ones.
_UNCERTAIN_RANK = REDUCTIONS | {"Squeeze", "Concat", "ConcatFromSequence"}


def infer_with_onnx(site: Site) -> list[Fact]:
    node = site.node
    given = [(v, fact) for v, fact in zip(node.inputs, site.inputs, strict=True) if v is not None]
    if not onnx.defs.has(node.op_type, site.opset) or any(f.dtype is None for _, f in given):
        return []
    labels: dict[Dim, str] = {}
    types = {value.name or "": _type_proto(fact, labels) for value, fact in given}
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, site.opset),
            ir.serde.serialize_node(node),
            types,
            opset_imports=[onnx.helper.make_opsetid("", site.opset)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return []
    labelled = {label: dim for dim, label in labels.items()}
    return [
        _fact(inferred[value.name].tensor_type, node.op_type, labelled)
        if value.name in inferred
        else UNKNOWN
        for value in node.outputs
    ]


def _type_proto(fact: Fact, labels: dict[Dim, str]) -> onnx.TypeProto:
    def label(dim: Dim) -> int | str:
        return dim if isinstance(dim, int) else labels.setdefault(dim, f"d{len(labels)}")

    shape = None if fact.shape is None else [label(dim) for dim in fact.shape]
    return onnx.helper.make_tensor_type_proto(int(fact.dtype or 0), shape)


def _fact(tensor: onnx.TypeProto.Tensor, op_type: str, labelled: dict[str, Dim]) -> Fact:
    if not tensor.elem_type:
        return UNKNOWN
    dtype = ir.DataType(tensor.elem_type)
    if not tensor.HasField("shape") or op_type in _UNCERTAIN_RANK:
        return Fact(dtype)

    def size(dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if op_type not in _EXACT_SIZES:
            return symbol()
        return dim.dim_value if dim.HasField("dim_value") else labelled.get(dim.dim_param, symbol())

    return Fact(dtype, tuple(size(dim) for dim in tensor.shape.dim))
