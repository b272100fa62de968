"""Local rewrites, indexed by the op that they start from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.edit import (
    can_bypass,
    remove_nodes,
    remove_orphans,
    replace_node,
    replace_value,
)
from graphpass.graph.scope import Scope
from graphpass.graph.walk import is_used, operands, sole_user
from graphpass.ops import versions
from graphpass.ops.purity import is_pure
from graphpass.ops.standard import standard_op
from graphpass.passes.base import Context
from graphpass.shapes.analysis import Facts


class Rewriter(Builder):
    """Builds before the node that a rule is tried on."""

    def __init__(self, scope: Scope, node: ir.Node, facts: Facts) -> None:
        super().__init__(scope, before=node)
        self.facts = facts


Rule: TypeAlias = Callable[[Rewriter, ir.Node], ir.Value | None]
"""Gives what can stand in for the node's first result. It builds nothing unless it matches."""


def apply_rules(context: Context, rules: Mapping[str, Sequence[Rule]], change: str) -> None:
    for scope in context.scopes():
        for node in scope.graph if scope.opset >= versions.BROADCASTING else ():
            if node.op_type in rules and is_pure(node) and not any(map(is_used, node.outputs[1:])):
                rewriter = Rewriter(scope, node, context.facts)
                if any(_apply(rule, rewriter, node) for rule in rules[node.op_type]):
                    context.count(change)


def _apply(rule: Rule, rewriter: Rewriter, node: ir.Node) -> bool:
    old, former = node.outputs[0], operands(node)
    if not is_used(old) or (new := rule(rewriter, node)) is None:
        return False
    if (producer := new.producer()) is not None and producer in rewriter.created:
        rewriter.facts.assume(new, rewriter.facts[old])
        replace_node(rewriter.scope, node, [new])
        producer.name, producer.doc_string = node.name, node.doc_string
        producer.metadata_props.update(node.metadata_props)
    elif can_bypass(old, new):
        replace_value(rewriter.scope, old, new)
        remove_nodes(rewriter.scope.graph, [node])
    else:
        return False
    remove_orphans(former, is_pure)
    return True


def single_use_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node behind a value, if it is one of these ops and goes once its one reader does."""
    node = None if value is None else value.producer()
    if node is None or value is None or standard_op(node) not in op_types or not sole_user(value):
        return None
    return node if all(other is value or not is_used(other) for other in node.outputs) else None
