"""Each rule here finds a value that a node's result is equal to, bit for bit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphpass.graph.constants import constant_array, constant_tensor
from graphpass.graph.walk import operand, optional_operand
from graphpass.ops.axes import permutation
from graphpass.ops.standard import constant_ints, has_parameter, produced_by
from graphpass.passes.base import Context, Pass
from graphpass.passes.rewrite import Rewrite, Rewriter, apply_rules
from graphpass.passes.simplify.transposes import moves_only_unit_axes

_MAX_NEUTRAL_ITEMS = 4096


@dataclass(frozen=True)
class Identities(Pass):
    """Remove nodes that provably change nothing.

    Before:  a = Mul(x, 1); b = Identity(a); y = Relu(b)
    After:   y = Relu(x)
    """

    def run(self, context: Context) -> None:
        rules = {op_type: [rule] for op_type, rule in _EQUAL_VALUES.items()}
        apply_rules(context, rules, "identities removed")


def _input(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    return node.inputs[0]


def _if_shape_is_kept(rewriter: Rewriter, node: ir.Node, index: int = 0) -> ir.Value | None:
    value = operand(node, index)
    shape = rewriter.facts[value].shape
    return value if shape is not None and shape == rewriter.facts[node.outputs[0]].shape else None


def _if_alone(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    return node.inputs[0] if len(node.inputs) == 1 else None


def _cast(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    old, new = (rewriter.facts[value].dtype for value in (operand(node, 0), node.outputs[0]))
    return node.inputs[0] if old is not None and old == new else None


def _slice(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    steps = constant_ints(node, "steps", 4) if has_parameter(node, "steps", 4) else []
    return _if_shape_is_kept(rewriter, node) if steps is not None and set(steps) <= {1} else None


def _pad(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    pads = constant_ints(node, "pads", 1)
    return node.inputs[0] if pads is not None and not any(pads) else None


def _transpose(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    if moves_only_unit_axes(node, rewriter.facts) and _if_shape_is_kept(rewriter, node):
        return node.inputs[0]
    if (order := permutation(node)) is None:
        return None
    if list(order) == sorted(order):
        return node.inputs[0]
    inner = operand(node, 0).producer()
    return inner.inputs[0] if inner and permutation(inner) == tuple(np.argsort(order)) else None


def _involution(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    inner = produced_by(node.inputs[0], node.op_type)
    return None if inner is None else inner.inputs[0]


def _neutral(number: float, commutes: bool) -> Rewrite:
    def rule(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
        positions = (1, 0) if commutes else (1,)
        for index in positions:
            if _is_filled_with(node.inputs[index], number):
                return _if_broadcast_is_idle(rewriter, node, kept=1 - index)
        return None

    return rule


def _is_filled_with(value: ir.Value | None, number: float) -> bool:
    tensor = constant_tensor(value)
    if tensor is None or not 0 < tensor.size <= _MAX_NEUTRAL_ITEMS:
        return False
    array = tensor.numpy()
    if array.dtype.kind not in "biuf":
        return False
    return array.tobytes() == np.full(array.shape, number).astype(array.dtype).tobytes()


def _if_broadcast_is_idle(rewriter: Rewriter, node: ir.Node, kept: int) -> ir.Value | None:
    others = [value for index, value in enumerate(node.inputs) if index != kept and value]
    if all(rewriter.facts[value].rank == 0 for value in others):
        return node.inputs[kept]
    return _if_shape_is_kept(rewriter, node, kept)


def _where(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    condition = constant_array(node.inputs[0])
    if condition is None or condition.size == 0 or condition.all() != condition.any():
        return None
    return _if_broadcast_is_idle(rewriter, node, kept=1 if condition.all() else 2)


def _split(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    is_whole = len(node.outputs) == 1 and optional_operand(node, 1) is None
    return node.inputs[0] if is_whole else _if_shape_is_kept(rewriter, node)


_EQUAL_VALUES: dict[str, Rewrite] = {
    **dict.fromkeys(["Identity", "Dropout"], _input),
    **dict.fromkeys(["Reshape", "Expand", "Flatten", "Squeeze", "Tile"], _if_shape_is_kept),
    **dict.fromkeys(["Concat", "Sum", "Mean", "Min", "Max"], _if_alone),
    **dict.fromkeys(["Cast", "CastLike"], _cast),
    **dict.fromkeys(["Neg", "Not"], _involution),
    "Add": _neutral(-0.0, commutes=True),  # adding +0.0 turns -0.0 into +0.0
    "Sub": _neutral(0.0, commutes=False),
    "Mul": _neutral(1, commutes=True),
    "Div": _neutral(1, commutes=False),
    "And": _neutral(True, commutes=True),
    "Or": _neutral(False, commutes=True),
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
    "Where": _where,
}
