"""This pass eliminates common subexpressions.

onnx-ir's own pass leaves subgraphs out, and would merge quantization markers.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.constants import constant_tensor, tensor_of
from graphpass.graph.edit import can_bypass, remove_nodes, replace_value
from graphpass.graph.scope import Scope
from graphpass.graph.tensors import chunks, is_derived
from graphpass.graph.walk import is_used
from graphpass.ops.purity import is_rewritable
from graphpass.passes.base import Context, Pass

_GLIMPSE_ITEMS = 16


@dataclass(frozen=True)
class CommonSubexpressions(Pass):
    """Merge equal constants, and nodes that compute the same thing.

    Before:  a = Tanh(x); b = Tanh(x); y = Add(a, b)
    After:   a = Tanh(x); y = Add(a, a)
    """

    def run(self, context: Context) -> None:
        for scope in context.scopes():
            context.count("weights merged", _merge_weights(scope))
            context.count("nodes merged", _merge_nodes(scope))


def _merge_weights(scope: Scope) -> int:
    weights = {
        value: tensor
        for value in scope.graph.initializers.values()
        if (tensor := constant_tensor(value)) is not None
        and tensor.dtype != ir.DataType.STRING
        and is_used(value)
        and not is_derived(tensor)
    }
    # Most weights differ in their first few items, and need not be read whole.
    glimpses = {value: _glimpse(tensor) for value, tensor in weights.items()}
    lookalikes = Counter(glimpses.values())
    first: dict[Hashable, ir.Value] = {}
    merged = 0
    for value, tensor in weights.items():
        if lookalikes[glimpses[value]] > 1:
            original = first.setdefault(_tensor_key(tensor), value)
            if original is not value and not value.is_graph_output():
                value.replace_all_uses_with(original)
                del scope.graph.initializers[value.name or ""]
                merged += 1
    return merged


def _merge_nodes(scope: Scope) -> int:
    first: dict[Hashable, ir.Node] = {}
    merged = 0
    for node in list(scope.graph):
        if not is_rewritable(node):
            continue
        original = first.setdefault(_node_key(node), node)
        if original is not node and _is_worth_merging(node, original):
            for old, new in zip(node.outputs, original.outputs, strict=True):
                replace_value(scope, old, new)
            remove_nodes(scope.graph, [node])
            merged += 1
    return merged


def _is_worth_merging(node: ir.Node, original: ir.Node) -> bool:
    """A second graph output takes an Identity, which is no better than a node that does no work."""
    pairs = zip(node.outputs, original.outputs, strict=True)
    return node.op_type not in ("Constant", "Identity") or all(can_bypass(*pair) for pair in pairs)


def _node_key(node: ir.Node) -> Hashable:
    attributes = frozenset((name, _attribute_key(a)) for name, a in node.attributes.items())
    wanted_outputs = tuple(bool(value.name) for value in node.outputs)
    return node.op_type, tuple(node.inputs), attributes, wanted_outputs


def _attribute_key(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.TENSOR:
        return _tensor_key(tensor_of(attribute))
    # Bytes, unlike numbers, tell -0.0 from 0.0.
    return ir.serde.serialize_attribute(attribute).SerializeToString()


def _glimpse(tensor: ir.TensorProtocol) -> Hashable:
    is_unpacked_whole = tensor.dtype.bitwidth < 8
    start = b"" if is_unpacked_whole else tensor.numpy().flat[:_GLIMPSE_ITEMS].tobytes()
    return tensor.dtype, tensor.shape.numpy(), start


def _tensor_key(tensor: ir.TensorProtocol) -> Hashable:
    if tensor.dtype == ir.DataType.STRING:
        return tensor.dtype, tensor.shape.numpy(), tuple(tensor.numpy().flat)
    digest = hashlib.sha256()
    for chunk in chunks(tensor):
        digest.update(chunk)
    return tensor.dtype, tensor.shape.numpy(), digest.digest()
