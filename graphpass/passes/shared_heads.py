"""In grouped-query attention, several heads of the query share one of the key and the value.

Exporters copy each shared head, which takes longer than the attention itself. As a Gather, the copy
can move into the attention's group, whose kernel then does without it:

    wide = Expand (Unsqueeze (key, 2), [1, 1, 2, 1, 1])
    y = Reshape (wide, [batch, 4, keys, 64])    ->    y = Gather <axis = 1> (key, [0, 0, 1, 1])
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_array
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operand, users
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.patterns import Op, Pattern
from graphpass.passes.rewrite import replace_and_prune
from graphpass.shapes.analysis import Facts

_HEADS, _TARGET = Pattern(), Pattern()
_LIFTED = Op("Unsqueeze", _HEADS, ..., shared=True)
_WIDE = Op("Expand", _LIFTED, ...)
_COPY = Op("Reshape", _WIDE, _TARGET)


def gather_shared_heads(scope: Scope, facts: Facts) -> int:
    """Return how many copies were rewritten."""
    reshapes = (node for node in scope.graph if node.op_type == "Reshape")
    found = [(node, source) for node in reshapes if (source := _repeated(node, facts))]
    for reshape, source in found:
        result = reshape.outputs[0]
        heads, copies = (_heads(value, facts) for value in (source, result))
        for shape in [user for user in users(result) if _skips_the_heads(user, facts)]:
            shape.replace_input_with(0, source)
        builder = Builder(scope, before=reshape)
        picks = builder.ints([head // (copies // heads) for head in range(copies)])
        replace_and_prune(scope, reshape, [builder.op("Gather", source, picks, axis=1)])
    return len(found)


def repeats_of(gather: ir.Node, facts: Facts) -> int:
    """Return how often a Gather repeats each head, or 0 if it does anything else."""
    picks, heads = constant_array(gather.inputs[1]), _heads(operand(gather, 0), facts)
    if picks is None or not heads or attribute(gather, "axis") not in (1, -3):
        return 0
    repeats = picks.size // heads
    return repeats if np.array_equal(picks, np.arange(heads).repeat(repeats)) else 0


def _heads(value: ir.Value, facts: Facts) -> int:
    """Return the heads of [batch, heads, keys, width], or 0 if they are not known."""
    shape = facts[value].shape or ()
    return shape[1] if len(shape) == 4 and isinstance(shape[1], int) else 0


def _repeated(reshape: ir.Node, facts: Facts) -> ir.Value | None:
    """Return the tensor whose heads the Reshape gives, each several times in a row."""
    match = _COPY.match(reshape.outputs[0])
    if match is None or not _heads(source := match[_HEADS], facts):
        return None
    batch, heads, keys, width = facts[source].shape or ()
    repeats = _heads(match[_COPY], facts) // _heads(source, facts)
    is_repeat = (
        repeats > 1
        and facts[source].dtype == ir.DataType.FLOAT
        and facts[match[_LIFTED]].shape == (batch, heads, 1, keys, width)
        and facts[match[_WIDE]].shape == (batch, heads, repeats, keys, width)
    )
    # Without keys, a 0 in the target copies the repeats, and the Reshape fails for any batch but 0.
    wanted = (batch, heads * repeats, keys, width)
    gives_heads = wanted in (facts[match[_COPY]].shape, facts[match[_TARGET]].contents)
    return source if is_repeat and gives_heads else None


def _skips_the_heads(shape: ir.Node, facts: Facts) -> bool:
    """Whether it is a Shape from which only the other sizes are picked."""
    if standard_op(shape) != "Shape" or shape.attributes or shape.outputs[0].is_graph_output():
        return False
    picks = [
        facts[operand(user, 1)].ints if standard_op(user) == "Gather" else None
        for user in users(shape.outputs[0])
    ]
    return all(axes is not None and {1, -3}.isdisjoint(axes) for axes in picks)
