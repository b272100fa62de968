"""Sizes for a model's dynamic dims, from the role that each has in its ops."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import onnx_ir as ir

from graphpass.graph.walk import nested_nodes, operand, operands
from graphpass.ops.standard import attribute
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Atom, Dim
from graphpass.verify.inputs.concrete import Concrete
from graphpass.verify.inputs.constraints import Operands, read_constraints
from graphpass.verify.inputs.solver import Assignment, Solver, Variable


class Role(enum.StrEnum):
    """Each but `TOTAL` is a field of `Sizing`."""

    BATCH = enum.auto()
    CHANNELS = enum.auto()
    LENGTH = enum.auto()
    SPATIAL = enum.auto()
    PAST = enum.auto()
    """The length of a decoder's cache."""
    TOTAL = enum.auto()
    """The length of the cache and the new tokens together."""


STRIDE = 32
"""Multiples of this survive the strides of image models."""
_CACHE_OPERANDS = {"Attention": (4, 5), "GroupQueryAttention": (3, 4), "MultiHeadAttention": (6, 7)}
_RECURRENT = ("GRU", "LSTM", "RNN")
_PACKING = ("Cast", "Concat", "Gather", "Identity", "Split", "Squeeze", "Transpose", "Unsqueeze")
"""Exporters stack the keys and the values of a cache, and take them apart, with these."""
_ON_IMAGES = ("Conv", "Pool", "Resize", "GridSample", "SpaceToDepth")
"""An op with one of these in its name slides over the last two of four axes."""


@dataclass(frozen=True)
class Sizing:
    """The size to start from, for each role."""

    batch: int
    length: int
    spatial: int
    past: int = 3
    channels: int = 3
    distinct: bool = True
    """Whether each further dim of a role is a step larger, so that swapped axes show."""
    is_reversed: bool = False
    """Whether the steps go from the last dim to the first."""

    def with_size(self, role: Role, size: int) -> Self:
        changes: dict[str, Any] = {role: size, "distinct": False}
        return replace(self, **changes)


@dataclass(frozen=True)
class Sizes:
    """One choice of sizes."""

    sizing: Sizing
    shapes: dict[str, tuple[int, ...]]
    concrete: Concrete
    by_role: Mapping[Role, int]
    """The least size among the dims of each role that the model has."""

    @property
    def past(self) -> int:
        return self.by_role.get(Role.PAST, 0)

    @property
    def tokens(self) -> int:
        """The length of a row: that of the dynamic ones, or else the first second axis."""
        fixed = next((shape[1] for shape in self.shapes.values() if len(shape) > 1), 1)
        return self.by_role.get(Role.LENGTH, fixed)


class Sizer:
    def __init__(self, model: ir.Model, rank: int) -> None:
        """An input that declares no shape is taken to have this rank."""
        self._nodes = list(nested_nodes(model.graph))
        self._bytes: dict[Concrete, dict[ir.Value, int]] = {}
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        self.facts = _facts_with_rank(model, inputs, rank)
        inputs += [v for v in model.graph.inputs if v.is_initializer() and _is_dynamic(v)]
        self._declared = {value: _declared(value, rank) for value in inputs}
        variables: dict[Atom, Variable] = {}
        for value, declared in self._declared.items():
            for variable, dim in zip(declared, self.facts[value].shape or (), strict=False):
                if not isinstance(variable, int) and not isinstance(dim, int) and dim.atom:
                    variables[dim.atom] = variable
        self._solver = Solver(variables, read_constraints(model, self.facts))
        self._roles = self._infer_roles()
        self._caches = [v for v, role in self._roles.items() if role == Role.PAST]
        free = {role for v, role in self._roles.items() if self._solver.is_free(v)}
        self.roles = [role for role in Role if role in free]
        """Those of the dims that are free to vary."""

    def choices(self, sizing: Sizing) -> Iterator[Sizes]:
        """The sizes that meet the constraints, then the plain ones, as a constraint may err."""
        start = self._start(sizing)
        solved = self._solver.solve(start, fixed=self._caches)
        yield self._sizes(sizing, solved)
        if solved != start:
            yield self._sizes(sizing, start)

    def plain(self, sizing: Sizing) -> Sizes:
        return self._sizes(sizing, self._start(sizing))

    def bytes_of_values(self, sizes: Sizes) -> dict[ir.Value, int]:
        """The size of each value. One that the shapes do not tell is as large as its operands."""
        if sizes.concrete not in self._bytes:
            found = self._bytes[sizes.concrete] = {}
            for node in self._nodes:
                for value in node.outputs:
                    dtype = self.facts[value].dtype
                    shape = sizes.concrete.shape(self.facts[value].shape)
                    if shape is not None and dtype not in (None, ir.DataType.STRING):
                        found[value] = int(math.prod(shape) * dtype.itemsize)
                    else:
                        found[value] = max((found.get(v, 0) for v in operands(node)), default=0)
        return self._bytes[sizes.concrete]

    def _infer_roles(self) -> dict[Variable, Role]:
        """The ops decide where they can, and otherwise the position of the axis does."""
        by_ops: dict[Variable, Role] = {}
        for node in self._nodes:
            for dim, role in _roles_in(node, self.facts):
                if len(variables := self._solver.variables_in(dim)) == 1:
                    by_ops.setdefault(variables.pop(), role)
        places: dict[Variable, list[tuple[list[Variable | int], int]]] = {}
        for declared in self._declared.values():
            for axis, variable in enumerate(declared):
                if not isinstance(variable, int):
                    places.setdefault(variable, []).append((declared, axis))
        roles = {v: by_ops.get(v) or _role_by_position(places[v]) for v in places}
        if Role.PAST in roles.values():
            # The first length counts the new tokens. Another, in a matrix alone, is that of a mask.
            for variable in [v for v, role in roles.items() if role == Role.LENGTH][1:]:
                if [len(declared) for declared, _ in places[variable]] == [2]:
                    roles[variable] = Role.TOTAL
        return roles

    def _start(self, sizing: Sizing) -> Assignment:
        following: dict[Role, int] = {
            role: getattr(sizing, role) for role in Role if role != Role.TOTAL
        }
        following[Role.TOTAL] = sizing.length + sizing.past
        steps = {Role.BATCH: 1, Role.LENGTH: 3}
        steps[Role.SPATIAL] = STRIDE if sizing.spatial % STRIDE == 0 else 3
        sizes: Assignment = {}
        for variable, role in list(self._roles.items())[:: -1 if sizing.is_reversed else 1]:
            sizes[variable] = following[role]
            if sizing.distinct and self._solver.is_free(variable):
                following[role] += steps.get(role, 0)
        return sizes

    def _sizes(self, sizing: Sizing, sizes: Assignment) -> Sizes:
        shapes = {
            value.name or "": tuple(self._solver.size_of(dim, sizes) for dim in declared)
            for value, declared in self._declared.items()
        }
        by_role: dict[Role, int] = {}
        for variable, role in self._roles.items():
            if self._solver.is_free(variable):
                by_role[role] = min(sizes[variable], by_role.get(role, sizes[variable]))
        return Sizes(sizing, shapes, self._solver.concrete(sizes), by_role)


