"""The constants at which a model changes its behaviour, such as the 6 of a Relu6."""

from __future__ import annotations

import math
from collections.abc import Iterable

import onnx_ir as ir

from graphpass.graph.walk import all_nodes
from graphpass.ops import pointwise
from graphpass.ops.standard import attribute
from graphpass.verify.inputs.readers import constant_numbers, readers

_MAX_THRESHOLD = 1e7
"""A larger constant stands for "no bound", and inputs of its size would only overflow."""

_COMPARING = pointwise.PREDICATES | {"Clip", "Max", "Min", "Mod"}
_FIXED = {
    **dict.fromkeys("Abs Celu Elu LeakyRelu Log PRelu Relu Selu Sign Sqrt".split(), (0.0,)),
    **dict.fromkeys("Erf Gelu Sigmoid Softplus Tanh".split(), (0.0,)),
    **dict.fromkeys("Acos Acosh Asin Atanh".split(), (-1.0, 1.0)),
    "HardSwish": (-3.0, 3.0),
    "Round": (-1.5, 0.5, 2.5),
}


def input_thresholds(name: str, models: Iterable[ir.Model]) -> list[float]:
    """The values of an input that meet a threshold in any of the models."""
    found = {
        reader.source_of(threshold)
        for model in models
        for value in model.graph.inputs
        if value.name == name
        for reader in readers(value, model)
        for threshold in _thresholds(reader.node)
    }
    return sorted(number for number in found if abs(number) <= _MAX_THRESHOLD)


def threshold_scales(models: Iterable[ir.Model]) -> list[float]:
    """Powers of ten, from 100 up, that carry inner values past each large threshold."""
    sizes = (abs(n) for model in models for node in all_nodes(model) for n in _thresholds(node))
    powers = {math.ceil(math.log10(4 * size)) for size in sizes if 8 < size <= _MAX_THRESHOLD}
    return [10.0**power for power in sorted(powers)]


def _thresholds(node: ir.Node) -> list[float]:
    numbers = [*_FIXED.get(node.op_type, ())]
    if node.op_type in _COMPARING:
        numbers += [number for value in node.inputs for number in constant_numbers(value)]
    if node.op_type == "Clip":
        numbers += [attribute(node, "min"), attribute(node, "max")]
    elif node.op_type == "ThresholdedRelu":
        numbers.append(attribute(node, "alpha", 1.0))
    elif node.op_type == "Shrink" and (bound := attribute(node, "lambd", 0.5)):
        numbers += [-bound, bound]
    elif node.op_type == "HardSigmoid" and (slope := attribute(node, "alpha", 0.2)):
        numbers += [(end - (attribute(node, "beta", 0.5) or 0)) / slope for end in (0, 1)]
    return [number for number in numbers if number is not None]
