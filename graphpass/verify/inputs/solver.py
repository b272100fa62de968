"""Moving the sizes of dynamic dims until a model's constraints hold."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from graphpass.shapes import dims
from graphpass.shapes.dims import Atom, Dim
from graphpass.verify.inputs.concrete import Concrete, arguments
from graphpass.verify.inputs.constraints import Constraint

Variable: TypeAlias = str | tuple[str, int]
"""A dim's name, or its input and axis if it has none."""
Assignment: TypeAlias = dict[Variable, int]

_MAX_SEARCHED_SIZE = 2048
_MAX_TRIALS = 40_000


class Solver:
    """Dims that have to be equal are merged first. The other constraints are met one by one."""

    def __init__(self, variables: Mapping[Atom, Variable], constraints: Sequence[Constraint]):
        self._variables = variables
        self._order = {variable: n for n, variable in enumerate(dict.fromkeys(variables.values()))}
        self.leaders: dict[Variable, Variable | int] = {v: v for v in self._order}
        """For each variable, the size or else the first variable that it has to equal."""
        for constraint in constraints:
            if not constraint.is_minimum:
                self._merge([constraint.left, constraint.right])
        self._reach: dict[Atom, frozenset[Atom]] = {}
        self._atoms = {c: self._atoms_in(c.left) | self._atoms_in(c.right) for c in constraints}
        self._trials = 0

    def concrete(self, sizes: Assignment, only: Iterable[Atom] | None = None) -> Concrete:
        atoms = self._variables if only is None else only
        return Concrete({atom: self.size_of(self._variables[atom], sizes) for atom in atoms})

    def solve(self, start: Assignment, fixed: Container[Variable]) -> Assignment:
        """Sizes near `start` that meet as many constraints as the search can."""
        sizes, met = start, list[Constraint]()
        concrete, self._trials = self.concrete(sizes), 0
        for constraint in self._atoms:
            if not _holds(constraint, concrete):
                moved = self._repair(constraint, self._trials_for(constraint, sizes, fixed), met)
                if moved is None:
                    continue
                sizes, concrete = moved, self.concrete(moved)
            met.append(constraint)
        return sizes

    def _repair(
        self, constraint: Constraint, trials: Iterator[Assignment], met: Sequence[Constraint]
    ) -> Assignment | None:
        for trial in trials:
            self._trials += 1
            if self._trials > _MAX_TRIALS:
                break
            if _holds(constraint, self.concrete(trial, self._atoms[constraint])):
                self._trials += len(met) // 8
                concrete = self.concrete(trial)
                if all(_holds(earlier, concrete) for earlier in met):
                    return trial
        return None

    def _trials_for(
        self, constraint: Constraint, sizes: Assignment, fixed: Container[Variable]
    ) -> Iterator[Assignment]:
        leaders = {self.leaders[self._variables[atom]] for atom in self._atoms[constraint]}
        free = [v for v in reversed(self._order) if v in leaders and v not in fixed]
        concrete = self.concrete(sizes)
        for side, other in itertools.permutations([constraint.left, constraint.right]):
            for variable in self._plain(side):
                if (leader := self.leaders[variable]) in free and (size := concrete.size(other)):
                    assert not isinstance(leader, int)
                    yield sizes | {leader: size}
        # Height and width move together before either moves alone, and the batch moves last.
        groups = [free[:2], *([variable] for variable in free)] if len(free) > 1 else [free]
        for group in filter(None, groups):
            now = sizes[group[0]]
            for size in sorted(range(1, _MAX_SEARCHED_SIZE + 1), key=lambda n: (abs(n - now), -n)):
                yield sizes | dict.fromkeys(group, size)

    def variables_in(self, dim: Dim) -> set[Variable]:
        return {self._variables[atom] for atom in self._atoms_in(dim)}

    def size_of(self, dim: Variable | int, sizes: Assignment) -> int:
        leader = dim if isinstance(dim, int) else self.leaders.get(dim, dim)
        return leader if isinstance(leader, int) else sizes[leader]

    def is_free(self, variable: Variable) -> bool:
        return self.leaders.get(variable, variable) == variable

    def _plain(self, dim: Dim) -> list[Variable]:
        """The variables that a dim is, or was broadcast from."""
        atoms = (
            member.atom for member in dims.broadcast_members(dim) if not isinstance(member, int)
        )
        return [self._variables[atom] for atom in atoms if atom and atom in self._variables]

    def _merge(self, sides: list[Dim]) -> None:
        merged = {self.leaders[variable] for side in sides for variable in self._plain(side)}
        merged.update(side for side in sides if isinstance(side, int))
        sizes = [leader for leader in merged if isinstance(leader, int)]
        variables = [leader for leader in merged if not isinstance(leader, int)]
        if len(merged) > 1 and len(sizes) < 2:
            first = sizes[0] if sizes else min(variables, key=self._order.__getitem__)
            for variable, leader in self.leaders.items():
                if leader in variables:
                    self.leaders[variable] = first

    def _atoms_in(self, dim: Dim) -> frozenset[Atom]:
        """The dims of inputs that a dim depends on."""
        for atom in dims.atoms(dim):
            if atom not in self._reach:
                own = frozenset([atom] if atom in self._variables else [])
                self._reach[atom] = own.union(*map(self._atoms_in, arguments(atom)))
        return frozenset().union(*(self._reach[atom] for atom in dims.atoms(dim)))


def _holds(constraint: Constraint, concrete: Concrete) -> bool:
    left, right = concrete.size(constraint.left), concrete.size(constraint.right)
    return left is None or right is None or constraint.holds(left, right)
