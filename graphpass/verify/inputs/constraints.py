"""What a model's ops demand of their operands' sizes: the known agreements, and some guesses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.walk import nested_nodes, optional_operand
from graphpass.ops.standard import attribute
from graphpass.shapes import dims
from graphpass.shapes.agreements import agreements, broadcast_agreements
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Dim, Shape
from graphpass.shapes.fact import Site
from graphpass.verify.inputs.parameters import parameter_length


@dataclass(frozen=True)
class Constraint:
    """`left` equals `right`, or is at least that."""

    left: Dim
    right: Dim
    is_minimum: bool = False

    def holds(self, left: int, right: int) -> bool:
        return left >= right if self.is_minimum else left == right


def read_constraints(model: ir.Model, facts: Facts) -> list[Constraint]:
    """These only guide the search for inputs, so a wrong one costs no more than a failed run."""
    found: dict[Constraint, None] = {}
    for node in nested_nodes(model.graph):
        for each in agreements(Site.of(node, facts.__getitem__, model.opset_imports.get("", 0))):
            found[Constraint(each.first, each.second)] = None
        for rule in filter(None, (_paired_axes, _parameter_lengths, _RULES.get(node.op_type))):
            try:
                found.update(dict.fromkeys(rule(Operands(node, facts))))
            except IndexError:  # The rule needs a shape that is not known.
                continue
    return [c for c in found if c.left != c.right and dims.static_size((c.left, c.right)) is None]


@dataclass(frozen=True)
class Operands:
    """An index gives the shape of a node's operand, which is empty if it is not known."""

    node: ir.Node
    facts: Facts

    def __getitem__(self, index: int) -> Shape:
        value = optional_operand(self.node, index)
        return () if value is None else self.facts[value].shape or ()

    def size(self, index: int, axis: Dim | None) -> Dim | None:
        """Return the size of an operand's axis, if it is known."""
        shape = self[index]
        return shape[axis] if isinstance(axis, int) and -len(shape) <= axis < len(shape) else None

    def ints(self, index: int) -> list[int]:
        value = optional_operand(self.node, index)
        return [] if value is None else self.facts[value].ints or []

    def results(self) -> list[Shape]:
        return [self.facts[value].shape or () for value in self.node.outputs]


_Rule = Callable[[Operands], Iterator[Constraint]]
_Axis = tuple[int, int]
"""An operand's position, and one of its axes."""

_FEATURES = [((0, -1), (1, -1))]
_RECURRENT = [((5, 2), (2, 2)), ((5, 0), (2, 0)), *(((5, axis), (6, axis)) for axis in range(3))]
_LOSS = [((0, 0), (1, 0)), ((0, 1), (2, 0)), *(((0, n + 1), (1, n)) for n in (1, 2, 3))]
_SKIP = [((0, 0), (1, 0)), ((0, 1), (1, 1)), ((0, -1), (1, -1)), ((0, -1), (2, 0))]

_BATCHES = [((0, 0), (1, 0)), ((0, 0), (2, 0))]
"""The queries, the keys and the values of an attention have one batch."""
_PAIRED_AXES: dict[str, list[tuple[_Axis, _Axis]]] = {
    "BiasGelu": _FEATURES,
    "EmbedLayerNormalization": [((0, axis), (i, axis)) for i in (1, 7) for axis in (0, 1)],
    "GRU": _RECURRENT,
    "GridSample": [((0, 0), (1, 0))],
    "GroupNormalization": [((0, 1), (1, 0))],
    "GroupQueryAttention": [
        *_BATCHES,
        *(((0, 0), (index, 0)) for index in (3, 4, 5, 9)),
        *(((0, 1), axis) for axis in ((1, 1), (2, 1), (9, 1), (10, 2))),
        ((3, 2), (4, 2)),
    ],
    "LSTM": _RECURRENT,
    "MultiHeadAttention": [*_BATCHES, ((1, -2), (2, -2)), ((0, 1), (5, 2)), ((6, 2), (7, 2))],
    "NegativeLogLikelihoodLoss": _LOSS,
    "NonMaxSuppression": [((0, 0), (1, 0)), ((0, 1), (1, 2))],
    "RNN": _RECURRENT,
    "RoiAlign": [((1, 0), (2, 0))],
    "ScatterElements": [((1, axis), (2, axis)) for axis in range(4)],
    "ScatterND": [((1, 0), (2, 0))],
    "SimplifiedLayerNormalization": _FEATURES,
    "SkipLayerNormalization": _SKIP,
    "SkipSimplifiedLayerNormalization": _SKIP,
    "SoftmaxCrossEntropyLoss": _LOSS,
}


