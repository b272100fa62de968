"""This module makes nodes run on a part of their operands, for each pass that drops work."""

from __future__ import annotations

import abc
from collections.abc import Mapping

import onnx_ir as ir

from graphpass.graph.constants import constant_array
from graphpass.graph.edit import remove_dead_code
from graphpass.graph.order import sort_nodes
from graphpass.graph.walk import nested_graphs, operand, users
from graphpass.ops.purity import is_pure
from graphpass.ops.standard import attribute, standard_op
from graphpass.passes.base import Context
from graphpass.passes.unread.demand import Part, Shrinking
from graphpass.passes.unread.emitter import Emitter
from graphpass.shapes import dims
from graphpass.shapes.analysis import Facts
from graphpass.shapes.annotate import annotate
from graphpass.shapes.dims import Dim, Shape
from graphpass.shapes.follow import Axes, resized

_SHRUNK = dims.symbol()
"""The size to which the first axis of a part shrinks. A batch joins that axis, and has size 1."""


def shrunk_shape(shape: Shape | None, axes: Axes) -> Shape:
    return resized(shape or (), axes, (_SHRUNK, 1)[: len(axes)])


def new_target(node: ir.Node, shrinking: Shrinking, facts: Facts) -> list[Dim] | None:
    """Return the shape operand that a Reshape or an Expand needs, unless its own will do."""
    if standard_op(node) not in ("Expand", "Reshape"):
        return None
    axes = shrinking.part.axes
    wanted = shrunk_shape(facts[node.outputs[0]].shape, axes)
    target = constant_array(node.inputs[1])
    own = [None] * len(wanted) if target is None else dims.padded((*target.tolist(),), len(wanted))
    if node.op_type == "Expand":
        indices = {axis.index for axis in axes}
        if all(own[index] == 1 for index in indices):
            return None
        count = len(facts[operand(node, 1)].elements or ())
        return [1 if index in indices else dim for index, dim in enumerate(wanted)][-count:]
    source = shrunk_shape(facts[operand(node, 0)].shape, shrinking.operands[0].axes)
    copied = [source[i] if size == 0 and i < len(source) else size for i, size in enumerate(own)]
    if all(size in (-1, dim) for size, dim in zip(copied, wanted, strict=True)):
        return None
    return [-1 if index == axes[0].index else dim for index, dim in enumerate(wanted)]


class Shrinker(abc.ABC):
    """A shrinker rewrites nodes in place, so the facts that it was given are those from before."""

    def __init__(self, emitter: Emitter, facts: Facts, switch: ir.Value | None) -> None:
        self.emitter, self.facts, self.switch = emitter, facts, switch
        self.shrunk: dict[ir.Value, Part] = {}
        self._taken: dict[tuple[ir.Value, Part], ir.Value] = {}

    @abc.abstractmethod
    def cut(self, value: ir.Value, part: Part, like: ir.Value) -> ir.Value:
        """Build the part of a value, whose axes lie as in a value that it broadcasts with."""

    def take(self, value: ir.Value, part: Part, like: ir.Value | None = None) -> ir.Value:
        if self.shrunk.get(value) == part:
            return value
        if (value, part) not in self._taken:
            self._taken[value, part] = self.cut(value, part, like or value)
        return self._taken[value, part]

    def shrink(self, members: Mapping[ir.Node, Shrinking]) -> None:
        for shrinking in members.values():
            self.shrunk |= shrinking.results
        shape_readers = [
            user for value in self.shrunk for user in users(value) if user.op_type == "Shape"
        ]
        for node, shrinking in members.items():
            if target := new_target(node, shrinking, self.facts):
                self.switch_operand(node, 1, self.emitter.vector(target))
            for index, part in shrinking.operands.items():
                node.replace_input_with(index, self.take(operand(node, index), part))
            for index in shrinking.broadcast:
                taken = self.take(operand(node, index), shrinking.part, node.outputs[0])
                node.replace_input_with(index, taken)
        for node in shape_readers:
            self._keep_shape(node)
        for value in self.shrunk:
            value.shape = None

    def switch_operand(self, node: ir.Node, index: int, new: ir.Value) -> None:
        node.replace_input_with(index, self.emitter.choose(self.switch, new, operand(node, index)))

    def _keep_shape(self, node: ir.Node) -> None:
        """Let a Shape node give the sizes that its operand had."""
        emitter, shape = self.emitter, self.facts[operand(node, 0)].shape or ()
        sizes = shape[attribute(node, "start", 0) : attribute(node, "end")]
        actual = emitter.like(node, node.inputs).outputs[0]
        node.op_type = "Identity"
        node.attributes.clear()
        node.replace_input_with(0, emitter.choose(self.switch, emitter.vector(sizes), actual))


def settle(context: Context) -> None:
    """Put the main graph in order after a rewrite, and derive its facts again."""
    model = context.model
    sort_nodes(model.graph)
    remove_dead_code(model.graph, is_pure)
    context.facts.refresh()
    annotate(model, context.facts)
    for graph in nested_graphs(model.graph):
        for value in graph.outputs:
            if value.type is None and (dtype := context.facts[value].dtype) is not None:
                value.type = ir.TensorType(dtype)