def _facts_with_rank(model: ir.Model, inputs: Sequence[ir.Value], rank: int) -> Facts:
    unranked = [value for value in inputs if value.shape is None]
    for value in unranked:
        value.shape = ir.Shape([None] * rank)
    facts = Facts(model)
    for value in unranked:
        value.shape = None
    return facts


def _is_dynamic(value: ir.Value) -> bool:
    return value.shape is not None and not value.shape.is_static()


def _declared(value: ir.Value, rank: int) -> list[Variable | int]:
    name = value.name or ""
    if value.shape is None:
        return [(name, axis) for axis in range(rank)]
    return [
        (dim if dim >= 0 else (name, axis)) if isinstance(dim, int) else dim.value or (name, axis)
        for axis, dim in enumerate(value.shape)
    ]


def _roles_in(node: ir.Node, facts: Facts) -> Iterator[tuple[Dim, Role]]:
    shapes = Operands(node, facts)
    first = shapes[0]
    for index in _CACHE_OPERANDS.get(node.op_type, ()):
        if len(shapes[index]) >= 4 and not _is_bias(node, index):
            yield shapes[index][-2], Role.PAST
    if node.op_type == "Concat" and len(first) >= 3 and _appends_to_cache(node):
        yield first[attribute(node, "axis", 0) % len(first)], Role.PAST
    elif node.op_type in _RECURRENT and len(first) == 3:
        time = attribute(node, "layout", 0) or 0
        yield from ((first[time], Role.LENGTH), (first[1 - time], Role.BATCH))
    elif len(first) >= 4 and any(part in node.op_type for part in _ON_IMAGES):
        yield from ((dim, Role.SPATIAL) for dim in first[2:])


def _is_bias(node: ir.Node, index: int) -> bool:
    """onnxruntime's Attention has one operand for its cache, where ONNX's has two."""
    return node.op_type == "Attention" and bool(node.domain) and index == 5


def _appends_to_cache(concat: ir.Node) -> bool:
    """Whether the first operand is a part of an input, and the result a part of an output."""
    source, results = operand(concat, 0), [concat.outputs[0]]
    while (node := source.producer()) is not None and node.op_type in _PACKING:
        source = operand(node, 0)
    for result in results:
        packing = (use.node for use in result.uses() if use.node.op_type in _PACKING)
        results += [node.outputs[0] for node in packing if node.outputs[0] not in results]
    return source.is_graph_input() and any(result.is_graph_output() for result in results)


def _role_by_position(places: Sequence[tuple[list[Variable | int], int]]) -> Role:
    if any(axis == 0 and len(declared) > 1 for declared, axis in places):
        return Role.BATCH
    declared, axis = places[0]
    is_state = (len(declared), axis) == (3, 1) and declared[0] in (2, 3, 4)  # layers, batch, hidden
    if is_state or (axis == 0 and not isinstance(declared[0], str)):
        return Role.BATCH
    if len(declared) > 5 or (len(declared) >= 4 and axis == 1):
        return Role.CHANNELS
    return Role.LENGTH