def _paired_axes(operands: Operands) -> Iterator[Constraint]:
    for pair in _PAIRED_AXES.get(operands.node.op_type, ()):
        ends = [operands[i][axis] for i, axis in pair if max(axis, 0) < len(operands[i])]
        if len(ends) == 2:
            yield Constraint(ends[0], ends[1])


def _parameter_lengths(operands: Operands) -> Iterator[Constraint]:
    for index, shape in enumerate(operands[i] for i in range(len(operands.node.inputs))):
        is_vector_input = len(shape) == 1 and not isinstance(shape[0], int)
        if is_vector_input and (length := parameter_length(operands.node, index, len(operands[0]))):
            yield Constraint(shape[0], length)


def _block_matmul(operands: Operands) -> Iterator[Constraint]:
    yield Constraint(operands[0][-1], attribute(operands.node, "K", 1))


def _has_windows(operands: Operands) -> Iterator[Constraint]:
    return (Constraint(dim, 1, is_minimum=True) for dim in operands.results()[0][2:])


def _same_size(operands: Operands) -> Iterator[Constraint]:
    if operands[0] and all(results := operands.results()):
        yield Constraint(dims.product(operands[0]), sum(map(dims.product, results)))


def _gather(operands: Operands) -> Iterator[Constraint]:
    for index in operands.ints(1):
        size = operands[0][attribute(operands.node, "axis", 0)]
        yield Constraint(size, max(index + 1, -index), is_minimum=True)


def _top_k(operands: Operands) -> Iterator[Constraint]:
    count = attribute(operands.node, "k") or operands.ints(1)[0]
    yield Constraint(operands[0][attribute(operands.node, "axis", -1)], count, is_minimum=True)


def _attention(operands: Operands) -> Iterator[Constraint]:
    """onnxruntime's own op projects its input, where ONNX's takes the three projections."""
    if operands.node.domain:
        yield Constraint(operands[0][-1], operands[1][0])
        length, total = operands[0][1], operands[0][1] + (operands[4][3] if operands[4] else 0)
        yield from _with_masks(length, total, operands[3], operands[5])
        return
    total = operands[1][-2] + (operands[4][2] if operands[4] else 0)
    yield from (Constraint(operands[0][0], operands[index][0]) for index in (1, 2))
    yield Constraint(operands[1][-2], operands[2][-2])
    for each in broadcast_agreements([(operands[0][-2], total), operands[3][-2:]]):
        yield Constraint(each.first, each.second)


def _multi_head_attention(operands: Operands) -> Iterator[Constraint]:
    keys = operands[1] or operands[0]
    total = keys[2 if len(keys) == 4 else 1] + (operands[6][2] if operands[6] else 0)
    return _with_masks(operands[0][1], total, operands[4], operands[5])


def _with_masks(length: Dim, total: Dim, mask: Shape, bias: Shape) -> Iterator[Constraint]:
    if len(mask) > 1:
        yield Constraint(mask[-1], total)
    for scores in (mask, bias):
        if len(scores) > 2:
            yield from (Constraint(scores[-2], length), Constraint(scores[-1], total))


def _group_query_attention(operands: Operands) -> Iterator[Constraint]:
    node = operands.node
    heads = attribute(node, "num_heads", 1)
    if optional_operand(node, 1) is None:  # The query holds the keys and the values too.
        heads += 2 * attribute(node, "kv_num_heads", 1)
    width = _width(node.inputs[0], operands.facts)
    head_size = 2 * operands[7][1] if width is None else width // heads
    for cache in (3, 4):
        yield Constraint(operands[cache][1], attribute(node, "kv_num_heads", 1))
        yield Constraint(operands[cache][3], head_size)


def _width(value: ir.Value | None, facts: Facts) -> int | None:
    """The size of the last axis. What the model declares is good enough for a guess."""
    if value is None:
        return None
    for shape in (facts[value].shape, value.shape):
        if shape and isinstance(size := shape[-1], int):
            return size
    return None


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(["Conv", "ConvInteger", "QLinearConv"], _has_windows),
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool"], _has_windows),
    **dict.fromkeys(["DepthToSpace", "Reshape", "SpaceToDepth", "Split"], _same_size),
    "Attention": _attention,
    "Gather": _gather,
    "GroupQueryAttention": _group_query_attention,
    "MatMulNBits": _block_matmul,
    "MultiHeadAttention": _multi_head_attention,
    "TopK": _top_k,
}
