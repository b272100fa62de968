"""Making a model round differently, as another correct implementation of it might."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_tensor
from graphpass.graph.dataflow import varying_values
from graphpass.graph.edit import remove_nodes, replace_node
from graphpass.graph.inline import inline_functions
from graphpass.graph.names import Names
from graphpass.graph.scope import Scope
from graphpass.graph.walk import defined_values, nested_nodes, operand, operands, users
from graphpass.ops import versions
from graphpass.runtime.setup import Feed
from graphpass.shapes.analysis import Facts
from graphpass.verify.boundaries import thresholds_of
from graphpass.verify.compare.tolerance import NOISE_FACTOR, PRODUCTS, SATURATING

MAX_PROBES = 10

_ULP = 2.0**-23
_MAX_NUDGED_BYTES = 2**24
_SPLITTER = 2**13 + 1
"""Veltkamp's splitting by this drops the 13 lowest bits of a float32."""

_ROUNDING_OPS = frozenset(
    """
    Add BatchNormalization Conv ConvTranspose DequantizeLinear Div GRU Gather Gemm
    InstanceNormalization LSTM LayerNormalization MatMul Mul RMSNormalization Sub Transpose
    Attention BiasGelu EmbedLayerNormalization FusedMatMul MatMulNBits SimplifiedLayerNormalization
    SkipLayerNormalization SkipSimplifiedLayerNormalization
    """.split()
)
"""To other ops a constant may be a size or an exponent, where one ulp is no small change."""

_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_FUSED = frozenset(
    """
    Attention GroupNormalization GroupQueryAttention InstanceNormalization LayerNormalization
    MultiHeadAttention SkipLayerNormalization SkipSimplifiedLayerNormalization
    """.split()
)
"""These divide or scale within, so that even whole inputs are rounded."""
_AFFINE = frozenset({"Add", "BatchNormalization", "Div", "Mul", "Sub"})

_ABSOLUTE_ERROR = SATURATING | {"LogSoftmax", "Mish", "Softplus", "Swish"}
_RELATIVE_ERROR = frozenset({"AveragePool", "GlobalAveragePool", "ReduceMean", "Softmax"})
"""A mean of equal numbers may be exact or not, and no nudge of whole numbers shows that."""


class Perturbation:
    """The model is edited so that each probe can move its weights and the results of some ops."""

    def __init__(self, model: ir.Model, tf32: bool = False) -> None:
        names = Names(model)
        self._random = np.random.default_rng(0)
        self._error = names.fresh("approximation_error")
        # Inside a function, the types are not known and the graph's inputs are out of reach.
        inline_functions(model, names, model.functions)
        self._terms = _terms_of_layers(model.graph)
        self._ties = {
            value.name: [number for user in users(value) for number in thresholds_of(user)]
            for value in model.graph.inputs
        }
        main = Scope(model.graph, model.opset_imports, False, names)
        _add_errors(main, Facts(model), ir.val(self._error, ir.DataType.FLOAT, ()))
        self._scale = names.fresh("rounding_scale") if tf32 else None
        if self._scale is not None:
            _round_to_tf32(main, Facts(model), ir.val(self._scale, ir.DataType.FLOAT, ()))
        self._weights = _weights_to_inputs(model.graph)

    def feed(self, inputs: Feed, probe: int) -> Feed:
        feed = {
            name: _nudged(data, self._random, self._ties.get(name, []), name not in self._terms)
            for name, data in (self._weights | inputs).items()
        }
        if self._scale is not None:
            feed[self._scale] = np.array(1 + self._random.random(), np.float32)
        ulps = NOISE_FACTOR if is_wide(probe) else 1
        return feed | {self._error: np.array((-1) ** probe * ulps * _ULP, np.float32)}


def is_wide(probe: int) -> bool:
    """The last two probes err as much as is tolerated, to show where that gives a NaN."""
    return probe >= MAX_PROBES - 2


def _nudged(data: Any, random: np.random.Generator, ties: list[float], may_count: bool) -> Any:
    """Each number moved one ulp up or down. Whole ones stay where they may be counts or masks.

    So do the `ties`, the constants that an input is compared with before anything has rounded it.
    """
    if not isinstance(data, np.ndarray) or data.dtype.kind != "f":
        return data
    grows = random.integers(0, 2, data.shape, bool) ^ np.signbit(data)
    # Neighbouring floats are neighbouring integers, and this is far quicker than `nextafter`.
    moved = np.asarray(data.view(f"i{data.itemsize}") + (np.int8(2) * grows - 1)).view(data.dtype)
    stays = (data == 0) | ~np.isfinite(data) | ~np.isfinite(moved) | np.isin(data, ties)
    if may_count:  # A large float is whole only for lack of digits.
        stays |= (data == np.rint(data)) & (np.abs(data) < 2.0 ** (np.finfo(data.dtype).nmant - 3))
    return np.where(stays, data, moved)


