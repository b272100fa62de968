"""Spreading the unpacking of weights over several rounds of onnxruntime's optimizer.

Without the library, onnxruntime folds the ops that unpack a weight. Each makes a copy, and it frees
none until the round ends. Left alone, it folds them all in the first round. So a barrier holds an
op back:

    held, mask = Dropout (weights)
    unused = Shape (mask)

A Dropout is never folded. It is removed, without a copy, in the round after its mask loses its
reader, and Shape is folded as soon as the shape is known. To hold for longer, the mask is first
reshaped by a key: a constant that has to pass a barrier of its own.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphpass.graph.builder import Builder
from graphpass.graph.constants import constant_tensor
from graphpass.graph.names import Names
from graphpass.graph.scope import GROUP_DOMAIN, function_scope
from graphpass.graph.walk import nested_nodes, operand, operands, users
from graphpass.kernels.types import FLOAT, is_float
from graphpass.ops.standard import attribute, standard_op

_MAX_ROUNDS = 8
"""onnxruntime stops after ten, and its fusions need some once the weights are constants."""
_MIN_ROUND_BYTES = 2**24
_MIN_WEIGHT_BYTES = 2**16
_HUGE_BYTES = 2**25
"""glibc maps a block of this size on its own, and cannot reuse the heap's free space for it."""
_MIN_OPSET = 12
"""onnxruntime does not remove every older Dropout."""
_ROUNDED = (ir.DataType.INT8, ir.DataType.INT16)
_COPYING = ("Transpose", "Reshape", "Slice", "Split", "Cast", "Sub", "MatMul", "Mul")
"""The first result of each is about as large as the weights that it unpacks."""


class _Copy(NamedTuple):
    """An op that unpacks, with the bytes that it copies in all the calls of its function."""

    function: ir.Function
    node: ir.Node
    position: int
    """The operand that has the weights."""
    size: int


def stagger_unpacking(model: ir.Model) -> None:
    """Add barriers to the bodies of the groups, if their weights are large."""
    if model.opset_imports.get("", 0) < _MIN_OPSET:
        return
    copies = [copy for function, calls in _groups(model) for copy in _copies(function, calls)]
    total = sum(copy.size for copy in copies)
    per_round = max(total / _MAX_ROUNDS, _MIN_ROUND_BYTES)
    if total <= per_round:
        return
    names, done = Names(model), 0
    barriers = {function: _Barriers(function, names) for function, *_ in copies}
    rounds: dict[ir.Node | None, int] = {}
    for function, node, position, size in copies:
        rounds[node] = math.floor((done + size / 2) / per_round)
        done += size
        if rounds[node] > rounds.get(operand(node, position).producer(), 0):
            barriers[function].hold_back(node, position, rounds[node])


def _groups(model: ir.Model) -> list[tuple[ir.Function, list[ir.Node]]]:
    calls: dict[ir.Function, list[ir.Node]] = defaultdict(list)
    for node in nested_nodes(model.graph):
        if node.domain == GROUP_DOMAIN and node.op_identifier() in model.functions:
            calls[model.functions[node.op_identifier()]].append(node)
    return sorted(calls.items(), key=lambda group: _priority(group[1]))


def _priority(calls: Sequence[ir.Node]) -> tuple[bool, int]:
    """Huge weights go first, before the heap has grown. Then come the functions with many calls.

    A late round takes more nodes in each call.
    """
    tensors = (constant_tensor(value) for value in operands(calls[0]))
    largest = max((tensor.nbytes for tensor in tensors if tensor is not None), default=0)
    return largest < _HUGE_BYTES, -len(calls)


def _copies(function: ir.Function, calls: Sequence[ir.Node]) -> Iterator[_Copy]:
    """A barrier takes only float32, so weights of fewer bits are widened in the first round."""
    sizes: dict[ir.Value | None, int] = {
        value: _weight_bytes(calls, index) for index, value in enumerate(function.inputs)
    }
    tensors = zip(function.inputs, map(constant_tensor, operands(calls[0])), strict=True)
    not_float32 = {value for value, tensor in tensors if tensor and tensor.dtype != FLOAT.onnx}
    constants: set[ir.Value | None] = {value for value, size in sizes.items() if size}
    for node in function:
        if not constants.issuperset(node.inputs):  # onnxruntime does not fold it.
            continue
        constants.update(node.outputs)
        own = [sizes.get(value, 0) for value in node.inputs]
        if (size := max(own, default=0)) < _MIN_WEIGHT_BYTES or standard_op(node) not in _COPYING:
            continue
        sizes[node.outputs[0]], position = size, own.index(size)
        if node.inputs[position] not in not_float32:
            yield _Copy(function, node, position, size)
        elif attribute(node, "to") != FLOAT.onnx:
            not_float32.add(node.outputs[0])


def _weight_bytes(calls: Sequence[ir.Node], index: int) -> int:
    """Return the size in float32 of one argument of the calls, if it is always a weight."""
    total = 0
    for value in {operand(call, index) for call in calls}:
        tensor = constant_tensor(value)
        if tensor is None or not (is_float(tensor.dtype) or tensor.dtype in _ROUNDED):
            return 0
        # Functions that unpack one weight share the result, but only within a round.
        if len({user.op_type for user in users(value) if user.domain == GROUP_DOMAIN}) > 1:
            return 0
        total += tensor.size * FLOAT.bytes
    return total


class _Barriers:
    """The barriers of one function have to be asked for in the order of rounds."""

    def __init__(self, function: ir.Function, names: Names) -> None:
        self._scope = function_scope(function, names)
        self._keys: list[ir.Value | None] = [None]
        """Each becomes a constant in the round of its index. The first round needs none."""

    def hold_back(self, node: ir.Node, position: int, until: int) -> None:
        builder = Builder(self._scope, before=node)
        while len(self._keys) < until:
            held = _barrier(builder, builder.constant(np.array([-1], np.float32)), self._keys[-1])
            self._keys.append(builder.op("Cast", held, to=ir.DataType.INT64))
        held = _barrier(builder, operand(node, position), self._keys[until - 1])
        node.replace_input_with(position, held)


def _barrier(builder: Builder, value: ir.Value, key: ir.Value | None) -> ir.Value:
    """Return the value, which folding sees only in the round after that of the key."""
    held, mask = builder.insert(ir.node("Dropout", [value], num_outputs=2)).outputs
    builder.op("Shape", mask if key is None else builder.op("Reshape", mask, key))
    return held
