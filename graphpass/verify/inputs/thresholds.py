"""The values of inputs at which a model changes its behaviour."""

from __future__ import annotations

import math
from collections.abc import Iterable

import onnx_ir as ir

from graphpass.graph.walk import all_nodes
from graphpass.verify.boundaries import thresholds_of
from graphpass.verify.inputs.readers import readers

_MAX_THRESHOLD = 1e7
"""A larger constant stands for "no bound", and inputs of its size would only overflow."""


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
