"""A CPU has no arithmetic in float16, so onnxruntime computes such a model in float32.

The widen-float16 pass does the same ahead of time, which lets the kernels of float32 apply:

    p = MatMul (x, w)          wide = Cast <to = FLOAT> (x)
    y = Tanh (p)         ->    p = MatMul (wide, w as float32)
                               t = Tanh (p)
                               y = Cast <to = FLOAT16> (t)

A value is rounded only where onnxruntime would have rounded it too. pack-matmul then stores the
weights in 16 bits again.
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
from graphpass.ops.float16 import CASTS, MOVING
from graphpass.ops.purity import is_pure
from graphpass.ops.quantization import borders_quantization
from graphpass.ops.standard import standard_op
from graphpass.passes.base import Context, Pass
from graphpass.passes.carried import HALF, run_in_float32
from graphpass.passes.weights import stored_weight, weight_reader
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import static_size

_SINGLE = ir.DataType.FLOAT
_PRODUCTS = frozenset({"Gemm", "MatMul"})
_CONTINUOUS = frozenset(
    """
    Abs Add Clip Div Erf Exp Gelu Gemm HardSigmoid HardSwish LayerNormalization LeakyRelu LogSoftmax
    MatMul Max Min Mul Neg Pow RMSNormalization ReduceMean ReduceSum Relu Sigmoid Softmax Sqrt Sub
    Sum Tanh Where
    """.split()
)
"""An op that jumps, such as a comparison, could tell a rounded operand from one that is not."""


@dataclass(frozen=True)
class WidenFloat16(Pass):
    """Compute float16 in float32 wherever onnxruntime does, and in the smooth ops after that."""

    def alternatives(self) -> list[None]:
        return [None]

    def run(self, context: Context) -> None:
        for scope in context.scopes():
            if scope.opset >= versions.INTEGER_CONSTANTS:
                context.count("ops widened", _Widener(scope, context.facts).run())
        if context.counts:
            context.mark_carried()


class _Widener:
    def __init__(self, scope: Scope, facts: Facts) -> None:
        self._scope, self._facts = scope, facts
        self._carried = run_in_float32(scope, facts)
        self._computed: dict[ir.Value, ir.Value] = {}
        """This has the result in float32 behind each result of a widened op."""
        self._unrounded: dict[ir.Value, ir.Value] = {}
        """This has what onnxruntime would give a carried node in the place of a value."""
        self._converted: dict[ir.Value, ir.Value] = {}

    def run(self) -> int:
        widened = 0
        for node in list(self._scope.graph) if self._carried else ():
            if standard_op(node) in CASTS:
                self._see_through(node)
            elif standard_op(node) in ("Shape", "Size") and node.inputs[0] in self._computed:
                node.replace_input_with(0, self._computed[operand(node, 0)])
            elif (node in self._carried or self._gains(node)) and self._can_widen(node):
                self._widen(node)
                widened += 1
        remove_orphans([*self._computed, *self._unrounded, *self._converted], is_pure)
        return widened

    def _see_through(self, cast: ir.Node) -> None:
        """onnxruntime merges a cast with those that it puts around a carried node."""
        source, result = operand(cast, 0), cast.outputs[0]
        to = self._facts[result].dtype
        # Two of the model's own casts in a row do round.
        is_carried = source in self._unrounded and source in self._computed
        if is_carried or (source in self._computed and to in (HALF, _SINGLE)):
            cast.replace_input_with(0, self._computed[source])
            if to == HALF:
                self._computed[result] = self._computed[source]
        if to == HALF and (source in self._unrounded or self._facts[source].dtype != HALF):
            self._unrounded[result] = self._unrounded.get(source, source)

    def _gains(self, node: ir.Node) -> bool:
        """Tell whether to widen an op that onnxruntime would have run in float16."""
        op_type = standard_op(node)
        computed = [v in self._computed for v in operands(node) if self._facts[v].dtype == HALF]
        if op_type in MOVING:  # A cache that a Concat extends stays in float16.
            return any(computed) and all(computed)
        return op_type in _CONTINUOUS and any(computed)

    def _can_widen(self, node: ir.Node) -> bool:
        """onnxruntime still carries a node that is left, as it drops the casts beside it."""
        values = [*operands(node), *filter(is_used, node.outputs)]
        return (
            all(self._facts[value].dtype is not None for value in values)
            and not any(each.is_ref() or each.name == "dtype" for each in node.attributes.values())
            and not borders_quantization(node)
        )

    def _widen(self, node: ir.Node) -> None:
        builder = Builder(self._scope, before=node)
        inputs = [value and self._wide(builder, node, value) for value in node.inputs]
        results = []
        for old, wide in zip(node.outputs, builder.like(node, inputs).outputs, strict=True):
            fact = self._facts[old]
            if not old.name:
                wide.name = ""
            if fact.dtype != HALF or not old.name:
                results.append(wide)
                continue
            results.append(builder.op("Cast", wide, to=HALF))
            self._computed[results[-1]] = wide
            if node in self._carried:
                self._unrounded[results[-1]] = wide
        replace_node(self._scope, node, results)

    def _wide(self, builder: Builder, reader: ir.Node, value: ir.Value) -> ir.Value:
        if self._facts[value].dtype != HALF:
            return value
        if reader in self._carried and value in self._unrounded:
            return self._as_single(builder, reader, self._unrounded[value])
        if value in self._computed and reader.op_type in _CONTINUOUS | MOVING:
            return self._computed[value]
        return self._as_single(builder, reader, value)

    def _as_single(self, builder: Builder, reader: ir.Node, value: ir.Value) -> ir.Value:
        fact = self._facts[value]
        if fact.dtype == _SINGLE:
            return value
        if value not in self._converted:
            size = static_size(fact.shape) if stored_weight(value) is not None else None
            gets_packed = (
                reader.op_type in _PRODUCTS and value is reader.inputs[1] and fact.rank == 2
            )
            if size is not None and (gets_packed or size < LARGE_BYTES):
                read = weight_reader(value)
                shape = [static_size((d,)) or 0 for d in fact.shape or ()]
                tensor = derived_tensor(lambda: read().astype(np.float32), _SINGLE, shape)
                self._converted[value] = builder.constant(tensor)
            else:
                self._converted[value] = builder.op("Cast", value, to=_SINGLE)
        return self._converted[value]
