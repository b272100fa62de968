"""The fuser asks these questions about a node before it puts it in a group."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from graphpass.graph.constants import Array, constant_array, constant_scalar
from graphpass.graph.walk import operand, operands
from graphpass.kernels.attributes import require_known_attributes
from graphpass.kernels.expressions import Expr, Recorder
from graphpass.kernels.formulas import FORMULAS, compute, require_computed_types
from graphpass.kernels.loop import MAX_RANK, Load
from graphpass.kernels.lowering import split_mode_of
from graphpass.kernels.rows import ROW_FORMULAS, elementwise_operands, row_axes
from graphpass.kernels.schedule import is_costly
from graphpass.kernels.types import UnsupportedError, element_type
from graphpass.ops.contrib import contrib_op
from graphpass.ops.kinds import REDUCTIONS
from graphpass.ops.standard import standard_op
from graphpass.shapes.analysis import Facts


def embedded_constant(node: ir.Node, index: int, facts: Facts) -> Array | None:
    """Return the input's value, if it belongs in a group's body and not among its arguments."""
    is_setting = index == 1 and (node.op_type == "Split" or node.op_type in REDUCTIONS)
    return constant_array(node.inputs[index]) if is_setting else _immediate(node, index, facts)


def _immediate(node: ir.Node, index: int, facts: Facts) -> Array | None:
    """Return the input as a scalar, if it is a constant one that adds no axis to the result."""
    scalar = constant_scalar(node.inputs[index])
    if scalar is None or standard_op(node) not in FORMULAS:
        return None
    ranks = [facts[v].rank or 0 for v in operands(node) if constant_scalar(v) is None]
    # onnxruntime finds a norm's scale and bias by their rank. Beside a vector it would take the
    # vector for a scalar's, and then fail to load the model.
    if (
        ranks == [scalar.ndim] == [1]
        and node.op_type in ("Add", "Mul")
        and scalar.dtype.kind == "f"
    ):
        return None
    return scalar.reshape(()) if ranks and scalar.ndim <= max(ranks) else None


def why_unsupported(
    node: ir.Node, facts: Facts, opset: int, with_float16: bool = False
) -> str | None:
    """Say why no kernel can compute the node, at the types and ranks that it is proven to have."""
    values = [*operands(node), *(value for value in node.outputs if value.name)]
    if any(facts[value].dtype is None for value in values):
        return "the type of an operand or a result is not known"
    if any(facts[value].rank is None for value in values):
        return "the rank of an operand or a result is not known"
    if (rank := max((facts[value].rank or 0 for value in values), default=0)) > MAX_RANK:
        return f"kernels handle at most {MAX_RANK} axes, and it has {rank}"
    if any(facts[value].dtype == ir.DataType.FLOAT16 for value in values):
        if not with_float16:
            return "this target leaves float16 to onnxruntime"
        if node.op_type == "Clip" and len(operands(node)) < 3:  # Its bound would be 65504.
            return "kernels do not support a Clip of float16 that lacks a bound"
    # onnxruntime knows some ops before ONNX does, but crashes on them in a function's body.
    if contrib_op(node) is None and not onnx.defs.has(node.op_type, opset):
        return f"ONNX has no such op at opset {opset}"
    try:
        if standard_op(node) in ROW_FORMULAS:
            row_axes(node, facts[operand(node, 0)].rank, opset)
        if standard_op(node) == "Split":
            split_mode_of(node)
        if standard_op(node) in ("Split", "Concat"):
            element_type(facts[node.outputs[0]].dtype)
        else:
            _trace(node, facts)
        require_known_attributes(node)
    except UnsupportedError as error:
        return f"kernels do not support {error}"
    return None


def is_cheap(node: ir.Node, facts: Facts) -> bool:
    """Whether a supported pointwise node costs next to nothing beside reading its operands."""
    return not any(map(is_costly, _trace(node, facts).instructions))


def _trace(node: ir.Node, facts: Facts) -> Recorder:
    recorder = Recorder()

    def expr(index: int, value: ir.Value) -> Expr:
        storage = element_type(facts[value].dtype)
        if (scalar := _immediate(node, index, facts)) is not None:
            return recorder.immediate(scalar, storage.arithmetic)
        if node.op_type == "Clip" and index:
            raise UnsupportedError("a Clip whose bounds are not constant")  # they do not broadcast
        return recorder.record(Load(storage, index))

    inputs = elementwise_operands(node) if node.op_type in ROW_FORMULAS else node.inputs
    compute(node, [None if v is None else expr(i, v) for i, v in enumerate(inputs)])
    require_computed_types(node, lambda value: facts[value].dtype)
    return recorder
