"""Some Transposes move no data, and others cancel across pointwise ops."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_tensor
from graphpass.graph.edit import remove_nodes, remove_orphans, replace_value, take_identity
from graphpass.graph.scope import Scope
from graphpass.graph.tensors import LARGE_BYTES
from graphpass.graph.walk import operand, operands, reachable, sole_user, users
from graphpass.ops import versions
from graphpass.ops.axes import POINTWISE, permutation
from graphpass.ops.purity import is_pure, is_rewritable
from graphpass.ops.quantization import borders_quantization
from graphpass.ops.standard import produced_by, standard_op
from graphpass.runtime.evaluate import FOLDABLE_DTYPES
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import static_size


def moves_only_unit_axes(node: ir.Node, facts: Facts) -> bool:
    """Tell whether the node is a Transpose that leaves the elements in their order."""
    shape = facts[operand(node, 0)].shape if node.op_type == "Transpose" else None
    order = None if shape is None else permutation(node, len(shape))
    if shape is None or order is None or len(order) != len(shape):
        return False
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


def _border(region: list[ir.Node]) -> tuple[list[ir.Value], list[ir.Node]]:
    """Return the sources and the readers of a region, which change as others are rebuilt."""
    members = set(region)
    read = dict.fromkeys(value for node in region for value in operands(node))
    readers = dict.fromkeys(user for node in region for user in users(node.outputs[0]))
    return [v for v in read if v.producer() not in members], [
        r for r in readers if r not in members
    ]


def cancel_transposes(scope: Scope, facts: Facts) -> int:
    """Run pointwise regions that lie between inverse Transposes in the outer layout.

    Return the number of regions.
    """
    if scope.opset < versions.BROADCASTING:
        return 0
    position = {node: index for index, node in enumerate(scope.graph)}
    seen: set[ir.Node] = set()

    def is_free(node: ir.Node) -> bool:
        is_member = node.graph is scope.graph and node.op_type in POINTWISE and is_rewritable(node)
        return is_member and node not in seen

    def neighbours(node: ir.Node) -> Iterator[ir.Node]:
        producers = (v.producer() for v in operands(node) if not _is_scalar(v, facts))
        return filter(is_free, [*filter(None, producers), *users(node.outputs[0])])

    regions = []
    for node in scope.graph:
        start = operand(node, 0).producer() if standard_op(node) == "Transpose" else None
        if start is not None and is_free(start):
            regions.append(sorted(reachable([start], neighbours), key=position.__getitem__))
            seen.update(regions[-1])
    cancelled = 0
    for region in regions:
        if (order := _common_order(region, facts)) is not None:
            _rebuild(scope, region, order)
            cancelled += 1
    return cancelled


def _is_scalar(value: ir.Value, facts: Facts) -> bool:
    return static_size(facts[value].shape) == 1


def _order_of(node: ir.Node | None) -> list[int]:
    """Return the permutation of a Transpose that may go, or an empty list."""
    order = permutation(node)
    return list(order) if node and order and not borders_quantization(node) else []


def _common_order(region: list[ir.Node], facts: Facts) -> list[int] | None:
    """Return the permutation by which every result leaves, if it undoes that of every source."""
    (sources, readers), graph = _border(region), region[0].graph
    order = _order_of(readers[0]) if readers else []
    if not order or any(
        _order_of(reader) != order or reader.graph is not graph for reader in readers
    ):
        return None
    if any(node.outputs[0].is_graph_output() for node in region):
        return None
    inverse, has_transpose = np.argsort(order).tolist(), False
    for source in sources:
        rank = facts[source].rank
        if _order_of(source.producer()) == inverse:
            has_transpose = True
        elif (
            rank is None
            or rank > len(order)
            or (not _is_scalar(source, facts) and not _is_movable_constant(source))
        ):
            return None
    return order if has_transpose else None


def _is_movable_constant(value: ir.Value) -> bool:
    tensor = constant_tensor(value)
    if tensor is None or tensor.dtype not in FOLDABLE_DTYPES:
        return False
    return tensor.nbytes < LARGE_BYTES or sole_user(value) is not None


def _rebuild(scope: Scope, region: list[ir.Node], order: list[int]) -> None:
    sources, readers = _border(region)
    constants = Builder(scope, before=region[0])
    copies: dict[ir.Value | None, ir.Value] = {}
    for source in sources:
        transpose, tensor = produced_by(source, "Transpose"), constant_tensor(source)
        if transpose is not None and _order_of(transpose) == np.argsort(order).tolist():
            copies[source] = operand(transpose, 0)
        elif tensor is not None and tensor.size != 1:
            padded = np.array(tensor.numpy(), ndmin=len(order))
            copies[source] = constants.constant(padded.transpose(order).copy())
    for node in region:
        inputs = [copies.get(value, value) for value in node.inputs]
        copy = Builder(scope, before=node).like(node, inputs)
        take_identity(node, copy)
        copies[node.outputs[0]] = copy.outputs[0]
    for reader in readers:
        replace_value(scope, reader.outputs[0], copies[reader.inputs[0]])
    remove_nodes(scope.graph, [*readers, *region])
    remove_orphans(sources, is_pure)
