"""Inferring the kind of each input from the ops that consume it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.formats.maps import map_parts
from graphpass.graph.constants import constant_scalar
from graphpass.graph.dataflow import size_sources
from graphpass.graph.walk import first_sources, operand, users
from graphpass.ops.standard import attribute
from graphpass.runtime.setup import Feed
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Dim, static_size
from graphpass.verify.boundaries import categories_of
from graphpass.verify.inputs import kinds
from graphpass.verify.inputs.constraints import Operands
from graphpass.verify.inputs.kinds import InputSpec, Kind, Number
from graphpass.verify.inputs.parameters import is_parameter
from graphpass.verify.inputs.readers import Reader, input_thresholds, readers

_ORDERINGS = frozenset({"Less", "LessOrEqual", "Greater", "GreaterOrEqual"})

_TABLES: dict[tuple[str, int], tuple[int, int | str]] = {
    ("ArrayFeatureExtractor", 1): (0, -1),
    ("EmbedLayerNormalization", 0): (2, 0),
    ("EmbedLayerNormalization", 1): (4, 0),
    ("EmbedLayerNormalization", 8): (3, 0),
    ("Gather", 1): (0, "axis"),
    ("GatherBlockQuantized", 1): (0, "gather_axis"),
    ("GatherElements", 1): (0, "axis"),
    ("GroupQueryAttention", 9): (7, 0),
    ("NegativeLogLikelihoodLoss", 1): (0, 1),
    ("QEmbedLayerNormalization", 0): (2, 0),
    ("QEmbedLayerNormalization", 1): (4, 0),
    ("RoiAlign", 2): (0, 0),
    ("RotaryEmbedding", 1): (2, 0),
    ("RotaryEmbedding", 3): (1, 0),
    ("Scatter", 1): (0, "axis"),
    ("ScatterElements", 1): (0, "axis"),
    ("SoftmaxCrossEntropyLoss", 1): (0, 1),
}
"""For an operand of indices: the operand that they index, and the axis or its attribute."""

_LENGTHS: dict[tuple[str, int], int | str] = {
    ("GRU", 4): "layout",
    ("LSTM", 4): "layout",
    ("RNN", 4): "layout",
    ("ReverseSequence", 1): "time_axis",
}
"""For an operand of lengths: the attribute that names the first operand's axis of time."""

_MASKS = {
    ("EmbedLayerNormalization", 7),
    ("MultiHeadAttention", 4),
    ("QEmbedLayerNormalization", 7),
}
_BIASES = {
    ("Attention", 3),
    ("Attention", 5),
    ("GroupQueryAttention", 10),
    ("MultiHeadAttention", 5),
}
_LEAST_PENALTY = 1e3
"""A mask becomes a bias as `(1 - mask) * penalty`."""
_DIVISORS = {("Div", 1), ("Mod", 1), ("Reciprocal", 0), ("Range", 2), ("Slice", 4)}
_NOT_FINITE = {"Imputer": [math.nan], "IsInf": [-math.inf, math.inf], "IsNaN": [math.nan]}


def describe_inputs(models: Sequence[ir.Model], facts: Facts) -> list[InputSpec]:
    """The inputs are those of the first model, and the thresholds those of all."""
    model, sources, specs = models[0], size_sources(models[0]), []
    for value in model.graph.inputs:
        thresholds = tuple(input_thresholds(value.name or "", models))
        kind = _kind(value, list(readers(value, model)), facts, thresholds, value in sources)
        specs.append(InputSpec(value, kind, _keys(value)))
    return specs


def hidden_shares(model: ir.Model, feeds: Sequence[Feed]) -> list[float]:
    """For each feed, return the largest share of its positions that one of the masks hides."""
    specs = describe_inputs([model], Facts(model))
    names = [spec.name for spec in specs if isinstance(spec.kind, kinds.Mask)]
    return [_hidden_share([feed.get(name) for name in names]) for feed in feeds]


def _hidden_share(masks: Sequence[object]) -> float:
    arrays = (mask for mask in masks if isinstance(mask, np.ndarray) and mask.ndim == 2)
    return max((float(np.mean(mask == 0)) for mask in arrays if mask.size), default=0.0)


