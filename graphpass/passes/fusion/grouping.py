"""This module decides which nodes form a fusion group."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphpass.graph.constants import constant_derived
from graphpass.graph.partition import Cluster, Partition
from graphpass.graph.scope import GROUP_DOMAIN, Scope
from graphpass.graph.walk import is_read_only_by, is_used, operands, users
from graphpass.kernels.anchor import takes_epilogue
from graphpass.kernels.backend import Backend, FusionLimits
from graphpass.kernels.formulas import CONTRIB_FORMULAS
from graphpass.kernels.rows import ROW_FORMULAS
from graphpass.kernels.support import is_cheap, why_unsupported
from graphpass.kernels.types import is_float
from graphpass.ops import versions
from graphpass.ops.axes import POINTWISE, Effect, ops_with
from graphpass.ops.contrib import contrib_op
from graphpass.ops.kinds import REDUCTIONS
from graphpass.ops.standard import standard_op
from graphpass.passes.base import Context
from graphpass.passes.fusion.row_groups import has_long_rows, keeps_rows, row_of, row_scalars
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Shape, padded, spelled, static_size

_PIECEWISE = ops_with(Effect.PIECE)
_NORMS = frozenset({"InstanceNormalization", "LayerNormalization", "RMSNormalization"})
"""A kernel beats onnxruntime's even for one of these alone."""


def plan_groups(
    context: Context,
    scope: Scope,
    remark: Callable[[ir.Node, str], None] = lambda node, reason: None,
    single_ops: bool = False,
) -> list[list[ir.Node]]:
    """Return the groups worth a kernel, each in the graph's order. The graph is not changed."""
    model, facts, backend = context.model, context.facts, context.target.backend
    candidates = list(_candidates(scope, facts, backend, remark))
    anchors = [node for node in scope.graph if takes_epilogue(model, node)]
    if not candidates and not anchors:
        return []
    regions = _Grouper(scope, facts, backend.limits, candidates).regions(anchors)
    groups = [region for region in regions if _computes_floats(region, facts)]
    grouped = {node for group in groups for node in group}
    for node in (*anchors, *candidates):
        if node in grouped:
            continue
        is_forced = single_ops and node.op_type not in _PIECEWISE and node.op_type not in REDUCTIONS
        if node.domain == GROUP_DOMAIN or node.op_type in _NORMS or is_forced:
            groups.append([node])
        elif _computes_floats([node], facts):
            shape = spelled(facts[node.outputs[0]].shape)
            remark(node, f"no neighbour of its shape, {shape}, can form a group with it")
    return groups


def _candidates(
    scope: Scope, facts: Facts, backend: Backend, remark: Callable[[ir.Node, str], None]
) -> Iterator[ir.Node]:
    precomputed = constant_derived(scope.graph)
    claimed = backend.left_to_runtime(scope.graph, facts)
    min_row, takes_float16 = backend.limits.min_row, backend.limits.takes_float16
    fusable = POINTWISE | _PIECEWISE | ROW_FORMULAS.keys()
    for node in scope.graph:
        is_fusable = standard_op(node) in fusable or contrib_op(node) in CONTRIB_FORMULAS
        if not is_fusable or node in precomputed:
            continue
        if scope.opset < versions.EXPAND:
            remark(node, f"groups need opset {versions.EXPAND} or later, and not {scope.opset}")
        elif node in claimed:
            remark(node, "onnxruntime fuses it with its neighbours itself")
        elif (reason := why_unsupported(node, facts, scope.opset, takes_float16)) is not None:
            remark(node, reason)
        elif node.op_type in ROW_FORMULAS and not has_long_rows(node, facts, scope.opset, min_row):
            row = spelled(row_of(node, facts, scope.opset))
            remark(node, f"its rows of {row} are shorter than {min_row}, or unlike its operands")
        else:
            yield node


def _computes_floats(region: list[ir.Node], facts: Facts) -> bool:
    """Groups of integers alone are mostly shape arithmetic, which onnxruntime has to see."""
    computing = (node for node in region if node.op_type not in _PIECEWISE)
    values = (value for node in computing for value in (*operands(node), *node.outputs))
    return any(is_float(facts[value].dtype) for value in values)


