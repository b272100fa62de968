"""Packing stores an op's weights in the order in which its kernel reads them.

onnxruntime gives a custom op no way to replace a weight, so packing at load time would hold each
twice. The model stores them packed, and the op moves into a function that first unpacks them.
Without the library, onnxruntime inlines that function and folds the unpacking away.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from graphpass.backends.cpu.layouts import Layout
from graphpass.backends.cpu.tied_embeddings import look_up_in_panels, lookups_of
from graphpass.graph.builder import Builder
from graphpass.graph.edit import remove_orphans, replace_node
from graphpass.graph.outline import new_function
from graphpass.graph.scope import Scope, function_scope
from graphpass.graph.tensors import derived_tensor
from graphpass.graph.walk import dependencies, operand, operands
from graphpass.kernels.anchor import ANCHOR, NO_PARAMETER, Anchor
from graphpass.ops.purity import is_pure
from graphpass.passes.weights import is_weight_of, weight_reader


@dataclass(frozen=True, kw_only=True)
class PackedAnchor(Anchor):
    """An anchor whose second operand is a weight that the model stores packed."""

    layout: Layout = field(metadata=NO_PARAMETER)

    def constants(self) -> dict[str, int]:
        return self.layout.constants()


def pack(
    model: ir.Model,
    scope: Scope,
    anchors: Mapping[ir.Node, PackedAnchor],
    ties_embeddings: bool = False,
) -> None:
    """Replace each node with a call of a function that takes its weight packed.

    The nodes come in order, and may lie in branches of the scope. Those then share one copy.

    With `ties_embeddings`, the lookups in a matrix that is also an embedding read it packed too.
    """
    readers: dict[tuple[ir.Value, Layout], list[ir.Node]] = defaultdict(list)
    for node, anchor in anchors.items():
        readers[operand(node, 1), anchor.layout].append(node)
    functions: dict[tuple[ir.Graph | None, PackedAnchor, int], ir.Function] = {}
    for (weight, layout), nodes in readers.items():
        builder = Builder(scope, before=_first_reader(scope, weight, nodes[0]), origins=nodes)
        lookups = lookups_of(weight, nodes, scope) if ties_embeddings else []
        if lookups:
            layout = replace(layout, is_flat=not layout.format)
            packed = _stored(builder, weight, layout)
            for gather in lookups:
                look_up_in_panels(scope.around(gather), gather, packed, layout)
        else:
            packed = packed_for(nodes, builder, weight, layout) if layout.moves else weight
        for node in nodes:
            anchor = replace(anchors[node], layout=layout)
            key = node.graph, anchor, len(operands(node))
            if key not in functions:
                functions[key] = _function(model, scope, node, anchor)
            source, _, *bias = operands(node)
            call = ir.Node(functions[key].domain, functions[key].name, [source, packed, *bias])
            Builder(scope.around(node), before=node).insert(call)
            call.name = node.name
            replace_node(scope.around(node), node, call.outputs)
        remove_orphans([weight], is_pure)


def _first_reader(scope: Scope, weight: ir.Value, first: ir.Node) -> ir.Node:
    if first.graph is scope.graph:
        return first
    return next(node for node in scope.graph if weight in dependencies(node))


def pack_argument(
    scope: Scope, call: ir.Node, function: ir.Function, weights: ir.Value, layout: Layout
) -> None:
    """Have a function take its input `weights` packed, from its only call."""
    position = function.inputs.index(weights)
    given, builder = operand(call, position), Builder(scope, before=call)
    call.replace_input_with(position, packed_for([call], builder, given, layout))
    remove_orphans([given], is_pure)
    uses = list(weights.uses())
    inside = Builder(function_scope(function, scope.names), before=uses[0].node)
    unpacked = layout.build_unpack(inside, weights)
    for use in uses:
        use.node.replace_input_with(use.idx, unpacked)


def packed_for(
    readers: list[ir.Node], builder: Builder, weight: ir.Value, layout: Layout
) -> ir.Value:
    if layout.format or is_weight_of(weight, readers):
        return _stored(builder, weight, layout)
    # Others need the weight as it is. onnxruntime folds these ops, so the file stays small.
    return layout.build_pack(builder, weight)


def _stored(builder: Builder, weight: ir.Value, layout: Layout) -> ir.Value:
    read = weight_reader(weight)
    tensor = derived_tensor(lambda: layout.pack(read()), layout.element.onnx, layout.packed_shape)
    return builder.constant(tensor)


def _function(model: ir.Model, caller: Scope, node: ir.Node, anchor: PackedAnchor) -> ir.Function:
    function = new_function(model, caller, f"packed_{node.op_type.lower()}")
    ANCHOR.set(function, anchor)
    inputs = [ir.Value(name=f"in{index}") for index in range(len(operands(node)))]
    function.inputs.extend(inputs)
    builder = Builder(function_scope(function, caller.names), origins=[node])
    inputs[1] = anchor.layout.build_unpack(builder, inputs[1])
    function.outputs.append(builder.like(node, inputs).outputs[0])
    return function
