"""Which nodes have to stay in float32, whatever values were seen in them.

Some values are a risk in float16 by where they come from. The risk passes on through some ops, and
every node that reads such a value stays.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from graphpass.errors import listed
from graphpass.graph.constants import Array, constant_tensor
from graphpass.graph.walk import dependencies, nested_nodes, operands, subgraphs
from graphpass.ops.float16 import CASTS, MOVING
from graphpass.ops.kinds import ROW_NORMS
from graphpass.ops.purity import is_pure
from graphpass.ops.quantization import QUANTIZATION_MARKERS, borders_quantization
from graphpass.ops.standard import attribute
from graphpass.shapes.analysis import Facts

LARGEST, LEAST_NORMAL = 65504.0, 2.0**-14
MIN_WEIGHTS = 1024
"""A constant of so many elements is a weight. It can be stored in float16 for any reader."""

_MOST_ROUNDING = 2.0**-10
_LEAST_FILL = 1000
"""Added to a score, a number of this size leaves none of its digits."""
_BOUNDED = ROW_NORMS | frozenset(
    """
    Cos Erf GroupNormalization HardSigmoid InstanceNormalization LpNormalization Sigmoid Sign Sin
    Softmax Tanh
    """.split()
)
_CARRIES_MASK = MOVING | {"Add", "Mul", "Neg", "Pad", "ScatterND", "Sub", "Tile", "Trilu", "Where"}
_CARRIES_EPSILON = frozenset({"Add", "Clip", "Expand", "Max", "Pow", "Reciprocal", "Sqrt"})
_FILLS = {"Clip": "min", "ConstantOfShape": "value", "Pad": "value"}
_COORDINATES = {"Resize": (1,), "RoiAlign": (0, 1), "GridSample": (1,), "OneHot": (0, 1)}


@dataclass(frozen=True)
class _Risk:
    reason: str
    starts_at: Callable[[ir.Value], bool]
    passes: Callable[[ir.Node, Container[ir.Value]], bool]
    """Whether a node passes it on, given the values that have it."""


def is_weight(value: ir.Value) -> bool:
    tensor = constant_tensor(value)
    return tensor is not None and tensor.dtype == ir.DataType.FLOAT and tensor.size >= MIN_WEIGHTS


def holds(array: Array, is_any_scale: bool = False) -> bool:
    """Tell whether float16 keeps a constant's digits. If its readers may scale a row or a column up
    by any factor, it has to keep those of each.
    """
    sizes = np.nan_to_num(np.abs(array), posinf=0)
    if (peak := sizes.max(initial=0)) > LARGEST:
        return False
    if peak < LEAST_NORMAL:
        return bool(
            np.abs(sizes.astype(np.float16) - sizes).max(initial=0) <= _MOST_ROUNDING * peak
        )
    for axis in range(min(array.ndim, 2) if is_any_scale and array.ndim > 1 else 0):
        peaks = np.moveaxis(sizes, axis, 0).reshape(array.shape[axis], -1).max(axis=1)
        if ((peaks > 0) & (peaks < 4 * LEAST_NORMAL)).any():
            return False
    return True


def floats_of(node: ir.Node, facts: Facts) -> list[ir.Value]:
    values = (*operands(node), *node.outputs)
    return [value for value in values if value.name and facts[value].dtype == ir.DataType.FLOAT]


def nodes_at_risk(
    model: ir.Model, facts: Facts, unknown: Collection[ir.Value]
) -> dict[ir.Node, str]:
    """Return them with their reasons. Nothing is known of the scale of the inputs in `unknown`."""
    found: dict[ir.Node, str] = {}
    for risk in _risks(facts, unknown):
        for node in _readers(model.graph, risk):
            found.setdefault(node, risk.reason)
    opset = model.opset_imports.get("", 0)
    for node in nested_nodes(model.graph):
        if reason := _why_no_form(node, facts, opset):
            found[node] = reason
    return found


def _risks(facts: Facts, unknown: Collection[ir.Value]) -> list[_Risk]:
    @functools.cache
    def unfit_peak(value: ir.Value) -> float | None:
        """Return the size of a number in the value that float16 does not serve, if it has one."""
        if (numbers := _given_numbers(value)) is None:
            return None
        peak = float(np.nan_to_num(np.abs(numbers), posinf=0).max(initial=0))
        is_fill = peak >= _LEAST_FILL and not is_weight(value)
        return peak if is_fill or not holds(numbers) else None

    def is_count(value: ir.Value) -> bool:
        node = value.producer()
        if node is None or facts[value].dtype != ir.DataType.FLOAT:
            return False
        source = facts[operands(node)[0]].dtype if node.op_type in CASTS else None
        is_wide = source in (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.DOUBLE)
        return is_wide or node.op_type in ("CumSum", "Range")

    def has_only_counts(node: ir.Node, counts: Container[ir.Value]) -> bool:
        floats = (value for value in operands(node) if facts[value].dtype == ir.DataType.FLOAT)
        data = [value for value in floats if value not in counts and not _is_setting(value)]
        return not data and node.op_type not in _BOUNDED and bool(_float_results(node, facts))

    def carries_mask(node: ir.Node, masks: Container[ir.Value]) -> bool:
        if node.op_type in ("Max", "Min"):
            return any(value in masks and not constant_tensor(value) for value in operands(node))
        return node.op_type in _CARRIES_MASK

    def carries_epsilon(node: ir.Node, _: Container[ir.Value]) -> bool:
        is_inverse = node.op_type == "Div" and constant_tensor(node.inputs[0]) is not None
        return is_inverse or node.op_type in _CARRIES_EPSILON

    names = listed(sorted(value.name or "" for value in unknown))
    return [
        _Risk(
            "it reads a constant that is too large for float16, such as the fill of a mask",
            lambda value: (unfit_peak(value) or 0) > 1,
            carries_mask,
        ),
        _Risk(
            "it reads a constant that is too small for float16, such as an epsilon",
            lambda value: (unfit_peak(value) or LARGEST) < 1,
            carries_epsilon,
        ),
        _Risk(
            "it reads positions or counts, which float16 holds only up to 2,048",
            is_count,
            has_only_counts,
        ),
        _Risk(
            f"it follows the scale of {names}, for which there is no real data",
            lambda value: value in unknown,
            lambda node, _: node.op_type not in _BOUNDED and bool(_float_results(node, facts)),
        ),
    ]


def _given_numbers(value: ir.Value) -> Array | None:
    """Return a constant of floats, or the number that an attribute puts into a result."""
    node, tensor = value.producer(), constant_tensor(value)
    if node is not None and (name := _FILLS.get(node.op_type)) in node.attributes:
        given = attribute(node, name or "")
        tensor = ir.Tensor(np.array(given, np.float32)) if isinstance(given, float) else given
    return tensor.numpy() if tensor is not None and tensor.dtype == ir.DataType.FLOAT else None


def _is_setting(value: ir.Value) -> bool:
    """Whether it is a small constant, perhaps rearranged."""
    while (node := value.producer()) is not None and node.op_type in MOVING | CASTS:
        value = operands(node)[0]
    return constant_tensor(value) is not None and not is_weight(value)


def _float_results(node: ir.Node, facts: Facts) -> list[ir.Value]:
    return [v for v in node.outputs if (facts[v].dtype or ir.DataType.FLOAT).is_floating_point()]


def _readers(graph: ir.Graph, risk: _Risk) -> list[ir.Node]:
    """A risk that enters a branch or a loop is taken to leave it again."""
    risky: set[ir.Value] = set()
    readers = []
    for node in nested_nodes(graph):
        read = [value for value in dependencies(node) if value in risky or risk.starts_at(value)]
        if not read:
            readers += [node] if any(map(risk.starts_at, node.outputs)) else []
            continue
        risky.update(read)
        readers.append(node)
        if subgraphs(node) or risk.passes(node, risky):
            risky.update(node.outputs)
            risky.update(value for body in subgraphs(node) for value in body.inputs)
    return readers


def _why_no_form(node: ir.Node, facts: Facts, opset: int) -> str | None:
    if node.op_type in QUANTIZATION_MARKERS or borders_quantization(node):
        return "it is quantized already"
    if not is_pure(node) or not onnx.defs.has(node.op_type, opset) or node.op_type in CASTS:
        return "it has no form in float16"
    values = (*operands(node), *(value for value in node.outputs if value.name))
    if any(facts[value].dtype is None for value in values):
        return "the type of one of its values is not known"
    if "Sequence" in node.op_type or "Optional" in node.op_type:
        return "it has no form in float16"
    inputs, outputs = narrow_slots(node, facts, opset)
    own = floats_of(node, facts)
    floats = [index for index, value in enumerate(node.outputs) if value in own]
    if not inputs or (floats and floats[0] not in outputs):
        return "it has no form in float16"
    return None


def narrow_slots(node: ir.Node, facts: Facts, opset: int) -> tuple[list[int], list[int]]:
    """Return the inputs and the outputs that are float16 in the node's form for that type."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    variables = {
        each.type_param_str
        for each in schema.type_constraints
        if "tensor(float16)" in each.allowed_type_strs
    }

    def variable(formals: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> str:
        return str(formals[min(index, len(formals) - 1)].type_str)

    variables -= {variable(schema.inputs, index) for index in _COORDINATES.get(node.op_type, ())}
    if not schema.inputs:
        return [], []
    inputs = [
        index
        for index, value in enumerate(node.inputs)
        if value and facts[value].dtype == ir.DataType.FLOAT
        if variable(schema.inputs, index) in variables
    ]
    narrowed = {variable(schema.inputs, index) for index in inputs}
    outputs = [i for i in range(len(node.outputs)) if variable(schema.outputs, i) in narrowed]
    return inputs, outputs
