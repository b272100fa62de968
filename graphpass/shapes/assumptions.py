"""What is true of every ordinary request, and yet cannot be proven.

A model accepts an empty batch, or one row of a mask for several sequences. For the sake of those
inputs, its facts have many distinct dims where ordinary inputs have two or three. A pass may use
the sharper facts, if the model tests the assumptions when it runs and has the general case beside.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from graphpass.graph.state import Key
from graphpass.ops.standard import attribute, from_first, standard_op
from graphpass.shapes import dims
from graphpass.shapes.agreements import agreements
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Dim
from graphpass.shapes.fact import UNKNOWN, Fact, Site

_MAX_ROUNDS = 4


class EqualDims(NamedTuple):
    members: tuple[tuple[int, int], ...]
    """Each is the position of an input of the model, and one of its axes."""
    is_positive: bool

    def __str__(self) -> str:
        equal = " = ".join(f"input {position}[{axis}]" for position, axis in self.members)
        return f"{equal} > 0" if self.is_positive else equal


TESTS: Key[tuple[EqualDims, ...]] = Key("tests", lambda groups: ", ".join(map(str, groups)))
"""The assumptions that a value tests. A model has one such value at most."""


@dataclass(frozen=True)
class Assumptions:
    groups: tuple[EqualDims, ...]
    facts: Facts
    """What holds in the runs that meet the assumptions."""
    test: ir.Value | None
    """The value that tests them, if the model has one yet."""


def assume(model: ir.Model, proven: Facts) -> Assumptions:
    """Assume that input dims are equal if they share a name or meet in an op, and are not 0."""
    test = next((v for node in model.graph for v in node.outputs if TESTS.is_set(v)), None)
    groups = _by_name(model.graph, proven) if test is None else TESTS.require(test)
    for _ in range(_MAX_ROUNDS):
        symbols: dict[Dim, EqualDims] = {dims.symbol(None, g.is_positive): g for g in groups}
        assumed = _input_facts(model.graph, symbols, proven)
        if test is not None:
            assumed[test] = Fact(ir.DataType.BOOL, (), (1,))
        assumptions = Assumptions(groups, Facts(model, assumed), test)
        groups = _joined(symbols, _meetings(model, assumptions.facts) if test is None else ())
        if groups == assumptions.groups:
            break
    return assumptions


def _by_name(graph: ir.Graph, proven: Facts) -> tuple[EqualDims, ...]:
    named: dict[object, list[EqualDims]] = defaultdict(list)
    for position, value in enumerate(graph.inputs):
        for axis, dim in enumerate(proven[value].shape or ()):
            if not isinstance(dim, int) and dim.atom is not None:
                own = EqualDims(((position, axis),), not _is_cache(value, axis))
                named[dim.atom.name or dim].append(own)
    return tuple(map(_union, named.values()))


def _is_cache(value: ir.Value, axis: int) -> bool:
    """A cache starts empty, and shows itself by the Concat that extends it."""
    concats = (user for user, index in value.uses() if index == 0 and standard_op(user) == "Concat")
    rank = len(value.shape or ())
    return any(from_first(attribute(concat, "axis", 1), rank) == axis for concat in concats)


def _union(groups: list[EqualDims]) -> EqualDims:
    members = tuple(member for group in groups for member in group.members)
    return EqualDims(members, all(group.is_positive for group in groups))


def _input_facts(
    graph: ir.Graph, symbols: dict[Dim, EqualDims], proven: Facts
) -> dict[ir.Value, Fact]:
    shapes: dict[ir.Value, list[Dim]] = {}
    for symbol, group in symbols.items():
        for position, axis in group.members:
            value = graph.inputs[position]
            shapes.setdefault(value, list(proven[value].shape or ()))[axis] = symbol
    return {value: Fact(proven[value].dtype, tuple(shape)) for value, shape in shapes.items()}


def _meetings(model: ir.Model, facts: Facts) -> Iterator[tuple[Dim, Dim]]:
    """Yield each two symbols that alone keep apart two dims which an op needs to agree."""
    for node in model.graph:
        inputs = [UNKNOWN if value is None else facts[value] for value in node.inputs]
        for first, second, _ in agreements(Site(node, inputs, model.opset_imports.get("", 0))):
            left, right = dims.free_symbols(first), dims.free_symbols(second)
            if len(left - right) == len(right - left) == 1:
                yield (left - right).pop(), (right - left).pop()


def _joined(
    group_of: dict[Dim, EqualDims], pairs: Iterable[tuple[Dim, Dim]]
) -> tuple[EqualDims, ...]:
    for first, second in pairs:
        if first in group_of and second in group_of and group_of[first] != group_of[second]:
            parts = [group_of[first], group_of[second]]
            group_of = {dim: _union(parts) if g in parts else g for dim, g in group_of.items()}
    return tuple(dict.fromkeys(group_of.values()))
