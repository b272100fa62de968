"""The pairs family multiplies each matrix of a batch by its own transpose, in some places only.

Recommenders let their features interact so, and keep one triangle of the result:

    all = MatMul (x, Transpose (x))        ->    y = graphpass.pairs_0 (x)
    y = Gather (Flatten (all), places)
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.family import AnchorPass, require
from graphpass.backends.cpu.layouts import PANEL
from graphpass.backends.cpu.slots import SlottedAnchor, outline_anchor
from graphpass.graph.constants import Array, constant_array
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, optional_operand, sole_user
from graphpass.kernels.types import UnsupportedError
from graphpass.ops.axes import permutation
from graphpass.ops.kinds import RESHAPES
from graphpass.ops.standard import attribute, from_first, standard_op
from graphpass.passes.base import Context
from graphpass.passes.rewrite import single_use_producer
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Dim

_MAX_ROWS, _MAX_WIDTH = 64, 64
"""Each pair reads both of its rows anew, so a product of whole matrices wins on larger ones."""


@dataclass(frozen=True, kw_only=True)
class Pairs(SlottedAnchor):
    family = "pairs"
    variant = "picked"
    takes_epilogue = False

    rows: int
    width: int
    places: tuple[int, ...] = field(repr=False)
    """These are the positions in one flattened product that are kept, in their order."""

    def parameters(self) -> dict[str, object]:
        pitch = math.ceil(self.width / PANEL) * PANEL
        return {
            "rows": self.rows,
            "width": self.width,
            "pitch": pitch,
            "lefts": [place // self.rows * pitch for place in self.places],
            "rights": [place % self.rows * pitch for place in self.places],
        }


@dataclass(frozen=True)
class FusePairs(AnchorPass):
    """Give a kernel to products of small matrices with their transposes, of which half is read."""

    def run_on(self, context: Context, scope: Scope) -> None:
        for product in [node for node in scope.graph if standard_op(node) == "MatMul"]:
            source, swap = product.inputs[0], single_use_producer(product.inputs[1], "Transpose")
            if swap is None or swap.inputs[0] is not source or permutation(swap) != (0, 2, 1):
                continue
            try:
                anchor, moves = _find_pairs(product, context.facts)
            except UnsupportedError as error:
                context.remark(product, f"kernels do not support {error}")
                continue
            outline_anchor(context.model, scope, [swap, product, *moves], anchor, [source])
            context.count("products of pairs")
        if context.counts:
            context.drop_unread_constants()


class _Places(NamedTuple):
    """This tells where in one item's product each element of a value comes from."""

    positions: Array
    batch_axis: int
    """The positions have one element along it."""


def _find_pairs(product: ir.Node, facts: Facts) -> tuple[Pairs, list[ir.Node]]:
    """Return the anchor, and the ops after the product that make one row of each item."""
    source = facts[operand(product, 0)]
    require(source.dtype == ir.DataType.FLOAT and source.rank == 3, "pairs of anything but floats")
    batch, rows, width = source.shape or ()
    if not isinstance(rows, int) or not isinstance(width, int):
        raise UnsupportedError("pairs in matrices whose size is not known")
    require(rows <= _MAX_ROWS and 0 < width <= _MAX_WIDTH, "pairs in large matrices")

    places: _Places | None = _Places(np.arange(rows * rows).reshape(1, rows, rows), 0)
    moves, value = [], product.outputs[0]
    while places is not None and (node := sole_user(value)) and node.inputs[0] is value:
        moves.append(node)
        value, places = node.outputs[0], _moved(places, node, batch, facts)
        if places is not None and places.batch_axis == 0 and places.positions.ndim == 2:
            kept = tuple(places.positions[0].tolist())
            if PANEL <= len(kept) <= rows * (rows + 1) // 2:
                return Pairs(rows=rows, width=width, places=kept), moves
    raise UnsupportedError(f"pairs, unless from {PANEL} to half of them are picked into a row")


def _moved(places: _Places, node: ir.Node, batch: Dim, facts: Facts) -> _Places | None:
    """Follow an op that moves or picks elements by constants, and alike for every item."""
    positions, axis = places
    setting = constant_array(optional_operand(node, 1))
    if setting is None and len(node.inputs) > 1:
        return None
    if (order := permutation(node, positions.ndim)) is not None and len(order) == positions.ndim:
        return _Places(positions.transpose(order), order.index(axis))
    if standard_op(node) in RESHAPES:
        shape = facts[node.outputs[0]].shape or ()
        for new_axis in (index for index, dim in enumerate(shape) if dim == batch):
            others = (*shape[:new_axis], 1, *shape[new_axis + 1 :])
            sizes = [size for size in others if isinstance(size, int)]
            is_whole = len(sizes) == len(shape) and math.prod(sizes) == positions.size
            if is_whole and math.prod(sizes[:new_axis]) == math.prod(positions.shape[:axis]):
                return _Places(positions.reshape(sizes), new_axis)
    if setting is None or standard_op(node) not in ("Gather", "GatherND"):
        return None
    if node.op_type == "Gather":
        first, indices = from_first(attribute(node, "axis", 0), positions.ndim), [setting]
    else:
        first, indices = 0, list(np.moveaxis(np.atleast_1d(setting), -1, 0))
    if first <= axis < first + len(indices) or attribute(node, "batch_dims", 0):
        return None
    try:
        picked = positions[(slice(None),) * first + tuple(indices)]
    except IndexError:  # onnxruntime has to report it
        return None
    return _Places(picked, axis if axis < first else axis + picked.ndim - positions.ndim)
