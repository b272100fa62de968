"""How large the dims of each role have to be, to pass the size limits of some models."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.inline import inline_functions
from graphpass.graph.names import Names
from graphpass.shapes.analysis import Facts
from graphpass.verify.inputs.concrete import Concrete
from graphpass.verify.inputs.size_limits import MAX_SIZE, SizeLimit, size_limits
from graphpass.verify.inputs.sizes import Role, Sizer, Sizing


@dataclass(frozen=True)
class Goal:
    size: int
    """The least at which a limit is passed, or met if it is exact."""
    bound: int
    is_exact: bool
    is_shared: bool
    """Whether all of the models have that bound."""


def size_goals(models: Sequence[ir.Model], sizer: Sizer, base: Sizing) -> dict[Role, list[Goal]]:
    """The largest come first. The dims of the other roles keep their sizes of `base`."""
    first, models = models[0], list(map(_inlined, models))
    facts = [sizer.facts if model is first else Facts(model) for model in models]
    limits = list(map(size_limits, models, facts))
    shared = set.intersection(*({limit.bound for limit in own} for own in limits))

    @functools.cache
    def concrete(index: int, role: Role, size: int) -> Concrete:
        shapes = sizer.plain(base.with_size(role, size)).shapes
        return Concrete.of_inputs(models[index], facts[index], shapes)

    def least_size(index: int, role: Role, limit: SizeLimit) -> int:
        wanted, dim = limit.bound + (not limit.is_exact), limit.dim
        if dim is None or concrete(index, role, MAX_SIZE).size(dim) is None:
            return wanted
        return bisect.bisect_left(
            range(MAX_SIZE + 1), wanted, key=lambda n: concrete(index, role, n).size(dim) or 0
        )

    goals: dict[Role, list[Goal]] = {}
    for role in (role for role in sizer.roles if role != Role.TOTAL):
        found = {
            Goal(size, limit.bound, limit.is_exact, limit.bound in shared)
            for index, own in enumerate(limits)
            for limit in own
            if not (limit.is_table and limit.bound in shared)
            if 0 < (size := least_size(index, role, limit)) <= MAX_SIZE
        }
        goals[role] = sorted(found, key=lambda goal: (-goal.size, goal.bound, goal.is_exact))
    return goals


def _inlined(model: ir.Model) -> ir.Model:
    """A limit has to be seen in its context, whichever model keeps it in a function."""
    if model.functions:
        model = model.clone()
        inline_functions(model, Names(model), model.functions)
    return model
