"""A CPU has no arithmetic in float16, so onnxruntime computes such a model in float32.

The widen-float16 pass does the same ahead of time, which lets the kernels of float32 apply:

    p = MatMul (x, w)          wide = Cast <to = FLOAT> (x)
    y = Tanh (p)         ->    p = MatMul (wide, w as float32)
                               t = Tanh (p)
                               y = Cast <to = FLOAT16> (t)

pack-matmul then stores the weights in 16 bits again.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.edit import remove_orphans, replace_node
from graphpass.graph.scope import Scope
from graphpass.graph.tensors import LARGE_BYTES, derived_tensor
from graphpass.graph.walk import is_used, operand, operands
from graphpass.ops import versions
from graphpass.ops.purity import is_pure
from graphpass.ops.quantization import borders_quantization
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.base import Context, Pass
from graphpass.passes.weights import stored_weight, weight_reader
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import static_size

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
_PRODUCTS = frozenset({"Gemm", "MatMul"})
_CONTINUOUS = frozenset(
    """
    Abs Add Div Erf Exp Gelu HardSigmoid HardSwish LayerNormalization LeakyRelu LogSoftmax Mul Neg
    Pow RMSNormalization ReduceMean ReduceSum Relu Sigmoid Softmax Sqrt Sub Sum Tanh Where
    """.split()
)
"""An op that jumps, such as a comparison, could tell a rounded operand from one that is not."""
_MOVING = frozenset("Concat Expand Flatten Reshape Slice Split Squeeze Transpose Unsqueeze".split())


@dataclass(frozen=True)
class WidenFloat16(Pass):
    """Compute the matmuls of float16, and the smooth ops after them, in float32."""

    def alternatives(self) -> list[None]:
        return [None]

    def run(self, context: Context) -> None:
        for scope in context.scopes():
            if scope.opset >= versions.INTEGER_CONSTANTS:
                context.count("ops widened", _Widener(scope, context.facts).run())


class _Widener:
    def __init__(self, scope: Scope, facts: Facts) -> None:
        self._scope, self._facts = scope, facts
        self._computed: dict[ir.Value, ir.Value] = {}
        """It has the result in float32 behind each result of a widened op."""
        self._converted: dict[ir.Value, ir.Value] = {}

    def run(self) -> int:
        widened = 0
        for node in list(self._scope.graph):
            if self._reads_only_sizes_or_widens(node):
                node.replace_input_with(0, self._computed[operand(node, 0)])
            elif self._gains(node):
                self._widen(node)
                widened += 1
        remove_orphans([*self._computed, *self._converted], is_pure)
        return widened

    def _reads_only_sizes_or_widens(self, node: ir.Node) -> bool:
        widens = standard_op(node) == "Cast" and attribute(node, "to") == _SINGLE
        return (widens or standard_op(node) == "Shape") and node.inputs[0] in self._computed

    def _gains(self, node: ir.Node) -> bool:
        op_type = standard_op(node)
        if op_type not in _PRODUCTS and not any(v in self._computed for v in operands(node)):
            return False
        halves = [value for value in operands(node) if self._facts[value].dtype == _HALF]
        if not halves or borders_quantization(node) or all(map(stored_weight, halves)):
            return False
        if op_type in _MOVING:  # A cache that a Concat extends stays narrow.
            return all(value in self._computed for value in halves)
        return op_type in _PRODUCTS | _CONTINUOUS and not any(map(is_used, node.outputs[1:]))

    def _widen(self, node: ir.Node) -> None:
        builder = Builder(self._scope, before=node)
        inputs = [value and self._wide(builder, node, value) for value in node.inputs]
        wide = builder.like(node, inputs).outputs
        narrow = [builder.op("Cast", value, to=_HALF) for value in wide]
        self._computed.update(zip(narrow, wide, strict=True))
        replace_node(self._scope, node, narrow)

    def _wide(self, builder: Builder, reader: ir.Node, value: ir.Value) -> ir.Value:
        fact = self._facts[value]
        if value in self._computed or fact.dtype != _HALF:
            return self._computed.get(value, value)
        if value not in self._converted:
            size = static_size(fact.shape) if stored_weight(value) is not None else None
            gets_packed = (
                reader.op_type in _PRODUCTS and value is reader.inputs[1] and fact.rank == 2
            )
            if size is not None and (gets_packed or size < LARGE_BYTES):
                read, shape = (
                    weight_reader(value),
                    [static_size((d,)) or 0 for d in fact.shape or ()],
                )
                tensor = derived_tensor(lambda: read().astype(np.float32), _SINGLE, shape)
                self._converted[value] = builder.constant(tensor)
            else:
                self._converted[value] = builder.op("Cast", value, to=_SINGLE)
        return self._converted[value]
