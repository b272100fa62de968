"""The values and lengths of inputs at which a model changes its behaviour."""

from __future__ import annotations

import math
from collections.abc import Iterable

import onnx_ir as ir

from graphpass.graph.walk import all_nodes, operand
from graphpass.ops import pointwise
from graphpass.verify.boundaries import constant_numbers, thresholds_of
from graphpass.verify.inputs.readers import readers

_MAX_THRESHOLD = 1e7
"""A larger constant stands for "no bound", and inputs of its size would only overflow."""
_MAX_LENGTH = 4096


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


def longest_limit(models: Iterable[ir.Model]) -> int:
    """The largest constant that any of the models compares a size with or slices at, or 0."""
    limits = [0]
    for node in (node for model in models for node in all_nodes(model)):
        is_test = node.op_type in pointwise.PREDICATES or node.op_type in ("Max", "Min")
        if node.op_type == "Slice" or (is_test and any(map(_is_size, node.inputs))):
            bounds = node.inputs[1:3] if node.op_type == "Slice" else node.inputs
            limits += [abs(int(number)) for value in bounds for number in constant_numbers(value)]
    return max(limit for limit in limits if limit <= _MAX_LENGTH)


def _is_size(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    while node is not None and node.op_type in ("Cast", "Gather", "Slice", "Squeeze", "Unsqueeze"):
        node = operand(node, 0).producer()
    return node is not None and node.op_type in ("Shape", "Size")
