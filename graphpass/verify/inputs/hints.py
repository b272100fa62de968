"""What the ops that consume an input reveal about the values that it may have."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import onnx_ir as ir

from graphpass.graph.constants import constant_scalar
from graphpass.graph.walk import optional_operand
from graphpass.ops.standard import attribute
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Dim, Shape
from graphpass.verify.boundaries import categories_of
from graphpass.verify.inputs.parameters import is_parameter
from graphpass.verify.inputs.readers import Reader, readers

_ORDERINGS = frozenset({"Less", "LessOrEqual", "Greater", "GreaterOrEqual"})

_TABLES: dict[tuple[str, int], tuple[int, int | str]] = {
    ("ArrayFeatureExtractor", 1): (0, -1),
    ("EmbedLayerNormalization", 0): (2, 0),
    ("EmbedLayerNormalization", 1): (4, 0),
    ("EmbedLayerNormalization", 8): (3, 0),
    ("Gather", 1): (0, "axis"),
    ("GatherBlockQuantized", 1): (0, "gather_axis"),
    ("GatherElements", 1): (0, "axis"),
    ("GroupQueryAttention", 9): (7, 0),
    ("NegativeLogLikelihoodLoss", 1): (0, 1),
    ("QEmbedLayerNormalization", 0): (2, 0),
    ("QEmbedLayerNormalization", 1): (4, 0),
    ("RoiAlign", 2): (0, 0),
    ("RotaryEmbedding", 1): (2, 0),
    ("RotaryEmbedding", 3): (1, 0),
    ("Scatter", 1): (0, "axis"),
    ("ScatterElements", 1): (0, "axis"),
    ("SoftmaxCrossEntropyLoss", 1): (0, 1),
}
"""For an operand of indices: the operand that they index, and the axis or its attribute."""

_LENGTHS: dict[tuple[str, int], int | str] = {
    ("GRU", 4): "layout",
    ("LSTM", 4): "layout",
    ("RNN", 4): "layout",
    ("ReverseSequence", 1): "time_axis",
}
"""For an operand of lengths: the attribute that names the first operand's axis of time."""

_MASKS = {("EmbedLayerNormalization", 7), ("QEmbedLayerNormalization", 7)}
_DIVISORS = {("Div", 1), ("Mod", 1), ("Reciprocal", 0), ("Range", 2), ("Slice", 4)}
_NOT_FINITE = {"Imputer": [math.nan], "IsInf": [-math.inf, math.inf], "IsNaN": [math.nan]}


@dataclass
class Hints:
    tables: list[tuple[Dim, Reader]] = field(default_factory=list)
    """The sizes of the tables that the input indexes."""
    tested: list[int] = field(default_factory=list)
    """The integers that it is compared with."""
    categories: list[str | float] = field(default_factory=list)
    """The words that ops look for in it, or the numbers that an encoder of all of it knows."""
    not_finite: list[float] = field(default_factory=list)
    """The NaN and the infinities that it is tested for."""
    parameter: Reader | None = None
    """An op that takes the input as a shape, as axes or the like."""
    max_length: Dim | None = None
    attended: int | None = None
    """For the lengths that GroupQueryAttention takes: what they are short of the total."""
    is_mask: bool = False
    is_length: bool = False
    is_position: bool = False
    is_divisor: bool = False
    """Whether it divides as an integer, which makes a 0 an error."""


def read_hints(source: ir.Value, model: ir.Model, facts: Facts) -> Hints:
    name = (source.name or "").lower()
    hints = Hints(
        is_mask="mask" in name,
        is_length="length" in name or name.endswith("len"),
        is_position="position" in name,
    )
    for reader in readers(source, model):
        if reader.is_exact:
            _note_bounds(hints, reader, facts)
            _note_kind(hints, reader, facts)
            hints.not_finite += _NOT_FINITE.get(reader.node.op_type, ())
            if reader.is_whole or source.dtype == ir.DataType.STRING:
                hints.categories += categories_of(reader.node)
    return hints


def _note_bounds(hints: Hints, reader: Reader, facts: Facts) -> None:
    node, key = reader.node, (reader.node.op_type, reader.index)
    if key in _TABLES:
        table, axis = _TABLES[key]
        hints.tables += [(size, reader) for size in _axis(node, table, axis, facts)]
    elif key in (("GatherND", 1), ("ScatterND", 1)):
        depth, first = _shape(node, 1, facts)[-1:], attribute(node, "batch_dims", 0) or 0
        count = depth[0] if depth and isinstance(depth[0], int) else None
        hints.tables += [(size, reader) for size in _shape(node, 0, facts)[first:][:count]]
    elif key == ("OneHot", 0) and (classes := constant_scalar(node.inputs[1])) is not None:
        hints.tables.append((int(classes.item()), reader))
    elif key in _LENGTHS:
        hints.is_length = True
        hints.max_length = next(iter(_axis(node, 0, _LENGTHS[key], facts)), None)
    elif reader.is_whole and node.op_type == "GroupQueryAttention" and reader.index in (5, 6):
        hints.attended = 1 if reader.index == 5 else 0
    elif reader.is_whole and is_parameter(node, reader.index):
        hints.parameter = hints.parameter or reader


def _note_kind(hints: Hints, reader: Reader, facts: Facts) -> None:
    node, key = reader.node, (reader.node.op_type, reader.index)
    is_unscaled = (reader.scale, reader.offset) == (1, 0)
    if key in _MASKS or (node.op_type == "Cast" and attribute(node, "to") == ir.DataType.BOOL):
        hints.is_mask |= is_unscaled
    elif key in _DIVISORS:
        dtype = facts[node.outputs[0]].dtype
        hints.is_divisor |= dtype is None or not dtype.is_floating_point()
    elif (node.op_type == "Equal" or node.op_type in _ORDERINGS) and is_unscaled:
        other = node.inputs[1 - reader.index]
        if (number := constant_scalar(other)) is None:
            hints.is_length |= node.op_type in _ORDERINGS and _counts_up(other)
        elif number.dtype.kind in "iu":
            hints.tested.append(number.item())


def _counts_up(value: ir.Value | None) -> bool:
    """Whether a value is a Range, with which models turn lengths into masks."""
    node = None if value is None else value.producer()
    while node is not None and node.op_type != "Range" and node.inputs and node.inputs[0]:
        node = node.inputs[0].producer()
    return node is not None and node.op_type == "Range"


def _shape(node: ir.Node, index: int, facts: Facts) -> Shape:
    value = optional_operand(node, index)
    return () if value is None else facts[value].shape or ()


def _axis(node: ir.Node, index: int, axis: int | str, facts: Facts) -> list[Dim]:
    """The size of an operand's axis, if it is known."""
    shape = _shape(node, index, facts)
    position = axis if isinstance(axis, int) else attribute(node, axis, 0) or 0
    return [shape[position]] if -len(shape) <= position < len(shape) else []