def _terms_of_layers(graph: ir.Graph) -> set[str | None]:
    """The weights of linear layers, and of the affine ops after them, which may be merged.

    Two biases that cancel leave a rounding error that only a nudge of theirs shows.
    """
    linear: set[ir.Node | None] = set()
    for node in graph:
        follows = any(value.producer() in linear for value in operands(node))
        if node.op_type in _LAYERS or (node.op_type in _AFFINE and follows):
            linear.add(node)
    constants = (value for value in defined_values(graph) if constant_tensor(value) is not None)
    return {value.name for value in constants if linear.issuperset(users(value))}


def _add_errors(main: Scope, facts: Facts, error: ir.Value) -> None:
    """An approximation errs the same way for nearby inputs, so nudging those does not show it."""
    varying = varying_values(main.graph)
    main.graph.inputs.append(error)
    if main.opset < versions.BROADCASTING:
        return
    sites = [
        node
        for node in nested_nodes(main.graph)
        if (len(node.outputs) == 1 or node.op_type in _FUSED) and node.outputs[0] in varying
        if facts[node.outputs[0]].dtype == ir.DataType.FLOAT
    ]
    for node in sites:
        builder = Builder(main.around(node), before=node)
        if node.op_type in _ABSOLUTE_ERROR | _RELATIVE_ERROR or _is_deviation(node):
            exact = builder.like(node, node.inputs).outputs[0]
            change = error if node.op_type in _ABSOLUTE_ERROR else builder.op("Mul", exact, error)
            replace_node(builder.scope, node, [builder.op("Add", exact, change)])
        elif node.op_type in _FUSED or _has_unreached_weights(node, main.graph, varying):
            # No nudge reaches its weights or its divisor, and whole inputs would round as before.
            data = operand(node, 0)
            node.replace_input_with(0, builder.op("Add", data, builder.op("Mul", data, error)))


def _is_deviation(node: ir.Node) -> bool:
    """A norm may multiply by the reciprocal of its root, and so miss the exact 1 of x / |x|."""
    root = node.outputs[0]
    divides = [user.op_type == "Div" and user.inputs[1] is root for user in users(root)]
    return node.op_type == "Sqrt" and bool(divides) and all(divides)


def _has_unreached_weights(layer: ir.Node, main: ir.Graph, varying: set[ir.Value]) -> bool:
    """Only the constants of the main graph can be fed."""
    if layer.op_type not in _LAYERS:
        return False
    weights = operand(layer, 1)
    is_fed = constant_tensor(weights) is not None and weights.graph is main
    return weights not in varying and not is_fed


def _weights_to_inputs(graph: ir.Graph) -> Feed:
    weights = {}
    for value, tensor in _nudgeable(graph).items():
        name = value.name or ""
        weights[name] = np.array(tensor.numpy())
        stand_in = ir.val(name, tensor.dtype, tensor.shape.numpy())
        value.replace_all_uses_with(stand_in)
        if (constant := value.producer()) is not None:
            remove_nodes(graph, [constant])
        graph.initializers.pop(name, None)
        graph.inputs.append(stand_in)
    return weights


def _nudgeable(graph: ir.Graph) -> dict[ir.Value, ir.TensorProtocol]:
    floats = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
    candidates = [
        (value, tensor)
        for value in defined_values(graph)
        if (tensor := constant_tensor(value)) is not None
        and tensor.dtype in floats
        and not value.is_graph_output()
        and {user.op_type for user in users(value)} <= _ROUNDING_OPS
    ]
    chosen, room = {}, _MAX_NUDGED_BYTES
    for value, tensor in sorted(candidates, key=lambda pair: pair[1].nbytes):
        if (room := room - tensor.nbytes) >= 0:
            chosen[value] = tensor
    return chosen


def _round_to_tf32(main: Scope, facts: Facts, scale: ir.Value) -> None:
    """TF32 keeps 11 bits of each factor. Each value of the new input `scale` rounds differently."""
    main.graph.inputs.append(scale)
    if main.opset < versions.WHERE:
        return
    sites = [
        (node, index, value)
        for node in nested_nodes(main.graph)
        if node.op_type in PRODUCTS
        for index, value in enumerate(node.inputs)
        if value is not None and facts[value].dtype == ir.DataType.FLOAT
    ]
    for node, index, value in sites:
        builder = Builder(main.around(node), before=node)
        scaled = builder.op("Mul", value, scale)
        spread = builder.op("Mul", scaled, builder.scalar(_SPLITTER, ir.DataType.FLOAT))
        high = builder.op("Sub", spread, builder.op("Sub", spread, scaled))
        overflowed, rounded = builder.op("IsNaN", high), builder.op("Div", high, scale)
        node.replace_input_with(index, builder.op("Where", overflowed, value, rounded))
