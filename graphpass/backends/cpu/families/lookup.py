"""The lookup family copies rows of tables straight to their places in a Concat.

rows = Gather (table, ids)         ->    y = graphpass.lookup_0 (table, ids, x)
y = Concat <axis = 1> (x, rows)
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphpass.backends.cpu.family import AnchorPass
from graphpass.backends.cpu.slots import SlottedAnchor, outline_anchor
from graphpass.graph.constants import constant_tensor
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, operands, sole_user
from graphpass.ops.kinds import RESHAPES
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.base import Context
from graphpass.passes.precision import MARK
from graphpass.passes.rewrite import single_use_producer
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import static_size

_MAX_PARTS = 64
_MAX_ITEM_FLOATS = 2**20


@dataclass(frozen=True, kw_only=True)
class Lookup(SlottedAnchor):
    """`csrc/lookup/lookup.h` explains the slots and the fields."""

    family = "lookup"
    variant = "joined"
    takes_epilogue = False

    floats: tuple[int, ...]
    dims: tuple[int, ...]

    def parameters(self) -> dict[str, object]:
        return {"floats": list(self.floats), "dims": list(self.dims)}


@dataclass(frozen=True)
class FuseLookup(AnchorPass):
    """Make one kernel of a Concat of features, and the Gathers of the embeddings among them."""

    def run_on(self, context: Context, scope: Scope) -> None:
        facts = context.facts
        for concat in [node for node in scope.graph if standard_op(node) == "Concat"]:
            if (anchor := _anchor(concat, facts)) is None:
                continue
            paths = [_path_from_table(part, facts) for part in operands(concat)]
            gathered = sum(size for size, path in zip(anchor.floats, paths, strict=True) if path)
            # Otherwise, `fuse` gains more by writing the other parts in place.
            if 2 * gathered < sum(anchor.floats):
                continue
            by_slot: list[ir.Value | None] = []
            for part, path in zip(operands(concat), paths, strict=True):
                by_slot += operands(path[0])[::-1] if path else [part, None]
            nodes = [*(node for path in paths for node in path), concat]
            outline_anchor(context.model, scope, nodes, anchor, by_slot)
            context.count("lookups")
        if context.counts:
            context.drop_unread_constants()


def _anchor(concat: ir.Node, facts: Facts) -> Lookup | None:
    """Describe a Concat of floats along the second axis, of which only the batch may vary."""
    result = facts[concat.outputs[0]]
    dims = tuple(dim for dim in (result.shape or ())[:0:-1] if isinstance(dim, int))
    if result.dtype != ir.DataType.FLOAT or result.rank != len(dims) + 1 or len(dims) not in (1, 2):
        return None
    if attribute(concat, "axis") not in (1, -len(dims)) or len(concat.inputs) > _MAX_PARTS:
        return None
    floats = tuple(static_size((facts[part].shape or ())[1:]) or 0 for part in operands(concat))
    return (
        Lookup(floats=floats, dims=dims)
        if all(floats) and sum(floats) <= _MAX_ITEM_FLOATS
        else None
    )


def _path_from_table(part: ir.Value, facts: Facts) -> list[ir.Node]:
    """Return the Gather that gives the part whole rows for each item, and any reshapes after it."""
    value, reshapes = part, list[ir.Node]()
    while node := single_use_producer(value, *RESHAPES):
        if any(constant_tensor(setting) is None for setting in operands(node)[1:]):
            return []
        value, reshapes = operand(node, 0), [node, *reshapes]
    gather = single_use_producer(value, "Gather")
    if gather is None or attribute(gather, "axis", 0) != 0:
        return []
    table, indices = operands(gather)
    if constant_tensor(table) is None or not sole_user(table) or facts[table].rank != 2:
        return []
    if MARK.get(table):
        return []
    if (facts[table].shape or ())[1] == 1:  # onnxruntime is as fast on single numbers
        return []
    batch = (facts[part].shape or ())[:1]
    if facts[indices].dtype != ir.DataType.INT64 or (facts[indices].shape or ())[:1] != batch:
        return []
    return [gather, *reshapes]
