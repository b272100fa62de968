"""These formulas give the ops that reduce over their last axes in terms of primitives."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from graphpass.graph.walk import operands
from graphpass.kernels.expressions import Expr
from graphpass.kernels.types import UnsupportedError
from graphpass.ops.axes import last_axes, own_axes
from graphpass.ops.kinds import REDUCTIONS
from graphpass.ops.standard import attribute


def row_axes(node: ir.Node, rank: int | None, opset: int) -> int:
    """Return how many of the last axes the op reduces over."""
    if not rank or any(value.name for value in node.outputs[1:]):
        raise UnsupportedError("a reduction of a scalar, or a norm that returns its statistics")
    if not (count := last_axes(node, rank, opset)):
        found = f"it has the axes {own_axes(node, rank, opset) or '?'} at rank {rank}"
        raise UnsupportedError(f"a reduction that drops its axes, or not of the last ones: {found}")
    return count


def elementwise_operands(node: ir.Node) -> list[ir.Value]:
    return operands(node)[:1] if node.op_type in REDUCTIONS else operands(node)


def _rescaled(node: ir.Node, x: Expr, scale: Expr, bias: Expr | None = None) -> Expr:
    epsilon: float = attribute(node, "epsilon", 1e-5)
    deviation = ((x * x).mean() + epsilon).apply("sqrt")
    scaled = x * (x.like(1) / deviation) * scale
    return scaled if bias is None else scaled + bias


def _normalized(node: ir.Node, x: Expr, *affine: Expr) -> Expr:
    # Centring first keeps the variance exact when the mean is large.
    return _rescaled(node, x.centred(), *affine)


def _softmax(node: ir.Node, x: Expr) -> Expr:
    weight = (x - x.reduce("max")).apply("exp_of_nonpositive")
    return weight * (x.like(1) / weight.reduce("sum"))


def _log_softmax(node: ir.Node, x: Expr) -> Expr:
    shifted = x - x.reduce("max")
    return shifted - shifted.apply("exp_of_nonpositive").reduce("sum").apply("log")


ROW_FORMULAS: dict[str, Callable[..., Expr]] = {
    "InstanceNormalization": _normalized,
    "LayerNormalization": _normalized,
    "LogSoftmax": _log_softmax,
    "RMSNormalization": _rescaled,
    "ReduceL2": lambda node, x: (x * x).reduce("sum").apply("sqrt"),
    "ReduceMean": lambda node, x: x.mean(),
    "ReduceSum": lambda node, x: x.reduce("sum"),
    "ReduceSumSquare": lambda node, x: (x * x).reduce("sum"),
    "Softmax": _softmax,
}
