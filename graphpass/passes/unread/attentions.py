"""Each form of an attention under a mask is described alike, so that padding can be dropped."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from graphpass.graph.constants import constant_array, constant_scalar, constant_tensor
from graphpass.graph.walk import (
    dependencies,
    is_used,
    operand,
    operands,
    optional_operand,
    reachable,
)
from graphpass.ops.contrib import contrib_op
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.attention import Attention, Border, find_attention
from graphpass.passes.patterns import NoMatchError
from graphpass.passes.unread.bounds import Bounds
from graphpass.passes.unread.emitter import Emitter
from graphpass.shapes import dims
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Shape

Early: TypeAlias = Callable[[ir.Value], ir.Value]
"""Gives a value before any packed one is computed."""

_NOT_STEEPER = frozenset({"Add", "Clip", "Identity", "Max", "Min", "Neg", "Sub", "Tanh", "Where"})
"""None of these ops moves two scores further apart."""


class Roles(NamedTuple):
    """The dims of a value that hold the batch, the queries and the keys, where it has them."""

    batch: int | None
    query: int | None = None
    key: int | None = None


class MaskedAttention(abc.ABC):
    """The scores are [batch, ..., queries, keys], and their first dim may hold the heads too."""

    nodes: Sequence[ir.Node]
    scores: Shape
    masks: Sequence[ir.Value]
    zeroes_nan = False
    pairs_tokens = False
    """Whether the queries have to be the same tokens as the keys."""
    own_fill = 0.0
    """What the op itself adds to a hidden score."""

    def __init__(
        self, node: ir.Node, facts: Facts, tokens: Sequence[ir.Value], result: ir.Value
    ) -> None:
        self.node, self.facts, self.result = node, facts, result
        self.query, self.key, self.value = tokens
        self.roles: dict[ir.Value, Roles] = {}

    @abc.abstractmethod
    def bias(self, emitter: Emitter, early: Early) -> ir.Value:
        """Build the scores that the masks make of products of 0, in the rank of the scores."""

    @abc.abstractmethod
    def score_bound(self, bounds: Bounds) -> float:
        """Bound how far a score lies from that bias."""

    @property
    def score_operands(self) -> Sequence[ir.Value]:
        """Return all that the bias is made of."""
        return self.masks

    def value_bound(self, bounds: Bounds) -> float:
        return bounds.magnitude(self.value)

    def bias_shape(self) -> Shape:
        return dims.padded(dims.broadcast(map(self._shape, self.masks)), len(self.scores))

    def _shape(self, value: ir.Value) -> Shape:
        if (shape := self.facts[value].shape) is None:
            raise NoMatchError(f"the shape of {value.name} is not known")
        return shape

    def _assign(self, value: ir.Value, *indices: int | None) -> None:
        """Give a value its roles, by dims that count from either end. It lacks those of size 1."""
        shape, found = self._shape(value), list[int | None]()
        for index, size in zip(indices, [self.scores[0], *self.scores[-2:]], strict=True):
            if index is None or not -len(shape) <= index < len(shape) or shape[index] == 1:
                found.append(None)
            elif shape[index] == size:
                found.append(index % len(shape))
            else:
                raise NoMatchError(f"{value.name} is not known to have the sizes of the scores")
        if self.roles.setdefault(value, Roles(*found)) != Roles(*found):
            raise NoMatchError(f"it reads {value.name} in two ways")

    def _lifted(self, emitter: Emitter, bias: ir.Value, rank: int) -> ir.Value:
        missing = range(len(self.scores) - rank)
        return emitter.unsqueeze(bias, missing) if missing else bias


class _SpelledOut(MaskedAttention):
    def __init__(self, softmax: ir.Node, found: Attention, facts: Facts) -> None:
        borders = found.query, found.key, found.value
        super().__init__(softmax, facts, [each.tensor for each in borders], found.result.tensor)
        self._found, self.nodes, self.masks = found, found.nodes, found.masks
        self.scores, self.zeroes_nan = self._shape(softmax.outputs[0]), found.zeroes_nan
        rank = len(self.scores)
        if rank < 3 or any(self.facts[border.tensor].rank != rank for border in borders):
            raise NoMatchError("its operands do not each have a batch")
        self._assign(self.query, _dim(found.query, 0), _dim(found.query, -2), None)
        self._assign(self.key, _dim(found.key, 0), None, _dim(found.key, -1))
        self._assign(self.value, _dim(found.value, 0), None, _dim(found.value, -2))
        order = found.result.order or range(rank)
        self._assign(self.result, order.index(0), order.index(rank - 2), None)
        for mask in self.masks:
            self._assign(mask, -rank, -2, -1)

    def bias(self, emitter: Emitter, early: Early) -> ir.Value:
        dtype = self.facts[self.result].dtype or ir.DataType.FLOAT
        zero = scores = emitter.scalar(0, dtype)
        rank = 0
        for node in self._found.score_ops:
            inputs = [
                scores if value.producer() in self.nodes else early(value)
                for value in operands(node)
            ]
            if scores is zero and _is_scaling(node):
                continue
            others = (value for value in operands(node) if value.producer() not in self.nodes)
            rank = max([rank, *(len(self._shape(value)) for value in others)])
            if node.op_type == "Add" and scores is zero:
                scores = inputs[inputs[0] is zero]
            else:
                scores = emitter.again(node, inputs)
        return self._lifted(emitter, scores, rank)

    @property
    def score_operands(self) -> Sequence[ir.Value]:
        values = (value for node in self._found.score_ops for value in operands(node))
        return [value for value in values if value.producer() not in self.nodes]

    def score_bound(self, bounds: Bounds) -> float:
        found, depth = self._found, self._shape(self.query)[_dim(self._found.query, -1)]
        if not isinstance(depth, int):
            return math.inf
        bound = abs(found.scale)
        for border, index in [(found.query, -1), (found.key, -2)]:
            if _dim(border, index) % len(self.scores) == len(self.scores) - 1:
                bound *= bounds.head_norm(border.tensor, depth)
            else:
                bound *= depth**0.5 * bounds.magnitude(border.tensor)
        for node in found.score_ops:
            others = [bounds[v] for v in operands(node) if v.producer() not in self.nodes]
            if node.op_type == "Mul" and others[0]:
                bound *= others[0].magnitude
            elif node.op_type == "Div" and operand(node, 0).producer() in self.nodes:
                bound /= others[0].low if others[0] and others[0].low > 0 else math.nan
            elif node.op_type not in _NOT_STEEPER:
                return math.inf
        return bound


def _is_scaling(node: ir.Node) -> bool:
    """Tell whether a node keeps a score of 0, as a product with a finite number does."""
    factors = operands(node)[1:] if node.op_type == "Div" else operands(node)
    numbers = (constant_scalar(value) for value in factors)
    is_ordinary = any(n is not None and 0 < abs(n.item()) < math.inf for n in numbers)
    return node.op_type in ("Div", "Mul") and is_ordinary


def _dim(border: Border, index: int) -> int:
    return border.order[index] if border.order else index


class _WholeOp(MaskedAttention):
    """An op whose query is [batch, tokens, all heads], or else [batch, heads, tokens, width]."""

    def __init__(self, node: ir.Node, facts: Facts, tokens: Sequence[ir.Value]) -> None:
        super().__init__(node, facts, tokens, node.outputs[0])
        self.nodes = [node]
        if any(map(is_used, node.outputs[1:])):
            raise NoMatchError("it has other results that are read")
        shapes = [self._shape(value) for value in tokens]
        if {len(shape) for shape in shapes} not in ({3}, {4}):
            raise NoMatchError("its operands have other layouts than [batch, ..., tokens, width]")
        self.scores = (shapes[0][0], 1, shapes[0][-2], shapes[1][-2])

    def _refuse_others(self, inputs: int, attributes: str) -> None:
        for name, own in self.node.attributes.items():
            if name not in attributes.split() and own.value:
                raise NoMatchError(f"it has the attribute {name}")
        if any(self.node.inputs[inputs:]):
            raise NoMatchError("it has a cache or a further bias")

    def _assign_tokens(self) -> None:
        self._assign(self.query, 0, -2, None)
        self._assign(self.key, 0, None, -2)
        self._assign(self.value, 0, None, -2)
        self._assign(self.result, 0, -2, None)

    def _product_bound(self, bounds: Bounds, depth: dims.Dim, bias: float = 0) -> float:
        if not isinstance(depth, int):
            return math.inf
        norms = (bounds.head_norm(v, depth) + depth**0.5 * bias for v in (self.query, self.key))
        return self._scale(depth) * math.prod(norms)

    def _scale(self, depth: int) -> float:
        return float(abs(attribute(self.node, "scale", 0.0) or depth**-0.5))


class _OnnxOp(_WholeOp):
    def __init__(self, node: ir.Node, facts: Facts) -> None:
        super().__init__(node, facts, operands(node)[:3])
        self._refuse_others(4, "is_causal kv_num_heads q_num_heads scale")
        self.masks = operands(node)[3:]
        self.pairs_tokens = self._is_causal = bool(attribute(node, "is_causal", 0))
        if self._is_causal and self.scores[-2] != self.scores[-1]:
            raise NoMatchError("it is causal, and may have other queries than keys")
        self._assign_tokens()
        for mask in self.masks:
            self._assign(mask, -4, -2, -1)
            if self.roles[mask].key is None:
                raise NoMatchError("its mask has no entry for each key")
            if facts[mask].dtype == ir.DataType.BOOL:
                self.own_fill = -math.inf

    def bias_shape(self) -> Shape:
        return dims.broadcast([super().bias_shape(), self.scores[-2:] if self._is_causal else ()])

    def bias(self, emitter: Emitter, early: Early) -> ir.Value:
        (mask,), hidden = self.masks, emitter.number(-math.inf)
        bias = early(mask)
        if self.facts[mask].dtype == ir.DataType.BOOL:
            bias = emitter.op("Where", bias, emitter.number(0), hidden)
        bias = self._lifted(emitter, emitter.cast(bias, ir.DataType.FLOAT), len(self._shape(mask)))
        if not self._is_causal:
            return bias
        positions = emitter.positions(self.scores[-1])
        is_later = emitter.op("Less", emitter.unsqueeze(positions, [1]), positions)
        return emitter.op("Add", bias, emitter.op("Where", is_later, hidden, emitter.number(0)))

    def score_bound(self, bounds: Bounds) -> float:
        shape = self._shape(self.query)
        heads = attribute(self.node, "q_num_heads", 1) if len(shape) == 3 else 1
        return self._product_bound(bounds, dims.floor_divide(shape[-1], heads))


class _RuntimeOp(_WholeOp):
    """onnxruntime's own ops take a flag for each key, or the number of keys of each sequence."""

    def __init__(self, node: ir.Node, facts: Facts) -> None:
        self.pairs_tokens = self._projects = node.op_type == "Attention"
        self.own_fill = attribute(node, "mask_filter_value", -10000.0)
        tokens = [node.inputs[0]] * 3 if self._projects else node.inputs[:3]
        if len(tokens) < 3 or not all(tokens):
            raise NoMatchError("its operands are packed")
        super().__init__(node, facts, [value for value in tokens if value])
        place = 3 if self._projects else 4
        self._refuse_others(place + 1, "mask_filter_value num_heads qkv_hidden_sizes scale")
        self._offsets = optional_operand(node, place - 1)
        self.masks = [value for value in node.inputs[place:] if value]
        if self._projects:
            self._assign(self.query, 0, 1, 1)
            self._assign(self.result, 0, 1, None)
        else:
            self._assign_tokens()
        for mask in self.masks:
            if self._shape(mask) not in (self.scores[:1], (self.scores[0], self.scores[-1])):
                raise NoMatchError("its mask has neither a flag for each key nor their number")
            self._assign(mask, 0, None, 1)

    def bias_shape(self) -> Shape:
        return (self.scores[0], 1, 1, self.scores[-1])

    def bias(self, emitter: Emitter, early: Early) -> ir.Value:
        numbers = emitter.cast(early(self.masks[0]), ir.DataType.INT64)
        if len(self._shape(self.masks[0])) == 1:
            positions = emitter.positions(self.scores[-1])
            numbers = emitter.op("Sub", emitter.unsqueeze(numbers, [1]), positions)
        is_seen = emitter.op("Greater", emitter.unsqueeze(numbers, [1, 2]), emitter.ints([0]))
        return emitter.op("Where", is_seen, emitter.number(0), emitter.number(self.own_fill))

    def score_bound(self, bounds: Bounds) -> float:
        node, heads = self.node, attribute(self.node, "num_heads", 1)
        if not self._projects:
            depth = dims.floor_divide(self._shape(self.query)[-1], heads)
            return self._product_bound(bounds, depth, bounds.magnitude(self._offsets))
        width = self._shape(self.result)[-1]
        if not isinstance(width, int) or set(attribute(node, "qkv_hidden_sizes", [])) - {width}:
            return math.inf
        depth = width // heads
        loosely = depth**0.5 * self.value_bound(bounds)
        norm = min(loosely, bounds.projected_norm(node, self._offsets, depth))
        return float(self._scale(depth) * norm * norm)

    def value_bound(self, bounds: Bounds) -> float:
        bound = bounds.magnitude(self.value)
        if self._projects:
            depth = dims.static_size(self._shape(self.value)[-1:]) or math.inf
            bound *= depth * bounds.magnitude(self.node.inputs[1])
        return bound + bounds.magnitude(self._offsets)


