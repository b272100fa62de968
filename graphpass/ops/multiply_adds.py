"""These rules count the multiply-adds of one run of a product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import onnx_ir as ir

from graphpass.ops.standard import attribute

Shapes: TypeAlias = Sequence[Sequence[int]]

_ATTENTIONS = frozenset({"Attention", "GroupQueryAttention", "MultiHeadAttention"})


def multiply_adds(node: ir.Node, inputs: Shapes, results: Shapes) -> int:
    """Other ops have none. An input that is left out, or whose shape is not known, is empty."""
    op_type = node.op_type
    if not (inputs and inputs[0] and results):
        return 0
    first, result = math.prod(inputs[0]), math.prod(results[0])
    if "MatMul" in op_type:
        return result * inputs[0][-2:][0 if attribute(node, "transA", 0) else -1]
    if op_type.endswith("Gemm"):
        return first * results[0][-1]
    if "Conv" in op_type and len(inputs) > 1:
        filters = inputs[3 if op_type.startswith("QLinear") else 1]
        return (first if "Transpose" in op_type else result) * math.prod(filters[1:])
    if op_type.endswith(("GRU", "LSTM", "RNN")):
        return first // max(inputs[0][-1], 1) * sum(map(math.prod, inputs[1:3]))
    if op_type in _ATTENTIONS:
        return _attention(node, inputs, results)
    if op_type == "Einsum" and len(inputs) > 1:
        return _einsum(attribute(node, "equation"), inputs)
    return 0


def _attention(node: ir.Node, inputs: Shapes, results: Shapes) -> int:
    """onnxruntime's own Attention also projects its input."""
    is_projecting = node.op_type == "Attention" and bool(node.domain)
    caches = [shape for shape in results[1:] if len(shape) == 4]
    keys = next(shape for shape in (*caches, *inputs[1:2], inputs[0]) if len(shape) != 2 and shape)
    projection = math.prod(inputs[0]) * math.prod(inputs[1][1:]) if is_projecting else 0
    return projection + 2 * math.prod(results[0]) * keys[-2]


def _einsum(equation: str, inputs: Shapes) -> int:
    """The operands are multiplied from the left, and an axis is summed once no other needs it."""
    terms, _, result = equation.replace(" ", "").partition("->")
    sizes: dict[str | int, int] = {}
    operands = []
    for term, shape in zip(terms.split(","), inputs, strict=False):
        before, _, after = term.partition("...")
        unnamed = range(len(before) + len(after) - len(shape), 0)
        labels: list[str | int] = [*before, *unnamed, *after]
        operands.append(set(labels))
        for label, size in zip(labels, shape, strict=False):
            sizes[label] = max(size, sizes.get(label, 0))
    total, held = 0, operands[0]
    for index, own in enumerate(operands[1:], 2):
        total += math.prod(sizes.get(label, 1) for label in held | own)
        needed = set[str | int](result).union(*operands[index:])
        held = {label for label in held | own if label in needed or isinstance(label, int)}
    return total
