"""Sizes for a model's dynamic dims, from the role that each seems to have."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.ops.standard import attribute
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Atom
from graphpass.verify.inputs.concrete import Concrete
from graphpass.verify.inputs.constraints import read_constraints
from graphpass.verify.inputs.solver import Assignment, Solver, Variable


class _Role(enum.Enum):
    BATCH = enum.auto()
    CHANNELS = enum.auto()
    LENGTH = enum.auto()
    SPATIAL = enum.auto()
    PAST = enum.auto()
    """The length of a decoder's cache."""
    TOTAL = enum.auto()
    """The length of the cache and the new tokens together."""


_STEPS = {_Role.BATCH: 1, _Role.LENGTH: 3}
_CACHE_OPERANDS = {"Attention": (4, 5), "GroupQueryAttention": (3, 4), "MultiHeadAttention": (6, 7)}


@dataclass(frozen=True)
class Sizing:
    """The size to start from, for each role."""

    batch: int
    length: int
    spatial: int
    past: int = 3
    distinct: bool = True
    """Whether each further dim of a role is a step larger, so that swapped axes show."""


@dataclass(frozen=True)
class Sizes:
    """One choice of sizes."""

    shapes: dict[str, tuple[int, ...]]
    concrete: Concrete
    past: int
    """The length of the cache, which is 0 for a model that has none."""


class Sizer:
    def __init__(self, model: ir.Model, inputs: Sequence[ir.Value], rank: int) -> None:
        """An input that declares no shape is taken to have this rank."""
        self._model = model
        self._declared = {value: _declared(value, rank) for value in inputs}
        self.facts = _facts_with_rank(model, inputs, rank)
        self._roles: dict[Variable, _Role] = {}
        variables: dict[Atom, Variable] = {}
        for value, declared in self._declared.items():
            known = self.facts[value].shape
            for axis, variable in enumerate(declared):
                if isinstance(variable, int):
                    continue
                self._roles.setdefault(variable, _role(value, declared, axis))
                if known and not isinstance(dim := known[axis], int) and dim.atom:
                    variables[dim.atom] = variable
        self._solver = Solver(variables, read_constraints(model, self.facts))
        self._caches = [v for v, role in self._roles.items() if role == _Role.PAST]

    @property
    def has_cache(self) -> bool:
        return bool(self._caches)

    def choices(self, sizing: Sizing) -> Iterator[Sizes]:
        """The sizes that meet the constraints, then the plain ones, as a constraint may err."""
        start = self._start(sizing)
        solved = self._solver.solve(start, fixed=self._caches)
        yield self._sizes(solved)
        if solved != start:
            yield self._sizes(start)

    def bytes_of_values(self, sizes: Sizes) -> dict[ir.Value, int]:
        """The size of each value of the main graph, where the inputs' shapes tell it."""
        found = {}
        for value in (value for node in self._model.graph for value in node.outputs):
            fact = self.facts[value]
            shape = sizes.concrete.shape(fact.shape)
            if shape is not None and fact.dtype not in (None, ir.DataType.STRING):
                found[value] = int(math.prod(shape) * fact.dtype.itemsize)
        return found

    def _start(self, sizing: Sizing) -> Assignment:
        following = {
            _Role.BATCH: sizing.batch,
            _Role.CHANNELS: 3,
            _Role.LENGTH: sizing.length,
            _Role.SPATIAL: sizing.spatial,
            _Role.PAST: sizing.past,
            _Role.TOTAL: sizing.length + (sizing.past if self._caches else 0),
        }
        # Multiples of 32 survive the strides of image models.
        steps = _STEPS | {_Role.SPATIAL: 32 if sizing.spatial % 32 == 0 else 3}
        sizes: Assignment = {}
        for variable, role in self._roles.items():
            sizes[variable] = following[role]
            if sizing.distinct and self._leader(variable) == variable:
                following[role] += steps.get(role, 0)
        for variable in self._roles:
            if isinstance(variable, str) and "+" in variable:  # Exporters write "past + length".
                terms = [term.strip() for term in variable.split("+")]
                if all(term in sizes for term in terms):
                    sizes[variable] = sum(self._size(term, sizes) for term in terms)
        return sizes

    def _leader(self, variable: Variable) -> Variable | int:
        return self._solver.leaders.get(variable, variable)

    def _size(self, dim: Variable | int, sizes: Assignment) -> int:
        leader = dim if isinstance(dim, int) else self._leader(dim)
        return leader if isinstance(leader, int) else sizes[leader]

    def _sizes(self, sizes: Assignment) -> Sizes:
        shapes = {
            value.name or "": tuple(self._size(dim, sizes) for dim in declared)
            for value, declared in self._declared.items()
        }
        past = self._size(self._caches[0], sizes) if self._caches else 0
        return Sizes(shapes, self._solver.concrete(sizes), past)


def _facts_with_rank(model: ir.Model, inputs: Sequence[ir.Value], rank: int) -> Facts:
    unranked = [value for value in inputs if value.shape is None]
    for value in unranked:
        value.shape = ir.Shape([None] * rank)
    facts = Facts(model)
    for value in unranked:
        value.shape = None
    return facts


def _declared(value: ir.Value, rank: int) -> list[Variable | int]:
    name = value.name or ""
    if value.shape is None:
        return [(name, axis) for axis in range(rank)]
    return [
        (dim if dim >= 0 else (name, axis)) if isinstance(dim, int) else dim.value or (name, axis)
        for axis, dim in enumerate(value.shape)
    ]


def _role(value: ir.Value, declared: list[Variable | int], axis: int) -> _Role:
    rank, variable = len(declared), declared[axis]
    name = variable.lower() if isinstance(variable, str) else ""
    if rank > 5:
        return _Role.CHANNELS
    if "total" in name or ("past" in name and "+" in name):
        return _Role.TOTAL
    if "past" in name or _grows_along(value, axis - rank):
        return _Role.PAST
    if "seq" in name or "len" in name:
        return _Role.LENGTH
    # A recurrent state is [layers, batch, hidden].
    is_state_batch = not name and (rank, axis) == (3, 1) and isinstance(declared[0], int)
    if "batch" in name or is_state_batch or (axis == 0 and (rank > 1 or not name)):
        return _Role.BATCH
    if rank >= 4:
        return _Role.CHANNELS if axis == 1 and "height" not in name else _Role.SPATIAL
    return _Role.LENGTH


def _grows_along(value: ir.Value, axis: int) -> bool:
    """Whether an input is a cache: the model appends to this axis, and returns the result."""
    rank = len(value.shape or ())
    for node, index in value.uses():
        if index in _CACHE_OPERANDS.get(node.op_type, ()) and axis == -2:
            return True
        if node.op_type == "Concat" and index == 0 and rank >= 3:
            is_returned = node.outputs[0].is_graph_output()
            if is_returned and attribute(node, "axis") in (axis, axis + rank):
                return True
    return False
