"""An attention is softmax(f(query @ key)) @ value, for any pointwise f.

Exporters spell it out in many ways. This module finds its parts, for every pass that needs them.
Each inner value has one reader, so no path leaves an attention and returns to it.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.constants import constant_scalar
from graphpass.graph.walk import is_read_only_by, operand, operands, sole_user, users
from graphpass.kernels.loop import MAX_RANK
from graphpass.kernels.support import why_unsupported
from graphpass.ops.axes import POINTWISE, last_axes, permutation
from graphpass.ops.standard import produced_by, standard_op
from graphpass.passes.patterns import NoMatchError, Number, Op, Pattern
from graphpass.passes.rewrite import single_use_producer
from graphpass.passes.shared_heads import repeats_of
from graphpass.passes.weights import stored_weight
from graphpass.shapes.analysis import Facts

_MAX_SCORE_OPS = 16

_X, _FACTOR = Pattern(), Number()
_SCALED = _X * _FACTOR | _X / _FACTOR
_NAN_GUARD = Op("Where", Op("IsNaN", _X), 0, _X)
"""Exporters write this for the rows that a mask hides entirely."""


@dataclass(frozen=True)
class Border:
    """A tensor that an attention reads or gives."""

    tensor: ir.Value
    order: tuple[int, ...]
    """The transpose between the tensor and its product. It is empty if there is none."""


@dataclass(frozen=True)
class Attention:
    query: Border
    key: Border
    value: Border
    result: Border
    scale: float
    """The product of the constant factors of the query and the key, and of f if that is one."""
    score_ops: tuple[ir.Node, ...]
    """The ops of f in order, unless the scale stands for them."""
    masks: tuple[ir.Value, ...]
    """All that f reads beside the scores and constant scalars."""
    bias: ir.Value | None
    """What the last op of f adds to the scores, if it is an Add."""
    zeroes_nan: bool
    """Whether a row of weights that is NaN becomes 0."""
    repeats: int
    """This many heads of the query in a row share each head of the key and the value."""
    nodes: tuple[ir.Node, ...]
    """All nodes between the borders, in any order."""


def find_attention(
    softmax: ir.Node, facts: Facts, opset: int, for_kernel: bool = False
) -> Attention:
    """Return the attention around a Softmax, or raise a `NoMatchError` that says why not.

    `for_kernel` allows only float32 products, and only ops that the kernel IR can express.
    """
    return _Search(facts, opset, for_kernel).around(softmax)


def attention_nodes(softmax: ir.Node, facts: Facts, opset: int) -> list[ir.Node]:
    """Return the nodes of the attention around a Softmax in any order, if a kernel takes it."""
    try:
        return list(find_attention(softmax, facts, opset, for_kernel=True).nodes)
    except NoMatchError:
        return []


class _Search:
    """A search grows outwards from the Softmax, and gathers nodes and factors as it goes."""

    def __init__(self, facts: Facts, opset: int, for_kernel: bool) -> None:
        self._facts, self._opset, self._for_kernel = facts, opset, for_kernel
        self._nodes: list[ir.Node] = []
        self._scale = 1.0

    def around(self, softmax: ir.Node) -> Attention:
        if reason := self._obstacle(softmax):
            raise NoMatchError(reason)
        if last_axes(softmax, self._rank(softmax.outputs[0]), self._opset) != 1:
            raise NoMatchError("it is not known to be over the last axis alone")
        scores = operand(softmax, 0)
        if (chain := self._back_to_product(scores, _MAX_SCORE_OPS)) is None:
            raise NoMatchError(f"{scores.name} comes from no matmul, or is read elsewhere too")
        product, *score_ops = chain
        weights = self._past_nan_guard(softmax)
        mixing = sole_user(weights)
        if mixing is None or not self._is_product(mixing) or mixing.inputs[0] is not weights:
            raise NoMatchError(f"{weights.name} goes elsewhere than into one matmul")
        self._nodes += [*chain, softmax, mixing]

        query, key = (self._before(value, may_scale=True) for value in operands(product))
        value = self._before(operand(mixing, 1), may_scale=False)
        key, value, repeats = self._before_repeats(key, value, product, mixing)
        result = self._after(mixing.outputs[0])
        if len(score_ops) == 1 and self._takes_factor(scores, product.outputs[0]):
            score_ops = []
        others = [(n, v) for n in score_ops for v in operands(n) if v.producer() not in chain]
        return Attention(
            query,
            key,
            value,
            result,
            scale=self._scale,
            score_ops=tuple(score_ops),
            masks=tuple(v for _, v in others if constant_scalar(v) is None),
            bias=next((v for node, v in others if node is produced_by(scores, "Add")), None),
            zeroes_nan=weights is not softmax.outputs[0],
            repeats=repeats,
            nodes=tuple(self._nodes),
        )

    def _rank(self, value: ir.Value) -> int:
        return self._facts[value].rank or 0

    def _obstacle(self, node: ir.Node) -> str | None:
        return why_unsupported(node, self._facts, self._opset) if self._for_kernel else None

    def _is_product(self, node: ir.Node) -> bool:
        return standard_op(node) == "MatMul" and all(map(self._is_activation, operands(node)))

    def _is_activation(self, value: ir.Value) -> bool:
        dtype, rank = self._facts[value].dtype, self._rank(value)
        if self._for_kernel and (dtype != ir.DataType.FLOAT or rank > MAX_RANK):
            return False
        is_matrix = rank >= 2 and dtype is not None and dtype.is_floating_point()
        return is_matrix and not stored_weight(value) and not produced_by(value, "DequantizeLinear")

    def _back_to_product(self, scores: ir.Value, budget: int) -> list[ir.Node] | None:
        """Return the matmul, and the pointwise ops that lead from it to the scores."""
        node = scores.producer()
        if node is None or sole_user(scores) is None or not budget:
            return None
        if self._is_product(node):
            return [node]
        if standard_op(node) in POINTWISE and not self._obstacle(node):
            for value in operands(node):
                if (chain := self._back_to_product(value, budget - 1)) is not None:
                    return [*chain, node]
        return None

    def _past_nan_guard(self, softmax: ir.Node) -> ir.Value:
        weights = softmax.outputs[0]
        for reader in users(weights):
            if reader.op_type == "Where" and reader.graph is softmax.graph:
                guard = _NAN_GUARD.require(reader.outputs[0], self._rank(weights))
                if is_read_only_by(softmax, guard.nodes):
                    self._nodes += guard.nodes
                    return reader.outputs[0]
        return weights

    def _before(self, value: ir.Value, may_scale: bool) -> Border:
        """Take the transposes and constant factors before a product."""
        order = identity = tuple(range(self._rank(value)))
        while (node := value.producer()) is not None and sole_user(value):
            sources = [source for source in operands(node) if constant_scalar(source) is None]
            if len(sources) != 1 or self._rank(sources[0]) != len(order):
                break
            if (inner := permutation(node, len(order))) is not None:
                order = tuple(inner[axis] for axis in order)
            elif not may_scale or not self._takes_factor(value, sources[0]):
                break
            self._nodes.append(node)
            value = sources[0]
        return Border(value, () if order == identity else order)

    def _before_repeats(
        self, key: Border, value: Border, *products: ir.Node
    ) -> tuple[Border, Border, int]:
        """Take the Gathers that repeat the heads of the key and the value, if both do alike."""
        gathers = [n for b in (key, value) if (n := single_use_producer(b.tensor, "Gather"))]
        counts = [repeats_of(gather, self._facts) for gather in gathers]
        keeps_heads = all(not border.order or border.order[1] == 1 for border in (key, value))
        is_rank_4 = all(self._rank(product.outputs[0]) == 4 for product in products)
        if len(counts) < 2 or not 1 < counts[0] == counts[1] or not keeps_heads or not is_rank_4:
            return key, value, 1
        self._nodes += gathers
        keys, values = (operand(gather, 0) for gather in gathers)
        return Border(keys, key.order), Border(values, value.order), counts[0]

    def _after(self, result: ir.Value) -> Border:
        reader = sole_user(result)
        if reader is None or not (order := permutation(reader, self._rank(result))):
            return Border(result, ())
        # The kernel would scatter each row an element at a time, which is slower than a Transpose.
        if self._for_kernel and order[-1] != len(order) - 1:
            return Border(result, ())
        self._nodes.append(reader)
        return Border(reader.outputs[0], order)

    def _takes_factor(self, scaled: ir.Value, source: ir.Value) -> bool:
        """If one value is the other times a constant, take that into the scale."""
        match = _SCALED.match(scaled, self._rank(source))
        if match is None or not (number := match.number(_FACTOR)):
            return False
        scale = self._scale * (number if match.node(_SCALED).op_type == "Mul" else 1 / number)
        # Moving a factor keeps the product's value unless something overflows or vanishes.
        if not 1e-4 < abs(scale) < 1e4:
            return False
        self._scale = scale
        return True
