"""This module says which nodes may be merged, precomputed or dropped."""

from __future__ import annotations

import onnx_ir as ir

from graphpass.graph.constants import constant_scalar
from graphpass.graph.domains import is_group_domain
from graphpass.graph.walk import nested_nodes, optional_operand, subgraphs
from graphpass.ops.float16 import CARRIED
from graphpass.ops.quantization import QUANTIZATION_MARKERS
from graphpass.ops.standard import standard_op

_EFFECT_FREE_DOMAINS = frozenset({"", "ai.onnx.ml"})


def is_random(node: ir.Node) -> bool:
    if node.domain != "":
        return False
    if node.op_type == "Dropout" and (training := optional_operand(node, 2)) is not None:
        flag = constant_scalar(training)
        return flag is None or bool(flag.item())
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")


def is_pure(node: ir.Node) -> bool:
    """Tell whether the node's results depend on its inputs and attributes alone."""
    return standard_op(node) is not None and not is_random(node) and not subgraphs(node)


def is_rewritable(node: ir.Node) -> bool:
    """Tell whether the node may be replaced, moved or merged with another."""
    return is_pure(node) and not CARRIED.is_set(node) and node.op_type not in QUANTIZATION_MARKERS


def is_removable(node: ir.Node) -> bool:
    """Tell whether the node can go when nothing reads it. An unknown op may have side effects."""
    domains = (each.domain for each in (node, *nested_nodes(*subgraphs(node))))
    return all(domain in _EFFECT_FREE_DOMAINS or is_group_domain(domain) for domain in domains)
