"""A model of tabular data looks each column of its ids up in a table of its own.

Tables of several lengths stay apart. Keeping each id within its own would take more ops, which on a
large batch cost more than the one Gather saves.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphpass.graph.constants import Array, constant_number, constant_tensor
from graphpass.graph.tensors import derived_tensor
from graphpass.graph.walk import operand, operands, sole_user
from graphpass.ops import versions
from graphpass.ops.kinds import RESHAPES
from graphpass.ops.standard import attribute, from_first, produced_by, standard_op
from graphpass.passes.base import Context, Pass, option
from graphpass.passes.cuts import cut_of
from graphpass.passes.rewrite import Rewriter, apply_rules, single_use_producer
from graphpass.shapes.analysis import Facts

_MIN_WIDTH = 4
"""Shorter rows are copied in less time than their place takes to compute."""
_MAX_TABLE_BYTES = 2**26
"""The joined table passes through memory whole."""


class _Lookup(NamedTuple):
    ids: ir.Value
    column: int
    table: ir.TensorProtocol
    scale: float | None

    def rows(self) -> Array:
        rows: Array = self.table.numpy()
        if self.scale is None:
            return rows
        with np.errstate(all="ignore"):
            return rows * np.float32(self.scale)


@dataclass(frozen=True)
class JoinLookups(Pass):
    """Make one Gather of the lookups that a Concat joins, if their tables have one shape.

    Before:  y = Concat<axis=1>(Gather(a, ids[:, 0]), Gather(b, ids[:, 1]), ...)
    After:   y = Flatten(Gather([a[0]; b[0]; ...; a[1]; b[1]; ...], ids * n + [0, 1, ...]))
    """

    min_tables: int = option(6, "fewer do not repay computing the rows")

    def alternatives(self) -> list[None]:
        return [None]

    def run(self, context: Context) -> None:
        apply_rules(context, {"Concat": [self._join]}, "lookups joined")

    def _join(self, rewriter: Rewriter, concat: ir.Node) -> ir.Value | None:
        facts = rewriter.facts
        rank = facts[concat.outputs[0]].rank
        if rewriter.scope.opset < versions.INTEGER_CLIP or rank not in (2, 3):
            return None
        if from_first(attribute(concat, "axis"), rank) != 1:
            return None
        lookups = {part: found for part in operands(concat) if (found := _lookup(part, facts))}

        def kind(part: ir.Value) -> tuple[ir.Value, object] | None:
            found = lookups.get(part)
            return found and (found.ids, found.table.shape.numpy())

        parts: list[ir.Value] = []
        for key, group in itertools.groupby(operands(concat), kind):
            run = list(group)
            if key is None or len(run) < max(self.min_tables, 2):
                parts += run
                continue
            rows = _gather_all(rewriter, [lookups[part] for part in run])
            parts.append(rows if rank == 3 else rewriter.op("Flatten", rows))
        if not rewriter.created:
            return None
        return parts[0] if len(parts) == 1 else rewriter.concat(parts, 1)


def _lookup(part: ir.Value, facts: Facts) -> _Lookup | None:
    """Match a row of a table for each id of a column, perhaps reshaped and scaled."""
    value, scale = part, None
    while (node := single_use_producer(value, "Mul", *RESHAPES)) is not None:
        value = operand(node, 0)
        if node.op_type == "Mul":
            value, factor = sorted(operands(node), key=lambda v: constant_tensor(v) is not None)
            if scale is not None or (scale := constant_number(factor, rank=2)) is None:
                return None
    gather = single_use_producer(value, "Gather")
    if gather is None or attribute(gather, "axis", 0) != 0 or not sole_user(operand(gather, 0)):
        return None
    table, column = constant_tensor(gather.inputs[0]), _column(operand(gather, 1), facts)
    if table is None or column is None:
        return None
    if table.dtype != ir.DataType.FLOAT or len(table.shape) != 2:
        return None
    if not 0 < table.nbytes <= _MAX_TABLE_BYTES or table.shape.numpy()[1] < _MIN_WIDTH:
        return None
    items, width = (facts[column[0]].shape or ())[0], table.shape[1]
    if facts[part].shape not in ((items, width), (items, 1, width)):
        return None
    return _Lookup(*column, table, scale)


def _column(value: ir.Value, facts: Facts) -> tuple[ir.Value, int] | None:
    """Return the matrix of ids of which the value is one column, and which that is."""
    while (node := value.producer()) is not None and standard_op(node) in RESHAPES:
        value = operand(node, 0)
    gather, cut = produced_by(value, "Gather"), cut_of(value, facts)
    if gather is not None and attribute(gather, "axis", 0) in (1, -1):
        ids, picked = operand(gather, 0), facts[operand(gather, 1)].ints or []
    elif cut is not None and (cut.axis, cut.length) == (1, 1):
        ids, picked = cut.source, [cut.start]
    else:
        return None
    is_matrix = facts[ids].rank == 2 and facts[ids].dtype in (ir.DataType.INT64, ir.DataType.INT32)
    return (ids, picked[0]) if is_matrix and len(picked) == 1 else None


def _gather_all(rewriter: Rewriter, lookups: Sequence[_Lookup]) -> ir.Value:
    ids, columns = lookups[0].ids, [lookup.column for lookup in lookups]
    fact = rewriter.facts[ids]
    if columns != list(range(len(columns))) or (fact.shape or ())[1] != len(columns):
        ids = rewriter.op("Gather", ids, rewriter.ints(columns), axis=1)
    if fact.dtype != ir.DataType.INT64:
        ids = rewriter.op("Cast", ids, to=ir.DataType.INT64)
    count, (length, width) = len(lookups), lookups[0].table.shape.numpy()
    shape = (length * count, width)

    def interleaved() -> Array:
        return np.stack([lookup.rows() for lookup in lookups], axis=1).reshape(shape)

    # In this order, an id is negative or out of range for the whole if it is for its own table.
    # The Clip only keeps the product from wrapping around.
    low, high, step = (rewriter.scalar(n, ir.DataType.INT64) for n in (-length - 1, length, count))
    first_rows = rewriter.op("Mul", rewriter.op("Clip", ids, low, high), step)
    rows = rewriter.op("Add", first_rows, rewriter.ints(range(count)))
    table = rewriter.constant(derived_tensor(interleaved, ir.DataType.FLOAT, shape))
    return rewriter.op("Gather", table, rows)
