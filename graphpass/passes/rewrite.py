"""The one driver of local rewrites, which are indexed by the op that they start from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_tensor
from graphpass.graph.edit import (
    can_bypass,
    remove_nodes,
    remove_orphans,
    replace_node,
    replace_value,
    take_identity,
)
from graphpass.graph.layers import layers_of_all, set_layers
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_used, operands, sole_user, users
from graphpass.ops import versions
from graphpass.ops.float16 import CARRIED
from graphpass.ops.purity import is_pure, is_rewritable
from graphpass.ops.quantization import borders_quantization, is_dequantized
from graphpass.ops.standard import produced_by, standard_op
from graphpass.passes.base import Context
from graphpass.shapes.analysis import Facts


class Rewriter(Builder):
    """A rewriter builds before the node that a rule is tried on."""

    def __init__(self, scope: Scope, node: ir.Node, facts: Facts) -> None:
        super().__init__(scope, before=node)
        self.facts = facts


Rewrite: TypeAlias = Callable[[Rewriter, ir.Node], ir.Value | None]
"""A rule returns what can stand in for the node's first result, and builds only if it matches."""


def apply_rules(context: Context, rules: Mapping[str, Sequence[Rewrite]], change: str) -> None:
    """Try each op's rules in order on every node, and count the nodes replaced as `change`."""
    for scope in context.scopes():
        if scope.opset < versions.BROADCASTING:
            continue
        for node in scope.graph:
            if node.op_type not in rules or not is_rewritable(node):
                continue
            if not is_used(node.outputs[0]) or any(map(is_used, node.outputs[1:])):
                continue
            for rule in rules[node.op_type]:
                if _apply(rule, Rewriter(scope, node, context.facts), node):
                    context.count(change)
                    break


def _apply(rule: Rewrite, rewriter: Rewriter, node: ir.Node) -> bool:
    old, former = node.outputs[0], operands(node)
    if (new := rule(rewriter, node)) is None:
        return False
    created = rewriter.created
    if _disturbs_quantization(node, new, created) or _reaches_past_carried(node, new, created):
        if new.producer() in rewriter.created:
            remove_orphans([new], is_pure)
        return False
    if (producer := new.producer()) is not None and producer in rewriter.created:
        rewriter.facts.assume(new, rewriter.facts[old])
        replace_node(rewriter.scope, node, [new])
        take_identity(node, producer)
    elif can_bypass(old, new) and not _shields_a_cast(old, new):
        replace_value(rewriter.scope, old, new)
        remove_nodes(rewriter.scope.graph, [node])
    else:
        return False
    _absorb(node, remove_orphans(former, is_pure), created, rewriter.facts)
    return True


def _absorb(
    old: ir.Node, removed: Sequence[ir.Node], created: Sequence[ir.Node], facts: Facts
) -> None:
    """New nodes also do the work of those that went with the old one, unless that gave sizes."""
    worked = [
        node
        for node in reversed(removed if created else ())
        if node.op_type != "Constant" and facts[node.outputs[0]].dtype != ir.DataType.INT64
    ]
    for node in created if worked else ():
        set_layers(node, layers_of_all([*worked, old]))


def _disturbs_quantization(node: ir.Node, new: ir.Value, created: Sequence[ir.Node]) -> bool:
    """Tell whether a QuantizeLinear or DequantizeLinear would get another op for a neighbour."""
    if node.op_type in ("Identity", "Dropout"):  # runtimes drop these before they fuse
        return False
    read = [value for made in created for value in operands(made)]
    dequantized = [value for value in read or [new] if is_dequantized(value)]
    # A Reshape that only gets another shape operand is the same neighbour.
    if node.op_type == "Reshape" and produced_by(new, "Reshape") in created:
        return dequantized != [value for value in operands(node) if is_dequantized(value)]
    return bool(dequantized) or borders_quantization(node)


def _shields_a_cast(old: ir.Value, new: ir.Value) -> bool:
    """onnxruntime drops a Cast that undoes another even where a branch or a loop body reads it."""
    cast = produced_by(new, "Cast")
    if cast is None or produced_by(cast.inputs[0], "Cast") is None:
        return False
    return any(user.graph is not cast.graph for user in users(old))


def _reaches_past_carried(node: ir.Node, new: ir.Value, created: Sequence[ir.Node]) -> bool:
    """Tell whether a rewrite may have taken in a node of float16 that is carried in float32."""
    former = operands(node)
    if not any(
        CARRIED.is_set(source) for value in former if (source := value.producer()) is not None
    ):
        return False
    read = [new, *(value for made in created for value in operands(made))]
    return any(
        value not in former and value.producer() not in created and constant_tensor(value) is None
        for value in read
    )


def replace_and_prune(scope: Scope, node: ir.Node, results: Sequence[ir.Value]) -> None:
    """Replace a node, and remove the nodes and weights that only it needed."""
    former = operands(node)
    replace_node(scope, node, results)
    remove_orphans(former, is_pure)


def single_use_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return the value's node, if it is one of these ops and goes once its one reader does."""
    node = None if value is None else value.producer()
    if node is None or value is None or standard_op(node) not in op_types or not sole_user(value):
        return None
    return node if all(other is value or not is_used(other) for other in node.outputs) else None
