"""A Transpose costs next to nothing right beside an op that rearranges its operands anyway.

That holds for an attention, and for a 2-D convolution, which is computed with its channels last or
in blocks of them. Transformers keep their channels last, and transpose tokens for each convolution.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_number, constant_tensor
from graphpass.graph.edit import (
    remove_nodes,
    remove_orphans,
    replace_node,
    take_identity,
    take_name,
)
from graphpass.graph.scope import Scope
from graphpass.graph.tensors import derived_tensor
from graphpass.graph.walk import operand, operands, reachable, sole_user, users
from graphpass.ops import versions
from graphpass.ops.axes import POINTWISE, TO_CHANNELS_FIRST, TO_CHANNELS_LAST, permutation
from graphpass.ops.purity import is_pure, is_rewritable
from graphpass.ops.quantization import borders_quantization
from graphpass.ops.standard import attribute, constant_ints, produced_by, standard_op
from graphpass.passes.base import Context, Pass
from graphpass.passes.cuts import cut_of
from graphpass.passes.rewrite import Rewrite, Rewriter, apply_rules, single_use_producer
from graphpass.shapes.analysis import Facts

_SWAP = (0, 2, 1)
_STACKED_HEADS = (2, 0, 3, 1, 4)
"""This makes [part, item, head, token, channel] of a projection's result."""
_PICKING = ("Gather", "Slice", "Split")
_CHANNEL_UNIT = 16
"""onnxruntime has its fast kernels for images only where the channels come in blocks."""
_WITH_PARAMETERS = ("Conv", "BatchNormalization", "Split")
"""Only the first operand of these is a sequence."""


@dataclass(frozen=True)
class MoveTransposes(Pass):
    """Move Transposes to the convolutions and attentions that can absorb them.

    Before:  t = Transpose<perm=[0,2,1]>(x); r = Reshape(t, [n,c,h,w]); y = Conv(r, k)
    After:   r = Reshape(x, [n,h,w,c]); t = Transpose<perm=[0,3,1,2]>(r); y = Conv(t, k)
    """

    def alternatives(self) -> list[None]:
        return [None]

    def run(self, context: Context) -> None:
        apply_rules(context, _RULES, "transposes moved")
        for scope in context.scopes():
            for stack in _separable_stacks(scope, context.facts):
                _make_one_row(scope, stack, context.facts)
                context.count("sequences made images")


def _pick(rewriter: Rewriter, node: ir.Node) -> ir.Value | None:
    """Take the queries, the keys or the values from their stack before they are transposed."""
    facts, stack = rewriter.facts, operand(node, 0)
    index = None
    if node.op_type == "Gather":
        pick = facts[operand(node, 1)]
        if attribute(node, "axis", 0) == 0 and pick.rank == 0 and pick.ints:
            index = pick.ints[0]
    elif constant_ints(node, "axes", 1) == [0] and (cut := cut_of(stack, facts)):
        stack, index = cut.source, cut.start if (cut.axis, cut.length) == (0, 1) else None
    swap = stack.producer()
    if swap is None or index is None or permutation(swap) != _STACKED_HEADS:
        return None
    # A Transpose that has to stay would be done twice.
    if stack.is_graph_output() or any(user.op_type not in _PICKING for user in users(stack)):
        return None
    position = rewriter.scalar(index, ir.DataType.INT64)
    piece = rewriter.op("Gather", operand(swap, 0), position, axis=2)
    return rewriter.op("Transpose", piece, perm=(0, 2, 1, 3))


def _entry(rewriter: Rewriter, reshape: ir.Node) -> ir.Value | None:
    swap = single_use_producer(reshape.inputs[0], "Transpose")
    is_convolved = all(standard_op(user) == "Conv" for user in users(reshape.outputs[0]))
    if swap is None or permutation(swap) != _SWAP or not is_convolved:
        return None
    if not _regroups_pixels(rewriter, reshape, ranks=(3, 4)):
        return None
    image = _with_channels_last(rewriter, reshape, operand(swap, 0))
    return rewriter.op("Transpose", image, perm=TO_CHANNELS_FIRST)


def _exit(rewriter: Rewriter, swap: ir.Node) -> ir.Value | None:
    reshape = single_use_producer(swap.inputs[0], "Reshape")
    if reshape is None or permutation(swap) != _SWAP or not produced_by(reshape.inputs[0], "Conv"):
        return None
    if not _regroups_pixels(rewriter, reshape, ranks=(4, 3)):
        return None
    image = rewriter.op("Transpose", reshape.inputs[0], perm=TO_CHANNELS_LAST)
    return _with_channels_last(rewriter, reshape, image)


def _regroups_pixels(rewriter: Rewriter, reshape: ir.Node, ranks: tuple[int, int]) -> bool:
    """Tell whether a Reshape of floats is proven to keep the batch and some fixed channels."""
    source, result = rewriter.facts[operand(reshape, 0)], rewriter.facts[reshape.outputs[0]]
    before, after = source.shape or (), result.shape or ()
    if source.dtype != ir.DataType.FLOAT or (len(before), len(after)) != ranks:
        return False
    return before[:2] == after[:2] and isinstance(before[1], int) and before[1] > 0


