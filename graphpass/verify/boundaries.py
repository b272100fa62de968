"""The constants at which an op changes its behaviour, such as the 6 of a Relu6."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphpass.graph.constants import constant_tensor
from graphpass.ops import pointwise
from graphpass.ops.standard import attribute

_MAX_CONSTANT_SIZE = 2**16

_COMPARING = pointwise.PREDICATES | {"Clip", "Max", "Min", "Mod"}
_FIXED = {
    **dict.fromkeys("Abs Celu Elu LeakyRelu Log Pow PRelu Relu Selu Sign Sqrt".split(), (0.0,)),
    **dict.fromkeys("Erf Gelu Sigmoid Softplus Tanh".split(), (0.0,)),
    **dict.fromkeys("Acos Acosh Asin Atanh".split(), (-1.0, 1.0)),
    "HardSwish": (-3.0, 3.0),
    "Round": (-1.5, 0.5, 2.5),
}
_CATEGORIES = """
    cats_int64s cats_strings keys_floats keys_int64s keys_strings pool_int64s pool_strings
""".split()
"""In these attributes, encoders and vectorizers list what they know."""


def thresholds_of(node: ir.Node) -> list[float]:
    numbers = [*_FIXED.get(node.op_type, ())]
    numbers += [key for key in categories_of(node) if not isinstance(key, str)]
    if node.op_type in _COMPARING:
        numbers += [number for value in node.inputs for number in constant_numbers(value)]
    if node.op_type == "Clip":
        numbers += [attribute(node, "min"), attribute(node, "max")]
    elif node.op_type == "ThresholdedRelu":
        numbers.append(attribute(node, "alpha", 1.0))
    elif node.op_type == "Binarizer":
        numbers.append(attribute(node, "threshold", 0.0))
    elif node.op_type.startswith("TreeEnsemble"):
        numbers += attribute(node, "nodes_values") or ()
        for name in ("nodes_splits", "nodes_values_as_tensor"):
            if (tensor := attribute(node, name)) is not None:
                numbers += tensor.numpy().ravel().tolist()
    elif node.op_type == "Shrink" and (bound := attribute(node, "lambd", 0.5)):
        numbers += [-bound, bound]
    elif node.op_type == "HardSigmoid" and (slope := attribute(node, "alpha", 0.2)):
        numbers += [(end - (attribute(node, "beta", 0.5) or 0)) / slope for end in (0, 1)]
    return [number for number in numbers if number is not None]


def categories_of(node: ir.Node) -> list[str | float]:
    """The words or numbers that an op tells apart from all others."""
    # An attribute that refers to one of its function's has no value.
    found = [key for name in _CATEGORIES for key in attribute(node, name) or ()]
    if (keys := attribute(node, "keys_tensor")) is not None:
        found += keys.numpy().ravel().tolist()
    for tensor in map(constant_tensor, node.inputs if node.op_type == "Equal" else ()):
        if tensor is not None and tensor.dtype == ir.DataType.STRING:
            found += tensor.numpy().ravel().tolist()
    return [key.decode(errors="replace") if isinstance(key, bytes) else key for key in found]


def constant_numbers(value: ir.Value | None) -> list[float]:
    """A few of the finite numbers in a constant: the least, the median and the greatest."""
    tensor = constant_tensor(value)
    if tensor is None or tensor.dtype == ir.DataType.STRING or tensor.size > _MAX_CONSTANT_SIZE:
        return []
    numbers = np.unique(tensor.numpy().real.astype(np.float64))
    numbers = numbers[np.isfinite(numbers)]
    return sorted({*numbers[[0, numbers.size // 2, -1]].tolist()}) if numbers.size else []
