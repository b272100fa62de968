"""The attention family computes softmax(f(query @ key)) @ value, for any pointwise f.

The attention pass moves the ops into a group, with the transposes and scales around them:

    products = MatMul (query, key)
    scores = Add (products, mask)
    weights = Softmax (scores)
    y = MatMul (weights, value)    ->    y = graphpass.attention_0 (query, key, mask, value)
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphpass.backends.cpu.families.shared_heads import gather_shared_heads, repeats_of
from graphpass.backends.cpu.family import AnchorPass
from graphpass.backends.cpu.formats import ProductFormat, needs_of, take_format
from graphpass.backends.cpu.isa import Needs
from graphpass.graph.constants import constant_array, constant_scalar
from graphpass.graph.order import sort_nodes
from graphpass.graph.outline import outline
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, operands, sole_user, users
from graphpass.kernels.anchor import ANCHOR, Anchor
from graphpass.kernels.formulas import FORMULAS
from graphpass.kernels.loop import MAX_RANK, Kernel
from graphpass.kernels.lowering import Lowering
from graphpass.kernels.rows import row_axes
from graphpass.kernels.support import embedded_constant, why_unsupported
from graphpass.kernels.types import UnsupportedError
from graphpass.ops.standard import attribute, produced_by, standard_op
from graphpass.passes.base import Context
from graphpass.passes.rewrite import single_use_producer
from graphpass.passes.weights import stored_weight
from graphpass.shapes.analysis import Facts
from graphpass.shapes.fact import Fact

_MAX_SCORE_OPS = 16


@dataclass(frozen=True, kw_only=True)
class Attention(Anchor):
    """Its operands are a query, a key and a value. The kernel's generated half is f."""

    family = "attention"
    takes_epilogue = False

    orders: tuple[tuple[int, ...], ...]
    """The three, and the result, are transposed so. The order is empty for one that is not."""
    zeroes_nan: bool
    """Whether a row of weights that is NaN becomes 0."""
    scale: float
    """It is the product of the constant factors of the query, the key and plain scores."""
    has_score_ops: bool
    """Whether f does anything."""
    repeats: int = 1
    """This many heads in a row share each head of the key and the value."""
    format: ProductFormat | None = None

    def needed_features(self) -> Needs:
        return needs_of(self.format)

    @property
    def variant(self) -> str:
        return "scored" if self.has_score_ops else "plain"

    def parameters(self) -> dict[str, object]:
        return super().parameters() | {"orders": tuple(list(order) for order in self.orders)}

    def lower(self, body: ir.Graph, facts: Mapping[ir.Value, Fact]) -> Kernel:
        nodes = list(body)
        first, second = (node for node in nodes if node.op_type == "MatMul")
        (softmax,) = (node for node in nodes if node.op_type == "Softmax")
        paths = [_path_from_input(value) for value in (*operands(first), operand(second, 1))]
        lowering = Lowering(body, facts)
        sources, scores = [source for source, _ in paths], operand(softmax, 0)
        if not self.has_score_ops:  # Any factors of the products are in the scale.
            lowering.add_anchor(self, sources, scores)
            return lowering.kernel([scores])
        lowering.add_anchor(self, sources, first.outputs[0])
        on_paths = {node for _, path in paths for node in path}
        for node in nodes[nodes.index(first) + 1 : nodes.index(softmax)]:
            if node not in on_paths:
                lowering.add(node)
        return lowering.kernel([scores])


