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
from graphpass.graph.walk import all_nodes, operand
from graphpass.ops.purity import is_random
from graphpass.ops.standard import attribute, standard_op
from graphpass.shapes.analysis import Facts

_TABLE_SIZE = 4099  # a prime, so that rows of a tensor do not repeat each other
_RANGE_SINCE = 11


def random_names(model: ir.Model) -> set[str | None]:
    return {node.outputs[0].name for node in all_nodes(model) if is_random(node)}


def fix_draws(model: ir.Model, paired: Container[str | None]) -> bool:
    """Replace random ops with lookups in a table. Return whether some could only be seeded.

    An op whose result's name is `paired` gets draws of its own. The rest all share theirs, since
    nothing tells which corresponds to which. A seeded op repeats only in a new session.
    """
    facts, seeded = Facts(model), False
    for scope in scopes(model, Names(model)):
        for node in filter(is_random, list(scope.graph)):
            name = node.outputs[0].name or ""
            seed = zlib.crc32(name.encode()) % 2**24 if name in paired else 0
            dtype = facts[node.outputs[0]].dtype
            has_table = (standard_op(node) or "").startswith(("Random", "Bernoulli"))
            if has_table and dtype is not None and scope.opset >= _RANGE_SINCE:
                builder = Builder(scope, before=node)
                replace_node(
                    scope, node, [builder.op("Cast", _draw(builder, node, seed), to=dtype)]
                )
            else:
                make = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
                node.attributes["seed"] = make("seed", seed)
                seeded = True
    return seeded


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