def _kind(
    value: ir.Value,
    all_uses: list[Reader],
    facts: Facts,
    thresholds: tuple[float, ...],
    sets_sizes: bool,
) -> Kind:
    """The uses that allow the fewest values decide."""
    parts = map_parts(value.type)
    dtype = (value.dtype if parts is None else parts[1].dtype) or ir.DataType.FLOAT
    uses = [use for use in all_uses if use.is_exact]
    if dtype == ir.DataType.STRING:
        known = (key for use in uses for key in categories_of(use.node))
        return kinds.Text(tuple(key for key in known if isinstance(key, str)))

    whole, is_float = [use for use in uses if use.is_whole], dtype.is_floating_point()
    categories = (key for use in whole for key in categories_of(use.node))
    numbers = Number(
        thresholds=thresholds,
        categories=tuple(key for key in categories if not isinstance(key, str)),
        not_finite=tuple(n for use in uses for n in _NOT_FINITE.get(use.node.op_type, ())),
        is_divisor=any(_divides_integers(use, facts) for use in uses),
        sets_sizes=sets_sizes,
    )
    is_single = static_size(facts[value].shape) == 1
    if dtype == ir.DataType.BOOL and is_single:
        return kinds.Choice((1, 0))
    for use in whole:
        if is_parameter(use.node, use.index):
            return kinds.Parameter(use, facts[operand(use.node, 0)].shape, numbers)
        if use.node.op_type == "GroupQueryAttention" and use.index in (5, 6):
            return kinds.Attended(short_by=1 if use.index == 5 else 0)
    if is_float and any(map(_is_bias, all_uses)) and not any(map(_is_penalty, uses)):
        return kinds.Bias(numbers)
    if any(_is_mask(use, facts[value].rank) for use in uses):
        return kinds.Mask()
    tested = tuple(_tested(uses))
    if tables := tuple((size, use) for use in uses for size in _tables(use, facts)):
        return kinds.Index(tables, numbers, tested)
    if not is_float and is_single and tested:
        return kinds.Choice((*tested, tested[0] // 2, tested[-1] + 1), numbers)
    for use in () if is_float or numbers.categories else uses:
        if use.key in _LENGTHS:
            return kinds.Length(_axis(use.node, 0, _LENGTHS[use.key], facts), numbers)
        if use.node.op_type in _ORDERINGS and use.is_unscaled and _counts_up(use.other):
            return kinds.Length(None, numbers)
    # A product with a mask looks like any other, so the name that the author chose counts too.
    if "mask" in (value.name or "").lower():
        return kinds.Mask()
    if dtype == ir.DataType.BOOL or any(_reads_truth(use, is_float) for use in uses):
        return kinds.Mask(numbers)
    return numbers


def _keys(value: ir.Value) -> tuple[Any, ...]:
    """The keys of a map are those of the DictVectorizer that reads it."""
    if (parts := map_parts(value.type)) is None:
        return ()
    keys: Sequence[Any] = kinds.WORDS if parts[0] == ir.DataType.STRING else range(4)
    for node in users(value):
        keys = attribute(node, "string_vocabulary") or attribute(node, "int64_vocabulary", keys)
    return tuple(keys)


def _tables(use: Reader, facts: Facts) -> Sequence[Dim]:
    node = use.node
    if use.key in _TABLES:
        size = _axis(node, *_TABLES[use.key], facts)
        return [] if size is None else [size]
    if use.key in (("GatherND", 1), ("ScatterND", 1)):
        depth, first = Operands(node, facts).size(1, -1), attribute(node, "batch_dims", 0) or 0
        return Operands(node, facts)[0][first:][: depth if isinstance(depth, int) else None]
    if use.key == ("OneHot", 0) and (classes := constant_scalar(node.inputs[1])) is not None:
        return [int(classes.item())]
    return []


def _tested(uses: Sequence[Reader]) -> Iterator[int]:
    """Yield the integers that the input is compared with."""
    for use in uses:
        if use.is_unscaled and (use.node.op_type == "Equal" or use.node.op_type in _ORDERINGS):
            number = constant_scalar(use.other)
            if number is not None and number.dtype.kind in "iu":
                yield number.item()


def _divides_integers(use: Reader, facts: Facts) -> bool:
    if use.key not in _DIVISORS:
        return False
    dtype = facts[use.node.outputs[0]].dtype
    return dtype is None or not dtype.is_floating_point()


def _is_penalty(use: Reader) -> bool:
    return use.scale >= _LEAST_PENALTY and use.offset == -use.scale


def _is_mask(use: Reader, rank: int | None) -> bool:
    if use.key in _MASKS or use.key == ("Attention", 3):
        return use.is_unscaled and rank != 1  # A vector holds the lengths of the rows.
    return _is_penalty(use)


def _is_bias(use: Reader) -> bool:
    return use.key in _BIASES or (use.node.op_type == "Softmax" and not use.is_exact)


def _reads_truth(use: Reader, is_float: bool) -> bool:
    """Whether an op asks which elements are not 0, or counts them."""
    if use.node.op_type == "Cast" and attribute(use.node, "to") == ir.DataType.BOOL:
        return use.is_unscaled
    return use.is_unscaled and not is_float and use.key in (("CumSum", 0), ("ReduceSum", 0))


def _counts_up(value: ir.Value | None) -> bool:
    """Whether a value is a Range, with which models turn lengths into masks."""
    return any(node.op_type == "Range" for node in first_sources(value))


def _axis(node: ir.Node, index: int, axis: int | str, facts: Facts) -> Dim | None:
    """`axis` may name the attribute that has it."""
    position = axis if isinstance(axis, int) else attribute(node, axis, 0) or 0
    return Operands(node, facts).size(index, position)