def _path_from_input(value: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    """Return the input behind a value, and the ops between the two that the anchor does."""
    path = []
    while (node := value.producer()) is not None:
        path.append(node)
        value = next(source for source in operands(node) if constant_scalar(source) is None)
    return value, path


@dataclass(frozen=True)
class FuseAttention(AnchorPass):
    """Make one group of softmax(f(query @ key)) @ value, which never writes the scores whole."""

    def run_on(self, context: Context, scope: Scope) -> None:
        softmaxes = [node for node in scope.graph if standard_op(node) == "Softmax"]
        if softmaxes:
            context.count("copies of heads gathered", gather_shared_heads(scope, context.facts))
        position = {node: index for index, node in enumerate(scope.graph)}
        for softmax in softmaxes:
            match = _Match(softmax, context.facts, scope.opset)
            try:
                anchor = match.anchor()
            except UnsupportedError as error:
                context.remark(softmax, f"it is no attention that a kernel takes: {error}")
                continue
            region = sorted(match.nodes, key=position.__getitem__)
            embedded = {
                (node, index): embedded_constant(node, index, context.facts)
                for node in region
                for index in range(len(node.inputs))
            }
            embedded |= {
                (n, 1): constant_array(n.inputs[1]) for n in region if n.op_type == "Gather"
            }
            anchor = replace(anchor, format=take_format(softmax, weights_right=False))
            call = outline(context.model, scope, region, embedded, stem="attention")
            ANCHOR.set(context.model.functions[call.op_identifier()], anchor)
            context.count("attentions")
        if softmaxes:
            sort_nodes(scope.graph)


def attention_nodes(softmax: ir.Node, facts: Facts, opset: int) -> list[ir.Node]:
    """Return the nodes of the attention around a Softmax in any order, if a kernel takes it."""
    match = _Match(softmax, facts, opset)
    try:
        match.anchor()
    except UnsupportedError:
        return []
    return match.nodes


class _Match:
    """It grows from a Softmax. Each inner value has one reader, so no path leaves and returns."""

    def __init__(self, softmax: ir.Node, facts: Facts, opset: int) -> None:
        self._softmax, self._facts, self._opset = softmax, facts, opset
        self.nodes = [softmax]
        self._scale = 1.0
        self._sources: list[ir.Value] = []
        """These are the query, the key and the value, before the ops that were absorbed."""

    def anchor(self) -> Attention:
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
        repeats = self._absorb_repeats(self._sources[1:], orders[1:])
        orders.append(self._absorb_result(mixing.outputs[0]))
        is_plain = len(chain) == 1 or self._absorb_factor(chain)
        return Attention(
            orders=tuple(orders),
            zeroes_nan=zeroes_nan,
            scale=self._scale,
            has_score_ops=not is_plain,
            repeats=repeats,
        )

    def _is_product(self, node: ir.Node) -> bool:
        return standard_op(node) == "MatMul" and all(
            2 <= (self._facts[value].rank or 0) <= MAX_RANK
            and self._facts[value].dtype == ir.DataType.FLOAT
            and stored_weight(value) is None
            and produced_by(value, "DequantizeLinear") is None
            for value in operands(node)
        )

    def _back_to_product(self, scores: ir.Value, budget: int) -> list[ir.Node] | None:
        """Return the matmul, and the pointwise ops that lead from it to the scores."""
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
        self._sources.append(value)
        return () if order == identity else order

    def _absorb_repeats(self, sources: list[ir.Value], orders: list[tuple[int, ...]]) -> int:
        """Take the Gathers that repeat the heads of the key and the value, if both do alike."""
        gathers = [node for value in sources if (node := single_use_producer(value, "Gather"))]
        counts = {repeats_of(gather, self._facts) for gather in gathers}
        keeps_heads = all(not order or order[1] == 1 for order in orders)
        is_rank_4 = all(
            self._facts[n.outputs[0]].rank == 4 for n in self.nodes if n.op_type == "MatMul"
        )
        if len(set(gathers)) != 2 or len(counts) != 1 or not keeps_heads or not is_rank_4:
            return 1
        if (repeats := counts.pop() or 1) > 1:
            self.nodes += gathers
        return repeats

    def _absorb_factor(self, chain: list[ir.Node]) -> bool:
        """If all that follows the product is a constant factor, take that into the scale."""
        factor = self._factor_of(chain[1], chain[0].outputs[0]) if len(chain) == 2 else None
        if factor is None:
            return False
        self._scale *= factor
        return True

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
        other = 1 if node.inputs[0] is source else 0
        constant = embedded_constant(node, other, self._facts)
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
