"""How large the dims of each role have to be, to pass the size limits of some models."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.inline import inline_functions
from graphpass.graph.names import Names
from graphpass.shapes.analysis import Facts
from graphpass.verify.inputs.concrete import Concrete
from graphpass.verify.inputs.size_limits import MAX_SIZE, SizeLimit, Use, size_limits
from graphpass.verify.inputs.sizes import Role, Sizer, Sizing

_MAX_PERIOD = 64
"""A remainder does not grow with its size, so the first sizes are tried one by one."""


@dataclass(frozen=True)
class Goal:
    size: int
    """The least at which a limit is passed, or met if it is exact."""
    bound: int
    is_shared: bool
    """Whether all of the models have that bound."""
    is_exact: bool
    is_offset: bool


class SizeGoals:
    """The dims of one role grow at a time, and the others keep their sizes of `base`."""

    def __init__(self, models: Sequence[ir.Model], sizer: Sizer, base: Sizing) -> None:
        self._sizer, self._base, self._models = sizer, base, list(map(_inlined, models))
        self._facts = [sizer.facts if m is models[0] else Facts(m) for m in self._models]
        self._limits = list(map(size_limits, self._models, self._facts))
        self._shared = set.intersection(*({each.bound for each in own} for own in self._limits))
        self._concrete: dict[tuple[int, Role, int], Concrete] = {}

    @property
    def on_data(self) -> list[int]:
        """The bounds on a count of results that only some models have. No size assures a pass."""
        bounds = {limit.bound for own in self._limits for limit in own if limit.use == Use.CAP}
        return sorted(bounds - self._shared)

    def of(self, role: Role) -> list[Goal]:
        """The largest come first. No model runs past the end of a table that all have."""
        goals = {
            Goal(size, limit.bound, is_shared, limit.use == Use.EXACT, limit.use == Use.OFFSET)
            for size, limit, is_shared in self._sizes(role)
            if not (is_shared and limit.use in (Use.TABLE, Use.CAP))
        }
        return sorted(
            goals, key=lambda goal: (-goal.size, goal.bound, goal.is_exact, goal.is_offset)
        )

    def tables(self, role: Role) -> list[int]:
        """Return the sizes at which the shared tables end, from the smallest up."""
        sizes = self._sizes(role)
        return sorted(
            {n - 1 for n, limit, is_shared in sizes if is_shared and limit.use == Use.TABLE}
        )

    def _sizes(self, role: Role) -> Iterator[tuple[int, SizeLimit, bool]]:
        for index, own in enumerate(self._limits):
            for limit in own:
                if 0 < (size := self._least_size(index, role, limit)) <= MAX_SIZE:
                    yield size, limit, limit.bound in self._shared

    def _least_size(self, index: int, role: Role, limit: SizeLimit) -> int:
        def measure(size: int) -> int | None:
            if (key := (index, role, size)) not in self._concrete:
                shapes = self._sizer.plain(self._base.with_size(role, size)).shapes
                model, facts = self._models[index], self._facts[index]
                self._concrete[key] = Concrete.of_inputs(model, facts, shapes)
            return None if limit.dim is None else self._concrete[key].size(limit.dim)

        wanted = limit.bound + (limit.use != Use.EXACT)
        if measure(MAX_SIZE) is None:
            return 4 * wanted if limit.use == Use.CAP else wanted
        for size in range(1, _MAX_PERIOD) if limit.use == Use.EXACT else ():
            if measure(size) == wanted:
                return size
        return bisect.bisect_left(range(MAX_SIZE + 1), wanted, key=lambda n: measure(n) or 0)


def have_other_limits(models: Sequence[ir.Model]) -> bool:
    """Whether some of the models have a limit that the others lack."""
    limits = (size_limits(model, Facts(model)) for model in map(_inlined, models))
    return (
        len({frozenset(each.bound for each in own if each.use != Use.OFFSET) for own in limits}) > 1
    )


def _inlined(model: ir.Model) -> ir.Model:
    """A limit has to be seen in its context, whichever model keeps it in a function."""
    if model.functions:
        model = model.clone()
        inline_functions(model, Names(model), model.functions)
    return model
