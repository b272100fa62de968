"""Sizes to try for a model's dynamic dims."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from graphpass.verify.ties import Axis

Shapes: TypeAlias = dict[str, tuple[int, ...]]
_Symbol: TypeAlias = str | Axis
"""A dim's name, or its input and axis if it has none."""


class _Role(enum.Enum):
    BATCH = enum.auto()
    CHANNELS = enum.auto()
    LENGTH = enum.auto()
    SPATIAL = enum.auto()


@dataclass(frozen=True)
class Sizing:
    batch: int
    length: int
    spatial: int
    distinct: bool = True
    """Whether each further symbol of a role is a step larger, so that swapped axes show."""


_STEPS = {_Role.BATCH: 1, _Role.CHANNELS: 0, _Role.LENGTH: 3, _Role.SPATIAL: 32}

# Multiples of 32 survive the strides of image models; audio models want a window's length.
_LARGER = [(64, 256), (512, 224), (256, 512), (576, 640), (288, 384), (16000, 1024)]

# Weights that are inputs have rows for several gates: these are 4 and 3 times the columns.
_GATED = [Sizing(16, 4, 32, distinct=False), Sizing(15, 5, 32, distinct=False)]


def _ladder(batch: int, length: int, spatial: int) -> list[Sizing]:
    return [
        Sizing(rows, *sizes, distinct)
        for sizes in [(length, spatial), *_LARGER]
        for rows, distinct in dict.fromkeys([(batch, batch > 1), (batch, False), (1, False)])
    ]


LADDERS = [
    _ladder(1, 32, 192) + _GATED,
    _ladder(2, 13, 64),
    [Sizing(1, 1, 1, distinct=False), Sizing(1, 1, 32, distinct=False)],
]
"""A typical case, an awkward one and the smallest: each a list to try until the model runs."""


def candidate_shapes(
    inputs: Sequence[ir.Value], ties: Sequence[tuple[Axis, Axis | int]], ladder: Sequence[Sizing]
) -> Iterator[Shapes]:
    declared = {value.name or "": _dims(value) for value in inputs}
    roles: dict[_Symbol, _Role] = {}
    for value in inputs:
        for axis, symbol in enumerate(_dims(value)):
            if not isinstance(symbol, int):
                roles.setdefault(symbol, _role(value, axis, symbol))
    leaders = _leaders(declared, list(roles), ties)
    tried: list[Shapes] = []
    for sizing in ladder:
        sizes: dict[int | _Symbol, int] = dict(_assign(roles, sizing).items())
        shapes = {
            name: tuple(d if isinstance(d, int) else sizes[d] for d in map(leaders.get, dims, dims))
            for name, dims in declared.items()
        }
        if shapes not in tried:
            tried.append(shapes)
            yield shapes


def _leaders(
    declared: dict[str, list[int | _Symbol]],
    symbols: list[_Symbol],
    ties: Sequence[tuple[Axis, Axis | int]],
) -> dict[int | _Symbol, int | _Symbol]:
    """For each symbol, the size or else the first symbol that it is tied to."""
    leaders: dict[int | _Symbol, int | _Symbol] = {symbol: symbol for symbol in symbols}
    for tie in ties:
        ends = (end if isinstance(end, int) else leaders[declared[end[0]][end[1]]] for end in tie)
        first, second = sorted(ends, key=lambda d: -1 if isinstance(d, int) else symbols.index(d))
        if not isinstance(second, int):
            leaders = {s: first if leader == second else leader for s, leader in leaders.items()}
    return leaders


def _dims(value: ir.Value) -> list[int | _Symbol]:
    name = value.name or ""
    if value.shape is None:
        return [(name, 0), (name, 1)]
    return [
        (dim if dim >= 0 else (name, axis)) if isinstance(dim, int) else dim.value or (name, axis)
        for axis, dim in enumerate(value.shape)
    ]


def _role(value: ir.Value, axis: int, symbol: _Symbol) -> _Role:
    rank = len(_dims(value))
    name = symbol.lower() if isinstance(symbol, str) else ""
    if rank > 5:
        return _Role.CHANNELS
    if "seq" in name or "len" in name:
        return _Role.LENGTH
    # A recurrent state is [layers, batch, hidden].
    is_state_batch = not name and (rank, axis) == (3, 1) and isinstance(_dims(value)[0], int)
    if "batch" in name or is_state_batch or (axis == 0 and (rank > 1 or not name)):
        return _Role.BATCH
    if rank >= 4:
        return _Role.CHANNELS if axis == 1 and "height" not in name else _Role.SPATIAL
    return _Role.LENGTH


def _assign(roles: dict[_Symbol, _Role], sizing: Sizing) -> dict[_Symbol, int]:
    following = {
        _Role.BATCH: sizing.batch,
        _Role.CHANNELS: 3,
        _Role.LENGTH: sizing.length,
        _Role.SPATIAL: sizing.spatial,
    }
    sizes: dict[_Symbol, int] = {}
    for symbol, role in roles.items():
        sizes[symbol] = following[role]
        following[role] += _STEPS[role] if sizing.distinct else 0
    for symbol in roles:
        if isinstance(symbol, str) and "+" in symbol:  # exporters write "past_length + length"
            terms = [term.strip() for term in symbol.split("+")]
            if all(term in sizes or term.isdecimal() for term in terms):
                sizes[symbol] = sum(sizes.get(term) or int(term) for term in terms)
    return sizes
