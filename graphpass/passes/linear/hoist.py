"""This pass is loop-invariant code motion, and batches a loop's input projections."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.edit import remove_nodes
from graphpass.graph.layers import layers_of, set_layers
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_used, operand, operands, optional_operand
from graphpass.ops import pointwise, versions
from graphpass.ops.purity import is_rewritable
from graphpass.ops.quantization import borders_quantization, is_dequantized
from graphpass.ops.standard import attribute, produced_by, standard_op
from graphpass.passes.base import Context, Pass
from graphpass.passes.rewrite import replace_and_prune
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Dim, is_positive, padded

_NEVER_FAILS = pointwise.UNARY | {"Constant", "Shape", "Size", "Transpose"}
_FAILS_ON_SHAPES = frozenset({"Add", "Sub", "Mul", "Min", "Max", "Where"}) | pointwise.PREDICATES


@dataclass(frozen=True)
class Hoist(Pass):
    """Move out of a Loop or Scan what no iteration changes, and the matmuls of its input rows.

    Before:  Loop { r = Gather(x, i); p = MatMul(r, w); ... }
    After:   m = MatMul(x, w); Loop { p = Gather(m, i); ... }
    """

    def run(self, context: Context) -> None:
        # Inner loops go first, so that work can move through several.
        for scope in reversed(list(context.scopes())):
            for loop in list(scope.graph):
                if (
                    standard_op(loop) in ("Loop", "Scan")
                    and scope.opset >= versions.SCAN_WITHOUT_BATCH
                ):
                    hoister = _Hoister(scope, loop, context.facts)
                    context.count("invariant nodes hoisted", hoister.invariants())
                    context.count("matmuls hoisted", hoister.matmuls())


class _Hoister:
    def __init__(self, scope: Scope, loop: ir.Node, facts: Facts) -> None:
        self._scope, self._loop, self._facts = scope, loop, facts
        self._body: ir.Graph = attribute(loop, "body")
        self._outside = Builder(scope, before=loop)

    def invariants(self) -> int:
        """A loop that never runs must not fail, so only what cannot may move out of one."""
        trips = self._trips()
        always_runs = trips is not None and is_positive(trips)
        moved = 0
        for node in self._body:
            if (
                is_rewritable(node)
                and not borders_quantization(node)
                and all(map(self._is_invariant, operands(node)))
                and not any(value.is_graph_output() for value in node.outputs)
                and (always_runs or self._cannot_fail(node))
            ):
                self._lift_weights(node)
                self._body.remove(node)
                self._scope.graph.insert_before(self._loop, node)
                layers, node.name = layers_of(node), self._scope.names.fresh(node.op_type)
                set_layers(node, layers)
                moved += 1
        return moved

    def matmuls(self) -> int:
        hoist = self._from_loop if self._loop.op_type == "Loop" else self._from_scan
        return sum(hoist(node) for node in list(self._body) if self._is_projection(node))

    def _is_invariant(self, value: ir.Value) -> bool:
        is_weight = (
            value.is_initializer() and not value.is_graph_input() and not value.is_graph_output()
        )
        return value.graph is not self._body or is_weight

    def _lift_weights(self, node: ir.Node) -> None:
        for value in operands(node):
            if value.graph is self._body and value.is_initializer():
                del self._body.initializers[value.name or ""]
                assert value.const_value is not None
                value.replace_all_uses_with(self._outside.constant(value.const_value))

    def _trips(self) -> Dim | None:
        """Return how often a Loop runs, if its condition is proven never to end it."""
        count, condition = (optional_operand(self._loop, index) for index in (0, 1))
        if self._loop.op_type != "Loop" or count is None or len(self._body.inputs) < 2:
            return None
        passed_on = self._body.outputs[0]
        while (identity := produced_by(passed_on, "Identity")) is not None:
            passed_on = operand(identity, 0)
        goes_on = passed_on is self._body.inputs[1] or self._facts[passed_on].ints == [1]
        starts = condition is None or self._facts[condition].ints == [1]
        return (self._facts[count].contents or (None,))[0] if starts and goes_on else None

    def _cannot_fail(self, node: ir.Node) -> bool:
        shapes = [shape for v in operands(node) if (shape := self._facts[v].shape) is not None]
        if len(shapes) < len(operands(node)):
            return False
        if node.op_type == "MatMul":
            return len(shapes[1]) == 2 and shapes[0][-1:] == shapes[1][:1]
        if node.op_type in _FAILS_ON_SHAPES:
            axes = zip(*(padded(shape, max(map(len, shapes))) for shape in shapes), strict=True)
            return all(len(set(sizes) - {1}) <= 1 for sizes in axes)
        return node.op_type in _NEVER_FAILS

    def _is_projection(self, node: ir.Node) -> bool:
        if standard_op(node) != "MatMul" or not self._is_invariant(operand(node, 1)):
            return False
        if borders_quantization(node) or not is_rewritable(node):
            return False
        return self._cannot_fail(node) and is_used(node.outputs[0])

    def _from_loop(self, matmul: ir.Node) -> bool:
        """x[i] @ w is (x @ w)[i], where i visits every row."""
        gather = produced_by(matmul.inputs[0], "Gather")
        if gather is None or gather.inputs[1] is not self._body.inputs[0]:
            return False
        rows, index = operands(gather)
        shape, axis = self._facts[rows].shape, attribute(gather, "axis", 0)
        if rows.graph is self._body or shape is None or not 0 <= axis < len(shape) - 1:
            return False
        if self._trips() != shape[axis] or is_dequantized(rows):
            return False
        self._lift_weights(matmul)
        product = self._outside.op("MatMul", rows, matmul.inputs[1])
        inner = self._scope.around(matmul)
        picked = Builder(inner, before=matmul).like(gather, [product, index])
        replace_and_prune(inner, matmul, picked.outputs)
        return True

    def _from_scan(self, matmul: ir.Node) -> bool:
        """The product of the whole input becomes one more input to scan."""
        loop, body, row = self._loop, self._body, operand(matmul, 0)
        count = attribute(loop, "num_scan_inputs")
        scanned = list(body.inputs)[-count:]
        if (
            row not in scanned
            or len(body.inputs) != len(loop.inputs)
            or matmul.outputs[0].is_graph_output()
        ):
            return False
        index, fact = scanned.index(row), self._facts[matmul.outputs[0]]
        whole = operand(loop, len(loop.inputs) - count + index)
        axis = (attribute(loop, "scan_input_axes") or [0] * count)[index]
        if is_dequantized(whole):
            return False
        if fact.dtype is None or not 0 <= axis < (self._facts[whole].rank or 0) - 1:
            return False
        self._lift_weights(matmul)
        loop.resize_inputs(len(loop.inputs) + 1)
        loop.replace_input_with(
            len(loop.inputs) - 1, self._outside.op("MatMul", whole, matmul.inputs[1])
        )
        loop.attributes["num_scan_inputs"] = ir.AttrInt64("num_scan_inputs", count + 1)
        for name in ("scan_input_axes", "scan_input_directions"):
            if settings := attribute(loop, name):
                loop.attributes[name] = ir.AttrInt64s(name, [*settings, settings[index]])
        projected = ir.Value(
            name=self._scope.names.fresh("projected"), type=ir.TensorType(fact.dtype)
        )
        body.inputs.append(projected)
        self._facts.assume(projected, fact)
        matmul.outputs[0].replace_all_uses_with(projected)
        remove_nodes(body, [matmul])
        return True
