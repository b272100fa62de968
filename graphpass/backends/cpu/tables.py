"""Under `--precision`, an embedding table is stored as integers, and a lookup widens its rows.

    Gather (table, ids)    ->    Cast (Gather (integers, ids)) * Gather (scales, ids) * factors

A table that a matmul reads too is stored once, as that matmul's weights: see `tied_embeddings`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from graphpass.backends.cpu.formats import INT8, INT16
from graphpass.graph.builder import Builder
from graphpass.graph.constants import Array, constant_tensor
from graphpass.graph.edit import replace_node
from graphpass.graph.scope import Scope
from graphpass.graph.tensors import derived_tensor
from graphpass.graph.walk import operand, users
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.base import Context, Pass
from graphpass.passes.precision import MARK, SAFE_BITS, Layer, NumberType

_MIN_ITEMS, _MIN_WIDTH = 2**16, 64
"""A smaller table saves little, and with shorter rows the further ops would take too long."""
_BLOCKS = range(32, 65)


def is_lookup(node: ir.Node) -> bool:
    """Whether it takes rows from a large matrix of constant floats."""
    if standard_op(node) != "Gather" or attribute(node, "axis", 0) != 0:
        return False
    table = constant_tensor(operand(node, 0))
    if table is None or table.dtype != ir.DataType.FLOAT or len(table.shape) != 2:
        return False
    return table.size >= _MIN_ITEMS and table.shape.numpy()[1] >= _MIN_WIDTH


def add_tables(
    layers: dict[ir.Value | ir.Node | None, Layer], scopes: Sequence[Scope], least_bits: int
) -> None:
    """Make a layer of each table, or join its lookups to the products that read it too."""
    forms: dict[NumberType, float] = {f: 0 for f in (INT16, INT8) if f.bits >= least_bits}
    for scope in scopes:
        for node in filter(is_lookup, scope.graph):
            if (table := operand(node, 0)) not in layers:
                layers[table] = _layer(node, table, forms)
            layers[table].sites.append((scope, [node]))


def _layer(node: ir.Node, table: ir.Value, forms: dict[NumberType, float]) -> Layer:
    layer, tensor = Layer.at(node, "Gather", table, [], depth=0), constant_tensor(table)
    assert tensor is not None
    if table.is_graph_output() or not all(map(is_lookup, users(table))):
        layer.obstacle = "another op reads its table too"
    elif not np.isfinite(tensor.numpy()).all():
        layer.obstacle = "its weights are not finite"
    elif not forms:
        layer.obstacle = "no type of fewer bits gains on this CPU"
    else:
        layer.forms, layer.weights = forms, tensor.size
    return layer


@dataclass(frozen=True)
class RoundTables(Pass):
    """Store the embedding tables that `narrow` has marked as integers."""

    def run(self, context: Context) -> None:
        stored: dict[ir.Value, list[ir.Value]] = {}
        for scope in context.scopes():
            for node in list(filter(is_lookup, scope.graph)):
                if (mark := MARK.get(table := operand(node, 0))) is None:
                    continue
                if table not in stored:
                    stored[table] = _store(scope, table, mark.wanted.bits)
                    mark.taken = mark.taken or mark.wanted
                    context.count("tables rounded")
                integers, scales, factors = stored[table]
                builder, ids = Builder(scope, before=node), operand(node, 1)
                rows = builder.op("Gather", integers, ids)
                floats = builder.op("Cast", rows, to=ir.DataType.FLOAT)
                scaled = builder.op("Mul", floats, builder.op("Gather", scales, ids))
                shape = builder.concat([builder.op("Shape", ids), builder.ints([_width(table)])], 0)
                found = builder.op("Reshape", builder.op("Mul", scaled, factors), shape)
                replace_node(scope, node, [found])
        if stored:
            context.drop_unread_constants()


def _width(table: ir.Value) -> int:
    tensor = constant_tensor(table)
    assert tensor is not None
    return tensor.shape.numpy()[1]


def _store(scope: Scope, table: ir.Value, bits: int) -> list[ir.Value]:
    """Each feature has a factor, so that its unit does not matter. Each block of a row has a scale,
    as the commonest tokens tend to have outliers.
    """
    tensor, dtype = constant_tensor(table), ir.DataType.from_numpy(np.dtype(f"int{bits}"))
    assert tensor is not None and table.graph is not None
    rows, width = tensor.shape.numpy()
    block = next((size for size in _BLOCKS if width % size == 0 and bits < SAFE_BITS), width)
    sizes = np.abs(tensor.numpy()).reshape(rows, -1, block)
    factors = _at_least_normal(sizes.mean(axis=0, dtype=np.float64))
    sizes /= factors
    scales = _at_least_normal(sizes.max(axis=2, keepdims=True) / (2 ** (bits - 1) - 1))

    def integers() -> Array:
        items = tensor.numpy().reshape(rows, -1, block) / factors
        items /= scales
        return np.asarray(np.rint(items, out=items).astype(dtype.numpy()))

    builder = Builder(replace(scope, graph=table.graph))
    stored = derived_tensor(integers, dtype, sizes.shape), scales, factors
    return [builder.constant(each) for each in stored]


def _at_least_normal(sizes: Array) -> Array:
    return np.asarray(np.maximum(sizes, np.finfo(np.float32).tiny), np.float32)