def _with_channels_last(rewriter: Rewriter, reshape: ir.Node, source: ir.Value) -> ir.Value:
    """Regroup the pixels of a channels-last source, as the Reshape does those of its own."""
    _, channels, *pixels = rewriter.facts[reshape.outputs[0]].shape or ()
    assert isinstance(channels, int)
    # An entry of 0 copies the size in its place, which has moved along with it.
    given = operand(reshape, 1)
    if (sizes := rewriter.facts[given].ints) is not None:
        target = rewriter.ints([sizes[0], *sizes[2:], channels])
    else:
        kept = rewriter.op("Gather", given, rewriter.ints([0, *range(2, 2 + len(pixels))]))
        target = rewriter.concat([kept, rewriter.ints([channels])], 0)
    return rewriter.like(reshape, [source, target]).outputs[0]


_RULES: dict[str, list[Rewrite]] = {
    "Gather": [_pick],
    "Reshape": [_entry],
    "Squeeze": [_pick],
    "Transpose": [_exit],
}


def _sequences(node: ir.Node) -> list[ir.Value]:
    if node.op_type in _WITH_PARAMETERS:
        return operands(node)[:1]
    return [value for value in operands(node) if constant_number(value, rank=3) is None]


def _is_separable(conv: ir.Node) -> bool:
    """Tell whether a Conv has weights of its own, and mixes only channels or only positions."""
    weights = constant_tensor(conv.inputs[1])
    if weights is None or not sole_user(operand(conv, 1)):
        return False
    filters, channels, taps = weights.shape.numpy()
    groups = attribute(conv, "group", 1)
    if filters % _CHANNEL_UNIT or channels * groups % _CHANNEL_UNIT:
        return False
    return (groups, taps) == (1, 1) or (groups, channels) == (filters, 1)


def _may_stack(node: ir.Node, facts: Facts) -> bool:
    if node.op_type not in POINTWISE and node.op_type not in _WITH_PARAMETERS:
        return False
    results = [facts[value] for value in node.outputs]
    if any(fact.rank != 3 or fact.dtype != ir.DataType.FLOAT for fact in results):
        return False
    if not is_rewritable(node) or borders_quantization(node):
        return False
    if node.op_type == "Split":
        return bool(attribute(node, "axis") == 1)
    return node.op_type != "Conv" or _is_separable(node)


def _separable_stacks(scope: Scope, facts: Facts) -> Iterator[list[ir.Node]]:
    """Yield each depthwise 1-D Conv with the ops around it, if only Transposes border them."""
    if scope.opset < versions.INTEGER_CONSTANTS:
        return
    position = {node: i for i, node in enumerate(scope.graph) if _may_stack(node, facts)}
    seen: set[ir.Node] = set()

    def neighbours(node: ir.Node) -> list[ir.Node | None]:
        readers = [user for value in node.outputs for user in users(value)]
        return [*(value.producer() for value in _sequences(node)), *readers]

    def members(node: ir.Node) -> list[ir.Node]:
        return [other for other in neighbours(node) if other is not None and other in position]

    for conv in position:
        if conv in seen or conv.op_type != "Conv" or attribute(conv, "group", 1) == 1:
            continue
        stack = sorted(reachable([conv], members), key=position.__getitem__)
        seen.update(stack)
        border = [other for node in stack for other in neighbours(node) if other not in position]
        is_closed = all(
            other is not None and other.graph is scope.graph and permutation(other) == _SWAP
            for other in border
        )
        if is_closed and not any(v.is_graph_output() for node in stack for v in node.outputs):
            yield stack


def _make_one_row(scope: Scope, stack: list[ir.Node], facts: Facts) -> None:
    """Compute the ops on images of one row, which lie between Transposes in their turn."""
    images: dict[ir.Value | None, ir.Value] = {}
    former = [value for node in stack for value in operands(node)]
    for node in stack:
        builder = Builder(scope, before=node)
        for value in _sequences(node):
            if value not in images and (swap := value.producer()) is not None:
                row = builder.unsqueeze(operand(swap, 0), [1])
                images[value] = builder.op("Transpose", row, perm=TO_CHANNELS_FIRST)
        copy = builder.like(node, [images.get(value, value) for value in node.inputs])
        take_identity(node, copy)
        if node.op_type == "Conv":
            _add_height(builder, copy)
        images.update(zip(node.outputs, copy.outputs, strict=True))
    readers = (user for node in stack for value in node.outputs for user in users(value))
    for swap in [reader for reader in readers if reader.op_type == "Transpose"]:
        builder = Builder(scope, before=swap)
        row = builder.op("Transpose", images[swap.inputs[0]], perm=TO_CHANNELS_LAST)
        tokens = builder.squeeze(row, [1])
        facts.assume(tokens, facts[swap.outputs[0]])
        replace_node(scope, swap, [tokens])
    remove_nodes(scope.graph, stack)
    remove_orphans(former, is_pure)


def _add_height(builder: Builder, conv: ir.Node) -> None:
    old = operand(conv, 1)
    weights = constant_tensor(old)
    assert weights is not None
    filters, channels, taps = weights.shape.numpy()
    shape = (filters, channels, 1, taps)
    tensor = derived_tensor(lambda: weights.numpy().reshape(shape), weights.dtype, shape)
    new = Builder(builder.scope, before=conv).constant(tensor)
    # Reports on precision call a layer by the name of its weights.
    take_name(builder.scope, old, new)
    conv.replace_input_with(1, new)
    for name in ("dilations", "kernel_shape", "strides"):
        if name in conv.attributes:
            conv.attributes[name] = ir.AttrInt64s(name, [1, *attribute(conv, name)])
    if "pads" in conv.attributes:
        before, after = attribute(conv, "pads")
        conv.attributes["pads"] = ir.AttrInt64s("pads", [0, before, 0, after])
