"""The number that a symbolic dim is, once the sizes of the inputs are chosen."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Self

import onnx_ir as ir

from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Atom, Dim, Shape

_SCALED = "scaled by "


class Concrete:
    """Gives None for a dim that depends on more than the inputs' sizes."""

    def __init__(self, sizes: Mapping[Atom, int]) -> None:
        self._known: dict[Atom, int | None] = dict(sizes)

    @classmethod
    def of_inputs(cls, model: ir.Model, facts: Facts, shapes: Mapping[str, Sequence[int]]) -> Self:
        sizes = {}
        for value in model.graph.inputs:
            declared, given = facts[value].shape or (), shapes.get(value.name or "", ())
            for dim, size in zip(declared, given, strict=False):
                if not isinstance(dim, int) and dim.atom:
                    sizes[dim.atom] = size
        return cls(sizes)

    def size(self, dim: Dim) -> int | None:
        if isinstance(dim, int):
            return dim
        total = 0
        for monomial, term in dim.terms:
            for atom, power in monomial:
                if atom not in self._known:
                    self._known[atom] = self._derive(atom)
                if (factor := self._known[atom]) is None:
                    return None
                term *= factor**power
            total += term
        return total

    def shape(self, shape: Shape | None) -> tuple[int, ...] | None:
        if shape is None:
            return None
        sizes = [size for dim in shape if (size := self.size(dim)) is not None]
        return tuple(sizes) if len(sizes) == len(shape) else None

    def _derive(self, atom: Atom) -> int | None:
        sizes = self.shape(arguments(atom))
        match atom.kind, sizes:
            case "floor_divide", (dividend, divisor) if divisor:
                return dividend // divisor
            case "windows", (slack, stride):
                return slack // stride + 1
            case "slice", (size, start, end, step) if step:
                return len(range(size)[start:end:step])
            case "min", (first, *others):
                return min([first, *others])
            case "max", (first, *others):
                return max([first, *others])
            case "broadcast", (first, *others):
                return max({first, *others} - {1}, default=1)
            case kind, (size,) if kind.startswith(_SCALED):
                return math.floor(size * float(kind.removeprefix(_SCALED)))
        return None


def arguments(atom: Atom) -> Shape:
    """The dims that an atom is a function of. A free symbol has none."""
    return tuple(atom.key) if isinstance(atom.key, tuple | frozenset) else ()
