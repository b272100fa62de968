"""Making random ops repeatable, with the same draws in two models and on any provider."""

from __future__ import annotations

import zlib
from collections.abc import Container

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.edit import replace_node
from graphpass.graph.names import Names
from graphpass.graph.scope import scopes
from graphpass.graph.walk import all_nodes, operand, optional_operand
from graphpass.ops import versions
from graphpass.ops.purity import is_random
from graphpass.ops.standard import attribute
from graphpass.shapes.analysis import Facts

_TABLE_SIZE = 4099  # a prime, so that rows of a tensor do not repeat each other
_DEFAULT_RATIO = 0.5

ONLY_ON_THE_CPU = frozenset({"Multinomial"})
"""Every other op draws from another generator on CUDA, even with the same seed."""


def random_names(model: ir.Model) -> set[str | None]:
    return {node.outputs[0].name for node in all_nodes(model) if is_random(node)}


def fix_draws(
    model: ir.Model, paired: Container[str | None], seeds_dropout: bool = False
) -> set[str]:
    """Replace random ops with lookups in a table. Return the types of those that were only seeded.

    An op whose result's name is `paired` gets draws of its own. The rest all share theirs, since
    nothing tells which corresponds to which. A seeded op repeats only in a new session.
    """
    facts, seeded = Facts(model), set()
    for scope in scopes(model, Names(model)):
        for node in filter(is_random, list(scope.graph)):
            name = node.outputs[0].name or ""
            seed = zlib.crc32(name.encode()) % 2**24 if name in paired else 0
            dtype = facts[node.outputs[0]].dtype
            is_dropout = node.op_type == "Dropout"
            has_table = not seeds_dropout if is_dropout else node.op_type not in ONLY_ON_THE_CPU
            if not has_table or dtype is None or scope.opset < versions.RANGE:
                make = ir.AttrInt64 if is_dropout else ir.AttrFloat32
                node.attributes["seed"] = make("seed", seed)
                seeded.add(node.op_type)
                continue
            builder = Builder(scope, before=node)
            draws = _draw(builder, node, seed)
            if is_dropout:
                replace_node(scope, node, _dropout(builder, node, draws, dtype))
            else:
                replace_node(scope, node, [builder.op("Cast", draws, to=dtype)])
    return seeded


def _dropout(
    builder: Builder, node: ir.Node, draws: ir.Value, dtype: ir.DataType
) -> list[ir.Value]:
    """Return its result and its mask. Outside training, the ratio counts as 0."""
    single = ir.DataType.FLOAT
    given = optional_operand(node, 1) or builder.scalar(_DEFAULT_RATIO, single)
    factors = (builder.op("Cast", value, to=single) for value in (given, operand(node, 2)))
    ratio = builder.op("Reshape", builder.op("Mul", *factors), builder.ints([]))
    mask = builder.op("Not", builder.op("Less", draws, ratio))
    share = builder.op("Sub", builder.scalar(1, single), ratio)
    gain = builder.op("Div", builder.op("Cast", mask, to=single), share)
    return [builder.op("Mul", operand(node, 0), builder.op("Cast", gain, to=dtype)), mask]


def _draw(builder: Builder, node: ir.Node, seed: int) -> ir.Value:
    # numpy keeps RandomState's stream fixed, which golden outputs rely on.
    random = np.random.RandomState(seed)
    if "Normal" in node.op_type:
        table = random.normal(attribute(node, "mean", 0), attribute(node, "scale", 1), _TABLE_SIZE)
    else:
        table = random.uniform(attribute(node, "low", 0), attribute(node, "high", 1), _TABLE_SIZE)
    if node.inputs:
        shape = builder.op("Shape", operand(node, 0))
    else:
        shape = builder.ints(attribute(node, "shape"))
    zero, one, period = (builder.scalar(n, ir.DataType.INT64) for n in (0, 1, _TABLE_SIZE))
    size = builder.op("Size", builder.op("ConstantOfShape", shape))
    positions = builder.op("Mod", builder.op("Range", zero, size, one), period)
    flat = builder.op("Gather", builder.constant(table.astype(np.float32)), positions)
    keep_zeros = {"allowzero": 1} if builder.scope.opset >= 14 else {}
    draws = builder.op("Reshape", flat, shape, **keep_zeros)
    if node.op_type != "Bernoulli":
        return draws
    return builder.op("Less", draws, builder.op("Cast", operand(node, 0), to=ir.DataType.FLOAT))
