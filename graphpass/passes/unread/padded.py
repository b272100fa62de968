"""This module plans which nodes run on the live rows of a grid alone, and changes nothing."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphpass.graph.constants import constant_scalar, constant_tensor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import dependencies, dependents, operand, operands, reachable, users
from graphpass.ops.axes import Effect, effect_of, own_axes
from graphpass.ops.float16 import CARRIED
from graphpass.ops.kinds import RESHAPES
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.unread.attentions import MaskedAttention
from graphpass.passes.unread.demand import Demands, Part, Question, Shrinking, weights_of
from graphpass.passes.unread.emitter import Sizes
from graphpass.passes.unread.grid import Grid, Layout
from graphpass.shapes import dims
from graphpass.shapes.analysis import Facts
from graphpass.shapes.follow import Axes, spread

_KEEPING = (Effect.POINTWISE, Effect.PIECE, Effect.SELECT, Effect.PERMUTE)


class Masking(NamedTuple):
    """A Mul or a Where lets a row through only where its mask is set, or only where it is not."""

    mask: ir.Value
    passes_unset: bool


class Picking(NamedTuple):
    """A Slice or a kind of Gather reads the rows that it picks on these axes."""

    axes: list[int]


class Plan(Question):
    def __init__(
        self,
        scope: Scope,
        facts: Facts,
        sizes: Sizes,
        grid: Grid,
        attentions: Sequence[MaskedAttention],
        ignores_padding: bool = False,
    ) -> None:
        """With `ignores_padding`, plan as if nobody read the padded rows of the outputs."""
        self.scope, self.facts, self.sizes, self.grid = scope, facts, sizes, grid
        self._position = {node: index for index, node in enumerate(scope.graph)}
        by_numbers = (node for node in scope.graph if node.op_type != "Shape")
        self._late = dependents(by_numbers, (each.result for each in attentions))
        usable = [each for each in attentions if self._is_usable(each)]
        self._attention_of = {node: each for each in usable for node in each.nodes}
        results = ((each.result, self.part_of(each, each.result, as_key=False)) for each in usable)
        self.tokens = spread(scope.graph, facts, scope.opset, {v: p.axes for v, p in results if p})
        """The values after an attention that have a row for each token."""
        masked = {
            node.outputs[0]: self.tokens[operand(node, index)]
            for node in scope.graph
            for index in range(len(node.inputs) if node.op_type in ("Mul", "Where") else 0)
            if self.reading(node, index)
        }
        self._exposed = self.tokens.keys() - spread(scope.graph, facts, scope.opset, masked).keys()
        """Those in whose padded rows no mask has put a constant."""
        self.token_outputs = [value for value in scope.graph.outputs if value in self._exposed]
        self.outputs = {v: Part(self.tokens[v]) for v in self.token_outputs if ignores_padding}
        self.shrunk = {each.result for each in usable}
        self.demands = self.answer([*sizes.fixed, *self._attention_of])
        self.members = self.demands.members
        self.attentions = [each for each in usable if self._takes(each, self.demands)]
        self.results = {a.result: part for a in self.attentions if (part := self.queries_of(a))}
        """The part of each value that is packed."""
        for shrinking in self.members.values():
            self.results |= shrinking.results
        self.exits = {
            node: index
            for node, parts in self.demands.starts.items()
            for index in parts
            if node not in self._attention_of and node.inputs[index] in self.results
        }
        """The nodes that read some rows of a packed operand, which has this index."""

    @functools.cached_property
    def waiting(self) -> set[ir.Value]:
        """The values that cannot be computed before the live rows are known."""
        sources = [*self.results, *(each.result for each in self.attentions)]
        return dependents(self.scope.graph, sources)

    def in_order(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        """Sort nodes as the graph had them when it was planned."""
        return sorted(nodes, key=self._position.__getitem__)

    @property
    def work(self) -> int:
        """Return the multiply-adds that a dead row saves in products with weights."""
        nodes = [*self.members, *(node for each in self.attentions for node in each.nodes)]
        return sum(map(weights_of, nodes))

    @property
    def share(self) -> float:
        return self.work / (sum(map(weights_of, self.scope.graph)) or 1)

    def layout(self, value: ir.Value, axes: Axes) -> Layout:
        return Layout(self.facts[value].shape or (), axes)

    def part_of(self, attention: MaskedAttention, value: ir.Value, as_key: bool) -> Part | None:
        """Return the live rows of an attention's operand or result, if they can be packed."""
        roles, shape = attention.roles[value], self.facts[value].shape or ()
        axes = self.grid.axes(shape, roles.batch, roles.key if as_key else roles.query)
        return Part(axes) if axes and self.layout(value, axes).can_pack else None

    def queries_of(self, attention: MaskedAttention, demands: Demands | None = None) -> Part | None:
        """Return the part of the result, if only the queries of live rows are needed."""
        part = self.part_of(attention, attention.result, as_key=False)
        is_packed = (demands or self.demands)[attention.result] == part
        return part if is_packed and self.part_of(attention, attention.query, False) else None

    def packed_operands(
        self, attention: MaskedAttention, demands: Demands | None = None
    ) -> dict[ir.Value, Part]:
        is_key = {attention.key: True, attention.value: True}
        if self.queries_of(attention, demands):
            is_key[attention.query] = False
        parts = {value: self.part_of(attention, value, is_key[value]) for value in is_key}
        return {value: part for value, part in parts.items() if part}

    def reading(self, node: ir.Node, index: int) -> Masking | Picking | None:
        """Tell how a node comes to read only some rows of an operand."""
        value, op_type = operand(node, index), standard_op(node)
        others = [v for place, v in enumerate(node.inputs) if v is not None and place != index]
        if value not in self.tokens or not self.layout(value, self.tokens[value]).can_pack:
            return None
        if op_type == "Mul" or (op_type == "Where" and index):
            mask, shape = others[0], self.facts[value].shape
            if mask in self._late or self.facts[node.outputs[0]].shape != shape:
                return None
            if op_type == "Mul":
                found = self._token_mask(mask, self.layout(value, self.tokens[value]))
                if found is None or _shows_sign_of_zero(node.outputs[0]):
                    return None
                return Masking(found, passes_unset=False)
            is_varying = self.facts[mask].shape and constant_tensor(mask) is None
            return Masking(mask, passes_unset=index == 2) if is_varying else None
        if index or not self._late.isdisjoint(others):
            return None
        rank = self.facts[value].rank or 0
        if op_type in ("Gather", "Slice") and (axes := own_axes(node, rank, self.scope.opset)):
            return Picking(axes) if any(axis.index in axes for axis in self.tokens[value]) else None
        if op_type == "GatherND":
            depth = dims.static_size((self.facts[others[0]].shape or ())[-1:]) or rank
            return Picking([*range(attribute(node, "batch_dims", 0) + depth)])
        return Picking([*range(rank)]) if op_type == "GatherElements" else None

    def obstacles(self) -> list[ir.Node]:
        """Return the nodes that read all rows of the tokens, and not for the sake of a result."""
        return [
            node
            for node in self.scope.graph
            if any(value in self._exposed for value in dependencies(node))
            and not any(value in self.tokens for value in node.outputs)
            and node.op_type != "Shape"
            and node not in self._attention_of
            and node not in self.demands.starts
        ]

    def _is_usable(self, attention: MaskedAttention) -> bool:
        if any(node in self.sizes.fixed or CARRIED.is_set(node) for node in attention.nodes):
            return False
        keys = (self.part_of(attention, v, as_key=True) for v in (attention.key, attention.value))
        return all(keys) and self._late.isdisjoint(attention.masks)

    def _takes(self, attention: MaskedAttention, demands: Demands) -> bool:
        """Tell whether the attention can run on one sequence at a time."""
        if self.queries_of(attention, demands):
            return True
        shape = self.facts[attention.result].shape or ()
        return all(map(dims.is_positive, shape)) and not attention.pairs_tokens

    def reads(self, node: ir.Node, demands: Demands) -> Mapping[int, Part]:
        inputs = {index: value for index, value in enumerate(node.inputs) if value is not None}
        attention = self._attention_of.get(node)
        if attention is None:
            read = (index for index in inputs if self.reading(node, index))
            return {index: Part(self.tokens[inputs[index]]) for index in [*read][:1]}
        if not self._takes(attention, demands):
            return {}
        parts = self.packed_operands(attention, demands)
        return {index: parts[value] for index, value in inputs.items() if value in parts}

    def fits(self, node: ir.Node, shrinking: Shrinking, demands: Demands) -> bool:
        parts = [(operand(node, index), part) for index, part in shrinking.operands.items()]
        parts += shrinking.results.items()
        return all(self.layout(value, part.axes).can_pack for value, part in parts)

    def _token_mask(self, mask: ir.Value, layout: Layout) -> ir.Value | None:
        """Return one number for each token, such that the mask is 0 wherever that is."""

        def factors(value: ir.Value) -> list[ir.Value]:
            node = value.producer()
            if node is None or standard_op(node) not in ("Cast", "Expand", "Mul"):
                return []
            if node.op_type == "Cast":
                types = self.facts[operand(node, 0)].dtype, self.facts[value].dtype
                return operands(node) if _keeps_zeros(*types) else []
            return operands(node) if node.op_type == "Mul" else operands(node)[:1]

        grid = layout.without_features().shape
        shapes = {
            v: self.facts[v].shape for v in reachable([mask], factors) if not constant_tensor(v)
        }
        return next(
            (v for v, own in shapes.items() if own and dims.padded(own, len(grid)) == grid), None
        )


def _shows_sign_of_zero(product: ir.Value) -> bool:
    """A dead row decides the sign of its zeros, and a division by them would show it."""

    def copies(value: ir.Value) -> list[ir.Value]:
        keeping = (n for n in users(value) if effect_of(n) in _KEEPING or n.op_type in RESHAPES)
        return [result for node in keeping for result in node.outputs]

    uses = (use for value in reachable([product], copies) for use in value.uses())
    return any(
        (node.op_type, index) in (("Div", 1), ("Reciprocal", 0))
        or (node.op_type == "Pow" and (constant_scalar(node.inputs[1]) or 0) <= 0)
        for node, index in uses
    )


def _keeps_zeros(source: ir.DataType | None, target: ir.DataType | None) -> bool:
    """Tell whether a Cast gives 0 for 0 alone."""
    if source is None or target is None:
        return False
    is_whole = source == ir.DataType.BOOL or source.is_integer()
    return is_whole and (target == ir.DataType.BOOL or target.is_floating_point())
