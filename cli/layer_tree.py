"""The table of `bench --by-layer`, which is a tree with one branch for blocks that repeat."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from graphpass import Benchmark
from graphpass.reports.layout import Row, Section, Styled

from .units import count, duration

_MIN_TIME, _MIN_PARAMETERS = 0.01, 0.05
"""A layer with smaller shares of both is only counted in the one around it."""
_NUMBERED = re.compile(r"(.*?)(\d+)")


@dataclass
class _Branch:
    """Each figure is a list with an entry for each model, and includes the inner layers."""

    seconds: list[float]
    parameters: list[int]
    multiply_adds: list[int]
    inner: dict[str, _Branch] = field(default_factory=dict)

    @classmethod
    def empty(cls, models: int) -> _Branch:
        return cls([0.0] * models, [0] * models, [0] * models)

    def child(self, name: str) -> _Branch:
        return self.inner.setdefault(name, _Branch.empty(len(self.seconds)))

    def add(self, model: int, seconds: float, parameters: int, multiply_adds: int) -> None:
        self.seconds[model] += seconds
        self.parameters[model] += parameters
        self.multiply_adds[model] += multiply_adds

    def merge(self, other: _Branch) -> None:
        figures = zip(other.seconds, other.parameters, other.multiply_adds, strict=True)
        for model, each in enumerate(figures):
            self.add(model, *each)
        for name, branch in other.inner.items():
            self.child(name).merge(branch)


def layer_tree(results: Sequence[Benchmark]) -> Section:
    root = _Branch.empty(len(results))
    for model, result in enumerate(results):
        for cost in result.layers:
            path = (cost.layer or "(no layer)").split(".")
            for branch in itertools.accumulate(path, _Branch.child, initial=root):
                branch.add(model, cost.seconds, cost.parameters, cost.multiply_adds)
    rows = list(_rows(root, root, 0))
    if root.inner:
        rows.append([Styled(cell, "bold") for cell in _cells("total", root)])
    times = (f"time {number}." for number in range(1, len(results) + 1))
    return Section(rows, ("layer", "parameters", "multiply-adds", *times))


def _rows(parent: _Branch, root: _Branch, depth: int) -> Iterator[Row]:
    for name, branch in _folded(parent).items():
        pairs = zip(branch.seconds, root.seconds, strict=True)
        is_quick = all(own <= _MIN_TIME * whole for own, whole in pairs)
        if is_quick and branch.parameters[0] <= _MIN_PARAMETERS * root.parameters[0]:
            continue
        while len(inner := _folded(branch)) == 1 and _is_all_of(next(iter(inner.values())), branch):
            part, branch = inner.popitem()
            name = f"{name}.{part}"
        yield _cells("  " * depth + name, branch)
        yield from _rows(branch, root, depth + 1)


def _is_all_of(inner: _Branch, outer: _Branch) -> bool:
    is_as_long = all(map(math.isclose, inner.seconds, outer.seconds))
    return is_as_long and inner.parameters == outer.parameters


def _folded(parent: _Branch) -> dict[str, _Branch]:
    """Add up the neighbours that differ only in their number, and that compute as much."""

    def kind(name: str) -> object:
        numbered = _NUMBERED.fullmatch(name)
        return (numbered[1], parent.inner[name].multiply_adds[0]) if numbered else name

    folded = {}
    for _, group in itertools.groupby(parent.inner, kind):
        first, *others = names = list(group)
        label = f"{{{first}..{others[-1]}}}" if others else first
        folded[label] = total = _Branch.empty(len(parent.seconds))
        for name in names:
            total.merge(parent.inner[name])
    return folded


def _cells(name: str, branch: _Branch) -> list[str]:
    changes = (_change(figures) for figures in (branch.parameters, branch.multiply_adds))
    return [name, *changes, *(duration(seconds) if seconds else "" for seconds in branch.seconds)]


def _change(figures: Sequence[int]) -> str:
    """Give that of the first model, and that of the last if it is another."""
    texts = dict.fromkeys(map(count, (figures[0], figures[-1])))
    return " -> ".join(texts) if any(figures) else ""
