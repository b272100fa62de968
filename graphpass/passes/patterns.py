"""A pattern is a formula that a value of the graph may be the result of.

    x, bias = Pattern(), Pattern()
    for match in Op("Relu", x + bias).matches(value):
        print(match[x], match[bias], match.nodes)

A pattern that occurs twice in a formula stands for one value. Sums and products match in either
order, `a | b` tries both, and a Python number stands for a constant.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import EllipsisType

import onnx_ir as ir

from graphpass.graph.constants import constant_number
from graphpass.graph.walk import operands, sole_user
from graphpass.ops.standard import standard_op

_COMMUTATIVE = frozenset({"Add", "Mul"})


class NoMatchError(Exception):
    """The graph is not what a pass looks for. The message says where the two part."""


@dataclass(frozen=True)
class Match:
    rank: int
    """A number has at most this many axes, so that it adds none to the tensors beside it."""
    values: dict[Pattern, ir.Value] = field(default_factory=dict)
    nodes: tuple[ir.Node, ...] = ()
    """The node of each `Op`, outermost first."""
    dead_ends: list[tuple[int, str]] = field(default_factory=list)
    """How far each failed attempt got, and why it failed. All attempts share this list."""

    def __getitem__(self, pattern: Pattern) -> ir.Value:
        return self.values[pattern]

    def __contains__(self, pattern: Pattern) -> bool:
        return pattern in self.values

    def node(self, pattern: Pattern) -> ir.Node:
        node = self[pattern].producer()
        assert node is not None
        return node

    def number(self, pattern: Number) -> float:
        number = constant_number(self[pattern], self.rank)
        assert number is not None
        return number

    def fail(self, value: ir.Value, reason: str) -> None:
        self.dead_ends.append((len(self.values), f"{value.name} {reason}"))


class Pattern:
    """A plain pattern is a variable, which matches any value."""

    def matches(self, value: ir.Value, rank: int = 0) -> Iterator[Match]:
        """Yield each way in which the formula gives the value, whoever reads that."""
        return self.bind(value, Match(rank))

    def match(self, value: ir.Value, rank: int = 0) -> Match | None:
        return next(self.matches(value, rank), None)

    def require(self, value: ir.Value, rank: int = 0) -> Match:
        """Return the first match, or raise the reason of the attempt that got furthest."""
        start = Match(rank)
        for match in self.bind(value, start):
            return match
        raise NoMatchError(max(start.dead_ends, key=lambda end: end[0])[1])

    def bind(self, value: ir.Value, match: Match) -> Iterator[Match]:
        if self not in match:
            yield from self.extend(value, replace(match, values={**match.values, self: value}))
        elif match[self] is value:
            yield match
        else:
            match.fail(value, f"is not {match[self].name}")

    def extend(self, value: ir.Value, match: Match) -> Iterator[Match]:
        """Match what the pattern asks of a value that it has just been bound to."""
        yield match

    def __add__(self, other: Pattern | float) -> Op:
        return Op("Add", self, other)

    def __mul__(self, other: Pattern | float) -> Op:
        return Op("Mul", self, other)

    def __truediv__(self, other: Pattern | float) -> Op:
        return Op("Div", self, other)

    def __or__(self, other: Pattern) -> Pattern:
        return _Either(self, other)


@dataclass(eq=False)
class _Either(Pattern):
    first: Pattern
    second: Pattern

    def extend(self, value: ir.Value, match: Match) -> Iterator[Match]:
        yield from self.first.bind(value, match)
        yield from self.second.bind(value, match)


@dataclass(eq=False)
class Number(Pattern):
    """A constant of one element, which is `wanted` if that is given."""

    wanted: float | None = None
    is_bare: bool = False
    """Whether it may have no axis at all."""

    def extend(self, value: ir.Value, match: Match) -> Iterator[Match]:
        number = constant_number(value, 0 if self.is_bare else match.rank)
        if number is None:
            match.fail(value, "is no constant scalar")
        elif self.wanted not in (None, number):
            match.fail(value, f"is {number:g}, and not {self.wanted:g}")
        else:
            yield match


class Op(Pattern):
    """A result of one of ONNX's ops, or of any in `Erf|Tanh`. A last `...` allows more operands.

    Inside a formula the result has one reader, unless it is `shared`, so a rewrite frees its node.
    """

    def __init__(self, op: str, *parts: Pattern | float | EllipsisType, shared: bool = False):
        self._op_types, self._is_shared, self._is_open = op.split("|"), shared, ... in parts
        self._parts = [p if isinstance(p, Pattern) else Number(p) for p in parts if p is not ...]

    def extend(self, value: ir.Value, match: Match) -> Iterator[Match]:
        node = value.producer()
        if node is None or standard_op(node) not in self._op_types:
            return match.fail(value, f"comes from no {' or '.join(self._op_types)}")
        if match.nodes and not self._is_shared and sole_user(value) is None:
            return match.fail(value, "is read elsewhere too")
        given = operands(node)[: len(self._parts) if self._is_open else None]
        if len(given) != len(self._parts):
            return match.fail(value, f"has {len(given)} operands, and not {len(self._parts)}")
        match = replace(match, nodes=(*match.nodes, node))
        yield from _bind_all(self._parts, given, match)
        if node.op_type in _COMMUTATIVE:
            yield from _bind_all(self._parts, given[::-1], match)


def _bind_all(
    patterns: Sequence[Pattern], values: Sequence[ir.Value], match: Match
) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for partial in patterns[0].bind(values[0], match):
        yield from _bind_all(patterns[1:], values[1:], partial)
