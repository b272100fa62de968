"""What the fuser needs to know about a node before it puts it in a group."""

from __future__ import annotations

import onnx_ir as ir

from graphpass.graph.constants import Array, constant_scalar
from graphpass.graph.walk import operands
from graphpass.kernels.formulas import compute, scalar_type
from graphpass.kernels.loop import MAX_RANK, Apply, Load
from graphpass.kernels.lowering import division_of
from graphpass.kernels.terms import CHEAP_PRIMITIVES, Tape, Term, UnsupportedError
from graphpass.ops.standard import standard_op
from graphpass.shapes.analysis import Facts


def immediate(node: ir.Node, index: int, facts: Facts) -> Array | None:
    """The input as a scalar, if it is a constant of one element that adds no axis to the result."""
    scalar = constant_scalar(node.inputs[index])
    if scalar is None or node.op_type in ("Split", "Concat"):
        return None
    ranks = [facts[v].rank or 0 for v in operands(node) if constant_scalar(v) is None]
    return scalar.reshape(()) if ranks and scalar.ndim <= max(ranks) else None


def obstacle(node: ir.Node, facts: Facts) -> str | None:
    """Why no kernel can compute the node, at the types and ranks that it is proven to have."""
    values = [*operands(node), *node.outputs]
    if any(facts[value].dtype is None or facts[value].rank is None for value in values):
        return "the type or the rank of an operand is not known"
    if any((facts[value].rank or 0) > MAX_RANK for value in values):
        return f"kernels handle at most {MAX_RANK} axes"
    try:
        if standard_op(node) == "Split":
            division_of(node)
        if standard_op(node) in ("Split", "Concat"):
            scalar_type(facts[node.outputs[0]].dtype)
        else:
            _trace(node, facts)
    except UnsupportedError as error:
        return f"kernels do not support {error}"
    return None


def is_cheap(node: ir.Node, facts: Facts) -> bool:
    """Whether a supported pointwise node costs next to nothing beside reading its operands."""
    applied = (i for i in _trace(node, facts).instructions if isinstance(i, Apply))
    return all(instruction.primitive in CHEAP_PRIMITIVES for instruction in applied)


def _trace(node: ir.Node, facts: Facts) -> Tape:
    tape = Tape()

    def term(index: int, value: ir.Value) -> Term:
        dtype = scalar_type(facts[value].dtype)
        if (scalar := immediate(node, index, facts)) is not None:
            return tape.immediate(scalar, dtype)
        if node.op_type == "Clip" and index:
            raise UnsupportedError("a Clip whose bounds are not constant")  # they do not broadcast
        return tape.record(Load(dtype, index))

    compute(node, [None if v is None else term(i, v) for i, v in enumerate(node.inputs)])
    return tape
