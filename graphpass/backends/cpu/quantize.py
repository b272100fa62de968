"""This pass marks the layers that are to multiply in 16 or 8 bits. Pipelines call it `narrow`.

The families then round their weights as they pack them. `--precision` chooses the layers, by
measuring what each costs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.format_costs import Costs, Product
from graphpass.backends.cpu.formats import FORMATS
from graphpass.backends.cpu.tables import add_tables
from graphpass.backends.cpu.toolchain import native_macros
from graphpass.graph.constants import constant_tensor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_used, optional_operand
from graphpass.kernels.backend import Backend
from graphpass.ops.contrib import contrib_op
from graphpass.ops.quantization import borders_quantization
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.attention import attention_nodes
from graphpass.passes.base import Context, option
from graphpass.passes.precision import APPROXIMATE, MARK, NO_KERNEL, WIDE, Layer, Mark, MarkLayers
from graphpass.passes.weights import stored_weight
from graphpass.shapes.analysis import Facts

_ATTENTION = Product(channels=128, filters=128, rounds_columns=True)
"""The kernel knows the real sizes, and keeps floats where they are too small."""


def _layers_in(scope: Scope, facts: Facts, costs: Costs) -> Iterator[Layer]:
    attends = costs.forms(_ATTENTION)
    obstacle = None if attends else NO_KERNEL
    position = {node: index for index, node in enumerate(scope.graph)}
    for node in position:
        op_type, given = standard_op(node) or contrib_op(node), optional_operand(node, 1)
        weight = None if given is None else stored_weight(given)
        # An attention that returns its keys is not rounded.
        if any(map(is_used, node.outputs[1:])):
            continue
        if op_type == "Softmax" and (nodes := attention_nodes(node, facts, scope.opset)):
            site = scope, sorted(nodes, key=position.__getitem__)
            yield Layer.at(node, "attention", node, [site], attends, obstacle)
        elif op_type == "MultiHeadAttention" or standard_op(node) == "Attention":
            yield Layer.at(node, node.op_type, node, [(scope, [node])], attends, obstacle)
        elif op_type in ("Attention", "Conv", "ConvTranspose", "Gemm", "MatMul") and weight:
            assert given is not None
            shape = [size for size in facts[given].shape or () if isinstance(size, int)]
            if facts[given].dtype == ir.DataType.FLOAT and len(shape) >= 2 and all(shape):
                yield _product(scope, node, weight, shape, costs)


def _product(
    scope: Scope, node: ir.Node, weight: ir.Value, shape: list[int], costs: Costs
) -> Layer:
    (channels, filters), taps = _sizes(node, shape), math.prod(shape[2:])
    stride = math.prod(attribute(node, "strides", ()))
    depth = channels * taps // (max(stride, 1) if node.op_type == "ConvTranspose" else 1)
    layer = Layer.at(node, node.op_type, weight, [(scope, [node])], depth=depth)
    if obstacle := _obstacle(node, weight, shape):
        return replace(layer, obstacle=obstacle)
    is_dense = stride == 1 and math.prod(attribute(node, "dilations", ())) == 1
    has_winograd = shape[2:] == [3, 3] and is_dense
    # The family conv has its weights on the left.
    product = Product(channels, filters, taps, has_winograd, rounds_columns=len(shape) == 3)
    if not (forms := costs.forms(product)):
        sizes = f"{channels} in and {filters} out"
        return replace(layer, obstacle=f"it has too few channels to gain ({sizes})")
    return replace(layer, forms=forms, channels=channels, weights=math.prod(shape))


def _sizes(node: ir.Node, weights: list[int]) -> tuple[int, int]:
    """Return the channels that a product sums over, and those that it gives."""
    if node.op_type == "Conv" or attribute(node, "transB", 0):
        return weights[1], weights[0]
    return weights[0], weights[1]


def _obstacle(node: ir.Node, weight: ir.Value, shape: list[int]) -> str | None:
    if (groups := attribute(node, "group", 1)) != 1:
        return f"it has {groups} groups"
    if len(shape) > (3 if node.op_type == "ConvTranspose" else 4):
        return NO_KERNEL
    if borders_quantization(node):
        return "it is quantized already"
    tensor = constant_tensor(weight)
    if tensor is None or not np.isfinite(tensor.numpy()).all():
        return "its weights are not finite"
    return None


def _why_not_shared(layer: Layer, facts: Facts) -> str | None:
    (scope, (node, *_)), (earlier, _) = layer.sites[-1], layer.sites[-2]
    if scope.graph is earlier.graph and facts[node.outputs[0]].rank == 2:
        return "it may be the step of a recurrent cell, which has a kernel of its own"
    return None


@dataclass(frozen=True)
class Quantize(MarkLayers):
    """Mark layers to multiply in 16 or 8 bits, which changes the results."""

    bits: int = option(WIDE, "mark every layer that can gain; --precision chooses among them")
    format: str | None = option(None, "mark them with this number type, whatever the CPU")

    def __post_init__(self) -> None:
        if self.bits not in (WIDE, *(each.bits for each in FORMATS)):
            raise ValueError("bits has to be 32, 16 or 8")
        names = [each.name for each in FORMATS]
        if self.format not in (None, *names):
            raise ValueError(f"format has to be one of {', '.join(names)}")

    def layers(self, context: Context, least_bits: int) -> dict[str, Layer]:
        costs = self._costs(context.target.backend, least_bits)
        layers: dict[ir.Value | ir.Node | None, Layer] = {}
        scopes = [scope for scope in context.scopes() if not scope.in_function]
        for scope in scopes:
            for found in _layers_in(scope, context.facts, costs):
                layer = layers.setdefault(found.holder, found)
                if layer is found:
                    continue
                layer.sites += found.sites
                if obstacle := found.obstacle or _why_not_shared(layer, context.facts):
                    layer.forms, layer.obstacle = {}, obstacle
        add_tables(layers, scopes, min((each.bits for each in costs.times), default=WIDE))
        return {f"layer_{number}": layer for number, layer in enumerate(layers.values())}

    def obstacle(self, backend: Backend, least_bits: int) -> str | None:
        if self._costs(backend, least_bits).times:
            return None
        return f"no product in {least_bits} bits gains on both this machine and the library's CPU"

    def run(self, context: Context) -> None:
        if self.bits == WIDE and not self.format and not self._marks:
            return
        for key, layer in self.layers(context, self.bits).items():
            least = Mark(min(layer.forms)) if layer.forms and not self._marks else None
            if (mark := self._marks.get(key, least)) and layer.holder is not None:
                MARK.set(layer.holder, mark)
                APPROXIMATE.set(context.model, True)
                context.count("layers marked")
            elif not self._marks:
                context.remark(layer.sites[0][1][-1], f"it stays in float32, as {layer.obstacle}")

    def _costs(self, backend: Backend, least_bits: int) -> Costs:
        if self.format:
            return Costs({f: min(f.times.values()) for f in FORMATS if f.name == self.format})
        return Costs.of(backend.features, native_macros(), least_bits)
