"""What a graph reveals about the values that an integer input may have."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from graphpass.graph.constants import constant_scalar
from graphpass.graph.walk import operand
from graphpass.ops.standard import attribute, standard_op
from graphpass.shapes.analysis import Facts

_KEEPS_VALUES = frozenset(
    """
    Cast Expand Flatten Gather Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze
    """.split()
)
_INDEXING = frozenset({"Gather", "GatherElements", "ScatterElements"})
_ORDERINGS = frozenset({"Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
_LENGTH_INPUTS = {"LSTM": 4, "GRU": 4, "RNN": 4, "ReverseSequence": 1}


@dataclass
class Hints:
    table_size: int | None = None
    """The smallest table that the input indexes."""
    tested: list[int] = field(default_factory=list)
    """The constants that it is compared with."""
    is_mask: bool = False
    is_length: bool = False


def read_hints(source: ir.Value, facts: Facts) -> Hints:
    name = (source.name or "").lower()
    hints = Hints(is_mask="mask" in name, is_length="length" in name or name.endswith("len"))
    seen, pending = {source}, [source]
    while pending:
        for node, index in pending.pop().uses():
            op_type = standard_op(node)
            _note(hints, node, index, facts)
            if (op_type in _KEEPS_VALUES and index == 0) or op_type == "Concat":
                pending.extend(value for value in node.outputs if value not in seen)
                seen.update(node.outputs)
    return hints


def _note(hints: Hints, node: ir.Node, index: int, facts: Facts) -> None:
    op_type = standard_op(node) or ""
    if op_type in _INDEXING and index == 1:
        shape, axis = facts[operand(node, 0)].shape or (), attribute(node, "axis", 0)
        size = shape[axis] if -len(shape) <= axis < len(shape) else None
        if isinstance(size, int) and size > 0:
            hints.table_size = min(size, hints.table_size or size)
    elif op_type == "Cast" and attribute(node, "to") == ir.DataType.BOOL:
        hints.is_mask = True
    elif _LENGTH_INPUTS.get(op_type) == index:
        hints.is_length = True
    elif op_type == "Equal" or op_type in _ORDERINGS:
        other = constant_scalar(node.inputs[1 - index])
        if other is None:
            hints.is_length |= op_type in _ORDERINGS
        elif other.dtype.kind in "iu":
            hints.tested.append(other.item())
