"""Decomposing is a bet that batchmm or fuse can use the parts. recompose undoes a lost one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.edit import replace_node
from graphpass.graph.scope import Scope
from graphpass.graph.state import Key
from graphpass.graph.walk import is_used, operand, operands, optional_operand, users
from graphpass.ops import versions
from graphpass.ops.quantization import borders_quantization
from graphpass.ops.standard import attribute, attribute_or_default, standard_op
from graphpass.passes.base import Context, Pass
from graphpass.shapes.analysis import Facts


@dataclass(frozen=True, eq=False)
class Decomposition:
    """What `recompose` needs to put an op back."""

    original: ir.Node
    parts: tuple[ir.Node, ...]
    """The new nodes in order, of which the last gives the result."""
    inputs: tuple[tuple[ir.Node, int] | None, ...]
    """Where the parts read each input, as the values may be replaced meanwhile."""


ORIGIN: Key[Decomposition] = Key("decomposed_from", lambda found: found.original.op_type)
"""The last part of a decomposition holds it."""


@dataclass(frozen=True)
class Decompose(Pass):
    """Spell out Gemm and the normalizations, for batchmm and fuse to see their parts.

    Before:  y = Gemm<transB=1>(x, w, bias)
    After:   t = Transpose(w); p = MatMul(x, t); y = Add(p, bias)
    """

    def run(self, context: Context) -> None:
        facts = context.facts
        for scope in context.scopes():
            if scope.opset < versions.BROADCASTING:
                continue
            transposes: set[ir.Node] = set()
            for node in list(scope.graph):
                rule = _RULES.get(standard_op(node) or "")
                if rule is None or not _is_plain(node, facts) or borders_quantization(node):
                    continue
                builder = _PartBuilder(scope, node, transposes)
                if (result := rule(builder, node, facts)) is not None:
                    _record(node, builder.parts)
                    replace_node(scope, node, [result])
                    context.count(f"{node.op_type} decomposed")


class _PartBuilder(Builder):
    def __init__(self, scope: Scope, node: ir.Node, transposes: set[ir.Node]) -> None:
        super().__init__(scope, before=node)
        self._transposes = transposes
        self._reused: list[ir.Node] = []

    @property
    def parts(self) -> list[ir.Node]:
        return [*self._reused, *self.created]

    def transposed(self, matrix: ir.Value) -> ir.Value:
        """One Transpose serves every use, so that batchmm sees a shared operand."""
        for user in users(matrix):
            if user in self._transposes:
                self._reused.append(user)
                return user.outputs[0]
        result = self.op("Transpose", matrix, perm=[1, 0])
        self._transposes.add(self.created[-1])
        return result

    def scaled(self, value: ir.Value, factor: float) -> ir.Value:
        if factor == 1:
            return value
        return self.op("Mul", value, self.scalar(factor, ir.DataType.FLOAT))


def _is_plain(node: ir.Node, facts: Facts) -> bool:
    """These ops compute half precision in float32, and their parts would round it."""
    all_float = all(facts[value].dtype == ir.DataType.FLOAT for value in operands(node))
    return all_float and not any(map(is_used, node.outputs[1:]))


def _record(node: ir.Node, parts: list[ir.Node]) -> None:
    reads = {value: (part, i) for part in parts for i, value in enumerate(part.inputs) if value}
    inputs = tuple(None if value is None else reads.get(value) for value in node.inputs)
    decomposition = Decomposition(node, tuple(parts), inputs)
    ORIGIN.set(parts[-1], decomposition)


def _gemm(builder: _PartBuilder, node: ir.Node, facts: Facts) -> ir.Value | None:
    bias, beta = optional_operand(node, 2), attribute_or_default(node, "beta")
    alpha = attribute_or_default(node, "alpha")
    if alpha == 0:  # whether a NaN in the product survives is up to the runtime's BLAS
        return None
    left, right = (
        builder.transposed(operand(node, index)) if attribute(node, flag) else operand(node, index)
        for index, flag in enumerate(("transA", "transB"))
    )
    product = builder.scaled(builder.op("MatMul", left, right), alpha)
    if bias is None or beta == 0:  # then even a NaN in the bias is not read
        return product
    return builder.op("Add", product, builder.scaled(bias, beta))


def _batch_norm(builder: _PartBuilder, node: ir.Node, facts: Facts) -> ir.Value | None:
    x, scale, bias, mean, variance = operands(node)
    rank = facts[x].rank
    is_training = attribute(node, "training_mode", 0) or len(node.outputs) > 1
    if rank is None or rank < 2 or is_training or not attribute(node, "spatial", 1):
        return None
    epsilon = builder.scalar(attribute_or_default(node, "epsilon"), ir.DataType.FLOAT)
    factor = builder.op("Div", scale, builder.op("Sqrt", builder.op("Add", variance, epsilon)))
    shift = builder.op("Sub", bias, builder.op("Mul", mean, factor))
    if rank > 2:
        factor, shift = (builder.unsqueeze(value, range(1, rank - 1)) for value in (factor, shift))
    return builder.op("Add", builder.op("Mul", x, factor), shift)


def _layer_norm(builder: _PartBuilder, node: ir.Node, facts: Facts) -> ir.Value | None:
    x, scale, bias = operand(node, 0), operand(node, 1), optional_operand(node, 2)
    shape, axis = facts[x].shape, attribute(node, "axis", -1)
    if shape is None or not -len(shape) <= axis < len(shape):
        return None
    # onnxruntime also accepts a scale and bias of any shape that has the right number of items.
    if any(facts[value].shape != shape[axis:] for value in operands(node)[1:]):
        return None
    axes = range(axis % len(shape) - len(shape), 0)
    epsilon = builder.scalar(attribute_or_default(node, "epsilon"), ir.DataType.FLOAT)
    # Centring first keeps the variance exact when the mean is large.
    centred = builder.op("Sub", x, builder.mean(x, axes))
    variance = builder.mean(builder.op("Pow", centred, builder.scalar(2, ir.DataType.FLOAT)), axes)
    deviation = builder.op("Sqrt", builder.op("Add", variance, epsilon))
    result = builder.op("Mul", builder.op("Div", centred, deviation), scale)
    return result if bias is None else builder.op("Add", result, bias)


_RULES: dict[str, Callable[[_PartBuilder, ir.Node, Facts], ir.Value | None]] = {
    "BatchNormalization": _batch_norm,
    "Gemm": _gemm,
    "LayerNormalization": _layer_norm,
}
