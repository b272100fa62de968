"""Sizes to try for a model's dynamic dims."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

Shapes: TypeAlias = dict[str, tuple[int, ...]]
_Symbol: TypeAlias = str | tuple[str, int]
"""A dim's name, or its input and axis if it has none."""


class _Role(enum.Enum):
    BATCH = enum.auto()
    CHANNELS = enum.auto()
    LENGTH = enum.auto()
    SPATIAL = enum.auto()


@dataclass(frozen=True)
class _Sizing:
    batch: int
    length: int
    spatial: int
    distinct: bool = True
    """Whether each further symbol of a role is a step larger, so that swapped axes show."""


_STEPS = {_Role.BATCH: 1, _Role.CHANNELS: 0, _Role.LENGTH: 3, _Role.SPATIAL: 32}

# Multiples of 32 survive the strides of image models; audio models want a window's length.
_LARGER = [(64, 256), (512, 224), (256, 512), (576, 640), (288, 384), (16000, 1024)]

LADDERS: list[list[_Sizing]] = [
    [
        _Sizing(rows, length, spatial, distinct)
        for length, spatial in [first, *_LARGER]
        for rows, distinct in dict.fromkeys([(batch, batch > 1), (batch, False), (1, False)])
    ]
    for batch, first in [(1, (32, 192)), (2, (13, 64))]
] + [[_Sizing(1, 1, 1, distinct=False), _Sizing(1, 1, 32, distinct=False)]]
"""A typical case, an awkward one and the smallest: each a list to try until the model runs."""


def candidate_shapes(inputs: Sequence[ir.Value], ladder: Sequence[_Sizing]) -> Iterator[Shapes]:
    roles: dict[_Symbol, _Role] = {}
    for value in inputs:
        for axis, symbol in enumerate(_dims(value)):
            if not isinstance(symbol, int):
                roles.setdefault(symbol, _role(value, axis, symbol))
    tried: list[Shapes] = []
    for sizing in ladder:
        sizes = _assign(roles, sizing)
        shapes = {
            value.name or "": tuple(d if isinstance(d, int) else sizes[d] for d in _dims(value))
            for value in inputs
        }
        if shapes not in tried:
            tried.append(shapes)
            yield shapes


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
    if "seq" in name or "len" in name:
        return _Role.LENGTH
    # A recurrent state is [layers, batch, hidden].
    is_state_batch = not name and (rank, axis) == (3, 1) and isinstance(_dims(value)[0], int)
    if "batch" in name or is_state_batch or (axis == 0 and (rank > 1 or not name)):
        return _Role.BATCH
    if rank >= 4:
        return _Role.CHANNELS if axis == 1 and "height" not in name else _Role.SPATIAL
    return _Role.LENGTH


def _assign(roles: dict[_Symbol, _Role], sizing: _Sizing) -> dict[_Symbol, int]:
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
