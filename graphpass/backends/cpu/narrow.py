"""The narrow pass marks the layers that are to multiply in 16 or 8 bits.

The families then round their weights as they pack them. `--precision` chooses the layers, by
measuring what each costs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.families.attention import attention_nodes
from graphpass.graph.constants import constant_tensor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_used, optional_operand
from graphpass.ops.contrib import contrib_op
from graphpass.ops.quantization import borders_quantization
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.base import Context, Pass, option
from graphpass.passes.precision import APPROXIMATE, MARK, WIDE, Mark
from graphpass.passes.weights import stored_weight
from graphpass.shapes.analysis import Facts

_ROUNDING_COST, _BLOCK_COST = 12, 10
"""Rounding an input, and scaling the sum of a block, each cost about so many multiply-adds."""
_MAX_OVERHEAD = {16: 0.3, 8: 0.5}
"""Narrow products save more than this share of the time, on any CPU that they are made for."""

TOO_SMALL = "it has too few channels to gain"
NO_KERNEL = "no narrow kernel takes it"


@dataclass(eq=False)
class Layer:
    """It is all the products with one weight, or one attention."""

    name: str
    op_type: str
    holder: ir.Value | ir.Node
    """This gets the mark."""
    sites: list[tuple[Scope, list[ir.Node]]] = field(default_factory=list)
    """Each has nodes in order, of which only the last has a result that others read."""
    depth: int = 0
    """It is the multiply-adds for each element of the result. An attention has 0."""
    forms: tuple[int, ...] = (16,)
    """It gains with these numbers of bits."""
    obstacle: str | None = None
    """It says why there are none."""
    has_winograd: bool = False


def layers_of(context: Context) -> dict[str, Layer]:
    """Return them by a key that is the same in each run of the passes before this one."""
    layers: dict[ir.Value | ir.Node, Layer] = {}
    for scope in context.scopes():
        for found in () if scope.in_function else _layers_in(scope, context.facts):
            layer = layers.setdefault(found.holder, found)
            if layer is found:
                continue
            layer.sites += found.sites
            if obstacle := found.obstacle or _why_not_shared(layer, context.facts):
                layer.forms, layer.obstacle = (), obstacle
    return {f"layer_{number}": layer for number, layer in enumerate(layers.values())}


def _layers_in(scope: Scope, facts: Facts) -> Iterator[Layer]:
    position = {node: index for index, node in enumerate(scope.graph)}
    for node in position:
        op_type, given = standard_op(node) or contrib_op(node), optional_operand(node, 1)
        weight = None if given is None else stored_weight(given)
        if any(map(is_used, node.outputs[1:])):  # An attention that returns its keys has no kernel.
            continue
        if op_type == "Softmax" and (nodes := attention_nodes(node, facts, scope.opset)):
            site = scope, sorted(nodes, key=position.__getitem__)
            yield Layer(_name(node), "attention", node, [site])
        elif op_type == "MultiHeadAttention":
            yield Layer(_name(node), op_type, node, [(scope, [node])])
        elif op_type in ("Attention", "Conv", "ConvTranspose", "Gemm", "MatMul") and weight:
            assert given is not None
            shape = [size for size in facts[given].shape or () if isinstance(size, int)]
            if facts[given].dtype == ir.DataType.FLOAT and len(shape) >= 2 and all(shape):
                yield _product(scope, node, weight, shape)


def _product(scope: Scope, node: ir.Node, weight: ir.Value, shape: list[int]) -> Layer:
    (channels, filters), taps = _sizes(node, shape), math.prod(shape[2:])
    stride = math.prod(attribute(node, "strides", ()))
    depth = channels * taps // (max(stride, 1) if node.op_type == "ConvTranspose" else 1)
    layer = Layer(_name(node), node.op_type, weight, [(scope, [node])], depth, forms=())
    if obstacle := _obstacle(node, weight, shape):
        return replace(layer, obstacle=obstacle)
    overhead = _ROUNDING_COST / (filters * taps) + _BLOCK_COST / channels
    bits = (16,) if len(shape) == 3 else (16, 8)  # The family conv has no form of 8 bits.
    if not (forms := tuple(n for n in bits if overhead <= _MAX_OVERHEAD[n])):
        return replace(layer, obstacle=TOO_SMALL)
    return replace(layer, forms=forms, has_winograd=shape[2:] == [3, 3] and stride == 1)


def _name(node: ir.Node) -> str:
    return node.name or node.outputs[0].name or ""


def _sizes(node: ir.Node, weights: list[int]) -> tuple[int, int]:
    """Return the channels that a product sums over, and those that it gives."""
    if node.op_type == "Conv" or attribute(node, "transB", 0):
        return weights[1], weights[0]
    return weights[0], weights[1]


def _obstacle(node: ir.Node, weight: ir.Value, shape: list[int]) -> str | None:
    if attribute(node, "group", 1) != 1:
        return "it has groups"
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
class Narrow(Pass):
    """Mark layers to multiply in 16 or 8 bits, which changes the results."""

    bits: int = option(WIDE, "mark every layer that can gain; --precision chooses among them")
    _marks: Mapping[str, Mark] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.bits not in (8, 16, WIDE):
            raise ValueError("bits has to be 32, 16 or 8")

    def run(self, context: Context) -> None:
        if self.bits == WIDE and not self._marks:
            return
        for key, layer in layers_of(context).items():
            bits = min((n for n in layer.forms if n >= self.bits), default=WIDE)
            if (mark := self._marks.get(key, Mark(bits))).bits < WIDE:
                MARK.set(layer.holder, mark)
                APPROXIMATE.set(context.model, True)
                context.count("layers marked")
            elif not self._marks:
                reason = layer.obstacle or TOO_SMALL
                context.remark(layer.sites[0][1][-1], f"it stays wide, as {reason}")