def is_whole(node: ir.Node) -> bool:
    return (standard_op(node) or contrib_op(node)) in ("Attention", "MultiHeadAttention")


def masked_attention(node: ir.Node, facts: Facts, opset: int) -> MaskedAttention | None:
    """Describe the attention that a node is, or is the Softmax of. Raise if that cannot be done."""
    found: MaskedAttention | None = None
    if standard_op(node) == "Softmax":
        try:
            parts = find_attention(node, facts, opset)
        except NoMatchError:
            if (facts[node.outputs[0]].rank or 0) < 4:  # It is unlikely to be an attention's.
                return None
            raise
        found = _SpelledOut(node, parts, facts) if parts.masks else None
    elif standard_op(node) == "Attention":
        found = _OnnxOp(node, facts)
    elif is_whole(node):
        found = _RuntimeOp(node, facts)
    return found if found and found.masks else None


def mask_inputs(attention: MaskedAttention) -> list[ir.Value]:
    """Return the inputs of the model from whose numbers the masks are computed."""
    return [value for value in _origins(attention.masks) if value.is_graph_input()]


def strongest_fill(attention: MaskedAttention) -> float:
    """Guess the largest magnitude that the masks can put in, to spare a model a vain search."""
    numbers = [abs(attention.own_fill)]
    for value in _origins(attention.score_operands):
        dtype = attention.facts[value].dtype
        if dtype is not None and dtype.is_floating_point():
            array = constant_array(value)
            numbers.append(math.inf if array is None else float(abs(array).max(initial=0)))
    return max(numbers)


def _origins(values: Sequence[ir.Value]) -> list[ir.Value]:
    def sources(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return [] if node is None or node.op_type == "Shape" else dependencies(node)

    return [v for v in reachable(values, sources) if v.producer() is None or constant_tensor(v)]
