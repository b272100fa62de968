"""Following an input through the ops that only move or rescale it, to those that consume it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphpass.graph.walk import all_nodes, optional_operand
from graphpass.verify.boundaries import constant_numbers, thresholds_of

_KEEPS_ORDER = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_MOVES = frozenset(
    "ArrayFeatureExtractor Expand Gather GatherElements Pad Slice Split Tile Transpose".split()
)
_KEEPS_MOST = frozenset(
    "Abs Ceil Clip Floor LeakyRelu Max MaxPool Min ReduceMax ReduceMin Relu Round".split()
)
_MAX_THRESHOLD = 1e7
"""A larger constant stands for "no bound", and inputs of its size would only overflow."""


@dataclass(frozen=True)
class Reader:
    """A node whose operand `index` holds `scale * x + offset`, for elements x of the input."""

    node: ir.Node
    index: int
    scale: float = 1.0
    offset: float = 0.0
    is_whole: bool = True
    """Whether the operand is the input itself, in another type or shape at most."""
    is_exact: bool = True
    """False behind an op such as Relu, which keeps only some of the values."""

    @property
    def key(self) -> tuple[str, int]:
        return self.node.op_type, self.index

    @property
    def is_unscaled(self) -> bool:
        return (self.scale, self.offset) == (1, 0)

    @property
    def other(self) -> ir.Value | None:
        """The other operand of an op that has two."""
        return optional_operand(self.node, 1 - self.index)

    def source_of(self, operand: float) -> float:
        return (operand - self.offset) / self.scale


def readers(source: ir.Value, model: ir.Model) -> Iterator[Reader]:
    pending = [Reader(node, index) for node, index in source.uses()]
    seen: set[tuple[ir.Value, bool]] = set()
    while pending:
        reader = pending.pop()
        yield reader
        for value, state in _carriers(reader, model):
            if (value, state.scale > 0) not in seen:
                seen.add((value, state.scale > 0))
                pending.extend(replace(state, node=n, index=i) for n, i in value.uses())


def _carriers(reader: Reader, model: ir.Model) -> Iterator[tuple[ir.Value, Reader]]:
    """The values that hold the input after the reader's node, and in what form."""
    node, index = reader.node, reader.index
    if (function := model.functions.get(node.op_identifier())) is not None:
        yield from ((value, reader) for value in function.inputs[index : index + 1])
    else:
        yield from ((value, state) for state in _after(reader) for value in node.outputs)


def _after(reader: Reader) -> list[Reader]:
    op_type, index = reader.node.op_type, reader.index
    moved = replace(reader, is_whole=False)
    if op_type in _KEEPS_ORDER and index == 0:
        return [reader]
    if (op_type in _MOVES and index == 0) or op_type == "Concat" or (op_type == "Where" and index):
        return [moved]
    if op_type == "Neg":
        return [_affine(moved, -1, 0)]
    if op_type in _KEEPS_MOST:
        rough = replace(moved, is_exact=False)
        return [rough, _affine(rough, -1, 0)] if op_type == "Abs" else [rough]
    if op_type in ("Add", "Sub", "Mul", "Div"):
        return _after_arithmetic(moved)
    return []


def _after_arithmetic(reader: Reader) -> list[Reader]:
    op_type, is_first = reader.node.op_type, reader.index == 0
    numbers = constant_numbers(reader.other)
    if len(numbers) != 1:
        reader = replace(reader, is_exact=False)
    number = numbers[len(numbers) // 2] if numbers else 0.0
    if op_type == "Add":
        return [_affine(reader, 1, number)]
    if op_type == "Sub":
        return [_affine(reader, 1, -number) if is_first else _affine(reader, -1, number)]
    if not number or (op_type == "Div" and not is_first):
        return []
    scaled = _affine(reader, number if op_type == "Mul" else 1 / number, 0)
    return [scaled] if 1e-30 < abs(scaled.scale) < 1e30 else []


def _affine(reader: Reader, factor: float, addend: float) -> Reader:
    return replace(reader, scale=reader.scale * factor, offset=reader.offset * factor + addend)


def input_thresholds(name: str, models: Iterable[ir.Model]) -> list[float]:
    """The values of an input that meet a threshold in any of the models."""
    found = {
        reader.source_of(threshold)
        for model in models
        for value in model.graph.inputs
        if value.name == name
        for reader in readers(value, model)
        for threshold in thresholds_of(reader.node)
    }
    return sorted(number for number in found if abs(number) <= _MAX_THRESHOLD)


def threshold_scales(models: Iterable[ir.Model]) -> list[float]:
    """Powers of ten, from 100 up, that carry inner values past each large threshold."""
    sizes = (abs(n) for model in models for node in all_nodes(model) for n in thresholds_of(node))
    powers = {math.ceil(math.log10(4 * size)) for size in sizes if 8 < size <= _MAX_THRESHOLD}
    return [10.0**power for power in sorted(powers)]
