"""The sizes at which a model changes its behaviour: cut-offs, windows, and the ends of tables."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphpass.graph.dataflow import downstream
from graphpass.graph.walk import dependents, nested_graphs, nested_nodes, operands, optional_operand
from graphpass.ops import pointwise
from graphpass.ops.standard import attribute
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Dim
from graphpass.verify.boundaries import constant_numbers
from graphpass.verify.inputs.constraints import Operands

MAX_SIZE = 2**24
"""A larger constant stands for "no bound"."""

_COUNTING = frozenset({"CumSum", "Range", "ReduceSum"})
_BOUNDING = pointwise.PREDICATES | {"Add", "Clip", "Div", "Max", "Min", "Mod", "Sub"}
_MOVING = frozenset(
    "Abs Cast Concat Expand Gather Identity Mul Neg Reshape Slice Squeeze Unsqueeze".split()
)
_SELECTING = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})
_ROTARY_TABLES = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}


class Use(enum.Enum):
    """What a model does with a bound."""

    CUT_OFF = enum.auto()
    EXACT = enum.auto()
    """The model tests for this very size."""
    OFFSET = enum.auto()
    """The model shifts or divides a size by it, which may make a window, or be folded away."""
    TABLE = enum.auto()
    """The model has a table of this length, past which it is likely to fail."""
    CAP = enum.auto()
    """The model keeps at most so many of the results that the data selects, such as boxes."""


_USES = {"Equal": Use.EXACT, **dict.fromkeys(("Add", "Div", "Mod", "Sub"), Use.OFFSET)}


@dataclass(frozen=True)
class SizeLimit:
    bound: int
    dim: Dim | None
    """The size that meets the bound. None stands for any."""
    use: Use = Use.CUT_OFF


def size_limits(model: ir.Model, facts: Facts) -> set[SizeLimit]:
    """The model's functions have to be inlined."""
    nodes, counts, found = _live_nodes(model), set[ir.Value](), set[SizeLimit]()
    selections = [value for node in nodes if node.op_type in _SELECTING for value in node.outputs]
    selected = downstream(model.graph, selections) if selections else set()
    for node in nodes:
        for limit in _limits_of(node, facts, counts):
            is_cap = node.op_type == "Slice" and limit.use == Use.CUT_OFF
            found.add(
                replace(limit, use=Use.CAP) if is_cap and node.inputs[0] in selected else limit
            )
        if _gives_counts(node, facts, counts):
            counts.update(node.outputs)
    return {
        limit for limit in found if 1 < limit.bound <= MAX_SIZE and not isinstance(limit.dim, int)
    }


def _live_nodes(model: ir.Model) -> list[ir.Node]:
    """Return those between the inputs and the outputs. The others only unpack weights, or idle."""
    graphs = list(nested_graphs(model.graph))
    reached = dependents(nested_nodes(model.graph), (v for graph in graphs for v in graph.inputs))
    nodes = [node for node in nested_nodes(model.graph) if not reached.isdisjoint(node.outputs)]
    needed = {value for graph in graphs for value in graph.outputs}
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(operands(node))
    return [node for node in nodes if not needed.isdisjoint(node.outputs)]


def _gives_counts(node: ir.Node, facts: Facts, counts: set[ir.Value]) -> bool:
    """Counts are sizes and positions, and what is computed from them alone."""
    if node.op_type in ("Range", "Shape", "Size"):
        return True
    if node.op_type in _COUNTING:
        dtype = facts[node.outputs[0]].dtype
        return dtype is not None and dtype.is_integer()
    if node.op_type in _MOVING - {"Concat", "Mul"}:
        return node.inputs[0] in counts
    return node.op_type in _BOUNDING | _MOVING and not counts.isdisjoint(operands(node))


def _limits_of(node: ir.Node, facts: Facts, counts: set[ir.Value]) -> Iterator[SizeLimit]:
    for name in node.attributes:
        if "window" in name and isinstance(size := attribute(node, name), int):
            yield SizeLimit(size, None)
    if node.op_type == "Slice":
        yield from _cut_offs(node, facts)
    elif node.op_type == "NonMaxSuppression":
        yield from (SizeLimit(n, None, Use.CAP) for n in _bounds(optional_operand(node, 2), facts))
    elif node.op_type == "Trilu":
        yield from (SizeLimit(bound, None) for bound in _bounds(optional_operand(node, 1), facts))
    elif node.op_type == "Gather" and node.inputs[1] in counts:
        if isinstance(rows := Operands(node, facts).size(0, attribute(node, "axis", 0)), int):
            yield from (SizeLimit(rows, d, Use.TABLE) for d in _sizes_in(node.inputs[1], facts))
    elif node.op_type in _ROTARY_TABLES:
        if isinstance(rows := Operands(node, facts).size(_ROTARY_TABLES[node.op_type], 0), int):
            yield SizeLimit(rows, None, Use.TABLE)
    elif node.op_type in _BOUNDING:
        for count in counts.intersection(operands(node)):
            bounds = (n for v in operands(node) if v is not count for n in _bounds(v, facts))
            for bound in bounds:
                for dim in _sizes_in(count, facts):
                    yield SizeLimit(bound, dim, _USES.get(node.op_type, Use.CUT_OFF))


def _cut_offs(node: ir.Node, facts: Facts) -> Iterator[SizeLimit]:
    """A Slice cuts a dynamic axis at a constant, or a table at a dynamic size."""

    def parameter(name: str, index: int) -> tuple[Dim | None, ...]:
        value = optional_operand(node, index)
        return tuple(attribute(node, name) or (value and facts[value].elements) or ())

    starts, ends = parameter("starts", 1), parameter("ends", 2)
    axes = parameter("axes", 3) or range(len(ends))
    for axis, *bounds in zip(axes, starts, ends, strict=False):
        size = Operands(node, facts).size(0, axis)
        for bound in bounds:
            if isinstance(bound, int):
                yield SizeLimit(abs(bound), size)
            elif isinstance(size, int):
                yield SizeLimit(size, bound, Use.TABLE)


def _bounds(value: ir.Value | None, facts: Facts) -> list[int]:
    numbers = (value and facts[value].ints) or constant_numbers(value)
    return [abs(int(number)) for number in numbers if number == int(number)]


def _sizes_in(count: ir.Value | None, facts: Facts) -> list[Dim | None]:
    """A size is its own contents, and positions reach as far as their axis is long."""
    fact = facts[count] if count else None
    if fact is None or fact.shape is None:
        return [None]
    if fact.contents is not None:
        return list(fact.contents)
    return [*(dim for dim in fact.shape[-2:] if not isinstance(dim, int)), None]