@dataclass(frozen=True)
class _Group:
    map_shape: Shape
    """The shape that the kernel loops over."""
    reads: int
    row: Shape = ()
    """The last axes, which its reductions run over."""
    has_pieces: bool = False


class _Grouper:
    """The grouper walks backwards, and lets the consumers of each node absorb it."""

    def __init__(
        self, scope: Scope, facts: Facts, limits: FusionLimits, candidates: list[ir.Node]
    ) -> None:
        self._facts, self._limits = facts, limits
        self._partition = Partition(scope.graph)
        self._candidates = [node for node in candidates if self._may_join(node)]
        self._row_scalars = row_scalars(self._candidates)
        self._groups = {
            self._partition[node]: _Group(
                self._map_shape(node),
                len(node.inputs),
                row_of(node, facts, scope.opset),
                node.op_type in _PIECEWISE,
            )
            for node in self._candidates
        }

    def regions(self, anchors: list[ir.Node]) -> list[list[ir.Node]]:
        for node in self._candidates:
            if node.op_type == "Concat":
                self._partition.seal_outputs(self._partition[node])
        # A merge that would close a cycle can become legal once the clusters on it have merged.
        while sum(self._absorb(node) for node in reversed(self._candidates)):
            pass
        for node in reversed(anchors):
            self._attach(node)
        return self._partition.regions()

    def _attach(self, anchor: ir.Node) -> None:
        """Let one group finish the anchor's tiles. It takes nothing more after that."""
        shape = self._facts[anchor.outputs[0]].shape
        for consumer in self._consumers(anchor):
            group = self._groups[consumer]
            fits = shape is not None and _may_be_equal(shape, group.map_shape)
            is_plain = not group.row and all(node.op_type != "Split" for node in consumer.nodes)
            if fits and is_plain and self._partition.merge(self._partition[anchor], consumer):
                del self._groups[consumer]
                return

    def _may_join(self, node: ir.Node) -> bool:
        if any(self._facts[value].contents is not None for value in node.outputs):
            return False
        pieces = {"Split": node.outputs, "Concat": operands(node)}.get(node.op_type, [])
        shapes = [self._facts[value].shape or () for value in pieces if is_used(value)]
        return all(_may_be_equal(shape, shapes[0]) for shape in shapes)

    def _map_shape(self, node: ir.Node) -> Shape:
        used = [value for value in node.outputs if is_used(value)] or node.outputs
        maps_input = node.op_type == "Concat" or node.op_type in ROW_FORMULAS
        return self._facts[(operands(node) if maps_input else used)[0]].shape or ()

    def _consumers(self, node: ir.Node) -> list[Cluster]:
        """Return the other groups that read the node, earliest first."""
        readers = (user for value in node.outputs for user in users(value))
        clusters = {self._partition[user] for user in readers if user.graph is node.graph}
        clusters.discard(self._partition[node])
        groups = (c for c in clusters if c in self._groups and not _is_lone_reduction(c))
        return sorted(groups, key=lambda c: c.rank)

    def _absorb(self, node: ir.Node) -> bool:
        if node.op_type == "Split":
            return self._absorb_split(node)
        merged = False
        for consumer in self._consumers(node):
            if self._fits(node, consumer) and not self._is_split_source(node, consumer):
                merged |= self._merge(self._partition[node], consumer)
        return merged

    def _is_split_source(self, node: ir.Node, consumer: Cluster) -> bool:
        """A Split reads memory, so only `_absorb_split` may put its producer in a group."""
        readers = users(node.outputs[0])
        return any(user.op_type == "Split" and user in consumer.nodes for user in readers)

    def _fits(self, node: ir.Node, consumer: Cluster) -> bool:
        own = self._partition[node]
        map_shape = self._groups[consumer].map_shape
        is_same_map = _may_be_equal(self._groups[own].map_shape, map_shape)
        if node.op_type in REDUCTIONS:  # its result has no place in memory
            return is_same_map and is_read_only_by(node, consumer.nodes)
        if is_same_map and node not in self._row_scalars:
            return True
        # A smaller producer is computed again for each element that it is broadcast to.
        if len(own.nodes) > 1 or not is_read_only_by(node, consumer.nodes):
            return False
        size = static_size(map_shape)
        is_small = size is not None and size <= self._limits.small_map
        if node.op_type not in POINTWISE:
            return False
        return is_small or node in self._row_scalars or is_cheap(node, self._facts)

    def _absorb_split(self, split: ir.Node) -> bool:
        """Take a Split, and the ops that feed only it, if one group reads all of its pieces."""
        own, consumers = self._partition[split], self._consumers(split)
        if len(own.nodes) > 1 or len(consumers) != 1 or own.users[consumers[0]]:
            return False
        (consumer,) = consumers
        piece, group = self._groups[own], self._groups[consumer]
        if not is_read_only_by(split, consumer.nodes) or self._is_split_source(split, consumer):
            return False
        if group.row or not _may_be_equal(piece.map_shape, group.map_shape):
            return False
        spare = self._limits.max_reads - group.reads - len(split.outputs)
        if spare < 0:
            return False

        cone = self._cone(split, max_reads=spare // len(split.outputs))
        for node in cone:
            del self._groups[self._partition[node]], self._groups[own]
            own = self._partition.merge(self._partition[node], own) or own
            self._groups[own] = piece
        reads = len(split.outputs) * (1 + sum(len(node.inputs) for node in cone))
        self._groups[own] = replace(piece, reads=reads)
        self._partition.seal_inputs(own)
        return self._merge(own, consumer)

    def _cone(self, split: ir.Node, max_reads: int) -> list[ir.Node]:
        """Return the pointwise ops that the Split can move above, each after all that read it."""
        whole = self._facts[operands(split)[0]].shape or ()
        members = [split]
        for member in members:
            for node in (value.producer() for value in operands(member)):
                if (
                    node is not None
                    and node not in members
                    and node.graph is split.graph
                    and standard_op(node) in POINTWISE
                    and self._partition[node] in self._groups
                    and len(self._partition[node].nodes) == 1
                    and len(node.inputs) <= max_reads
                    and is_read_only_by(node, members)
                    and (_may_be_equal(self._map_shape(node), whole) or is_cheap(node, self._facts))
                ):
                    members.append(node)
                    max_reads -= len(node.inputs)
        return members[1:]

    def _merge(self, source: Cluster, consumer: Cluster) -> bool:
        above, below = self._groups[source], self._groups[consumer]
        row, has_pieces = above.row or below.row, above.has_pieces or below.has_pieces
        group = _Group(below.map_shape, above.reads + below.reads, row, has_pieces)
        if group.reads > self._limits.max_reads or (
            row and (has_pieces or below.row not in ((), row))
        ):
            return False
        # What comes before a reduction along one axis may have any shape that broadcasts to it.
        watched: list[ir.Node] = []
        if above.row:
            watched += consumer.nodes
        if len(row) > 1:
            watched += source.nodes
        if not all(keeps_rows(node, row, self._facts) for node in watched):
            return False
        if (merged := self._partition.merge(source, consumer)) is None:
            return False
        del self._groups[source], self._groups[consumer]
        self._groups[merged] = group
        return True


def _is_lone_reduction(cluster: Cluster) -> bool:
    """Kernels store whole rows, so a reduction cannot be what a group ends with."""
    return len(cluster.nodes) == 1 and cluster.nodes[0].op_type in REDUCTIONS


def _may_be_equal(a: Shape, b: Shape) -> bool:
    """Take a dynamic dim to be more than 1. The kernel is right either way, only slower."""
    rank = max(len(a), len(b))
    return all(
        x == y or (1 not in (x, y) and not (isinstance(x, int) and isinstance(y, int)))
        for x, y in zip(padded(a, rank), padded(b, rank), strict=True)
    )
