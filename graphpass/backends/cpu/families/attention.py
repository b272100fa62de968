"""The attention pass."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.backends.cpu.packing import OPSET_SINCE
from graphpass.graph.constants import constant_scalar
from graphpass.graph.order import sort_nodes
from graphpass.graph.outline import outline
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, operands, sole_user, users
from graphpass.kernels.formulas import FORMULAS
from graphpass.kernels.products import PRODUCT, Attention
from graphpass.kernels.rows import row_axes
from graphpass.kernels.support import embedded_constant, why_unsupported
from graphpass.kernels.terms import UnsupportedError
from graphpass.ops.standard import attribute, produced_by, standard_op
from graphpass.passes.base import Context, Pass
from graphpass.passes.weights import stored_weight
from graphpass.shapes.analysis import Facts

_MAX_SCORE_OPS = 16


@dataclass(frozen=True)
class FuseAttention(Pass):
    """Make one group of softmax(f(query @ key)) @ value, which never writes the scores whole."""

    def alternatives(self) -> list[None]:
        return [None]

    def run(self, context: Context) -> None:
        for scope in context.scopes():
            if scope.opset >= OPSET_SINCE and context.target.has_kernels:
                self._fuse(context, scope)

    def _fuse(self, context: Context, scope: Scope) -> None:
        position = {node: index for index, node in enumerate(scope.graph)}
        softmaxes = [node for node in position if standard_op(node) == "Softmax"]
        for softmax in softmaxes:
            match = _Match(softmax, context.facts, scope.opset)
            try:
                product = match.product()
            except UnsupportedError as error:
                context.remark(softmax, f"it is no attention that a kernel takes: {error}")
                continue
            region = sorted(match.nodes, key=position.__getitem__)
            embedded = {
                (node, index): embedded_constant(node, index, context.facts)
                for node in region
                for index in range(len(node.inputs))
            }
            call = outline(context.model, scope, region, embedded, stem="attention")
            context.model.functions[call.op_identifier()].meta[PRODUCT] = product
            context.count("attentions")
        if softmaxes:
            sort_nodes(scope.graph)


class _Match:
    """Grows from a Softmax. Every inner value has one reader, so no path leaves and returns."""

    def __init__(self, softmax: ir.Node, facts: Facts, opset: int) -> None:
        self._softmax, self._facts, self._opset = softmax, facts, opset
        self.nodes = [softmax]
        self._scale = 1.0

    def product(self) -> Attention:
        softmax = self._softmax
        if reason := why_unsupported(softmax, self._facts, self._opset):
            raise UnsupportedError(reason)
        if row_axes(softmax, self._facts[softmax.outputs[0]].rank, self._opset) != 1:
            raise UnsupportedError("it is not over the last axis")
        chain = self._back_to_product(operand(softmax, 0), _MAX_SCORE_OPS)
        if chain is None:
            raise UnsupportedError("its scores are not those of one matmul, or are read elsewhere")
        weights, zeroes_nan = self._past_nan_guard(softmax.outputs[0])
        mixing = sole_user(weights)
        if mixing is None or not self._is_product(mixing) or mixing.inputs[0] is not weights:
            raise UnsupportedError("its result goes elsewhere than into one matmul")
        self.nodes += [*chain, mixing]
        orders = [self._absorb_operand(value, may_scale=True) for value in operands(chain[0])]
        orders.append(self._absorb_operand(operand(mixing, 1), may_scale=False))
        orders.append(self._absorb_result(mixing.outputs[0]))
        return Attention(tuple(orders), zeroes_nan, self._scale)

    def _is_product(self, node: ir.Node) -> bool:
        return standard_op(node) == "MatMul" and all(
            (self._facts[value].rank or 0) >= 2
            and self._facts[value].dtype == ir.DataType.FLOAT
            and stored_weight(value) is None
            and produced_by(value, "DequantizeLinear") is None
            for value in operands(node)
        )

    def _back_to_product(self, scores: ir.Value, budget: int) -> list[ir.Node] | None:
        """The matmul, and the pointwise ops that lead from it to the scores."""
        node = scores.producer()
        if node is None or sole_user(scores) is None or not budget:
            return None
        if self._is_product(node):
            return [node]
        if standard_op(node) in FORMULAS and not why_unsupported(node, self._facts, self._opset):
            for value in operands(node):
                if (chain := self._back_to_product(value, budget - 1)) is not None:
                    return [*chain, node]
        return None

    def _past_nan_guard(self, weights: ir.Value) -> tuple[ir.Value, bool]:
        """Exporters write Where(IsNaN(w), 0, w) for rows that are masked entirely."""
        readers = {standard_op(node): node for node in users(weights)}
        test, choice = readers.get("IsNaN"), readers.get("Where")
        if test is None or choice is None or len(weights.uses()) != 2 or weights.is_graph_output():
            return weights, False
        fill = embedded_constant(choice, 1, self._facts)
        is_guard = sole_user(test.outputs[0]) is choice and choice.inputs[0] is test.outputs[0]
        if not is_guard or fill is None or fill != 0 or choice.graph is not weights.graph:
            return weights, False
        self.nodes += [test, choice]
        return choice.outputs[0], True

    def _absorb_operand(self, value: ir.Value, may_scale: bool) -> tuple[int, ...]:
        """Take the transposes and constant factors before a product. Return their joint order."""
        order = identity = tuple(range(self._facts[value].rank or 0))
        while (node := value.producer()) is not None and sole_user(value):
            sources = [source for source in operands(node) if constant_scalar(source) is None]
            if len(sources) != 1 or self._facts[sources[0]].rank != len(order):
                break
            if (inner := self._order_of(node)) is not None:
                order = tuple(inner[axis] for axis in order)
            elif may_scale and (factor := self._factor_of(node, sources[0])) is not None:
                self._scale *= factor
            else:
                break
            self.nodes.append(node)
            value = sources[0]
        return () if order == identity else order

    def _absorb_result(self, result: ir.Value) -> tuple[int, ...]:
        reader = sole_user(result)
        if reader is None or (order := self._order_of(reader)) is None:
            return ()
        self.nodes.append(reader)
        return order

    def _factor_of(self, node: ir.Node, source: ir.Value) -> float | None:
        is_factor = node.op_type == "Mul" or (node.op_type == "Div" and node.inputs[0] is source)
        if standard_op(node) is None or not is_factor:
            return None
        constant = embedded_constant(node, int(node.inputs[0] is source), self._facts)
        if constant is None or constant == 0:
            return None
        factor = float(constant) if node.op_type == "Mul" else 1 / float(constant)
        # Moving a factor keeps the product's value unless something overflows or vanishes.
        return factor if 1e-4 < abs(factor * self._scale) < 1e4 else None

    def _order_of(self, node: ir.Node) -> tuple[int, ...] | None:
        rank = self._facts[node.outputs[0]].rank
        if standard_op(node) != "Transpose" or rank is None:
            return None
        return tuple(attribute(node, "perm", range(rank)[::-1]))
