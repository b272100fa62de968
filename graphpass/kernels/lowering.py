"""Lowering turns the explicit form of a fusion group into the kernel IR.

An Expand becomes a stride of 0 and a Split an offset, so neither leaves an instruction.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphpass.graph.constants import constant_array
from graphpass.graph.walk import is_used, operand, operands
from graphpass.kernels.anchor import Anchor
from graphpass.kernels.expressions import Expr, Recorder
from graphpass.kernels.formulas import compute, require_computed_types
from graphpass.kernels.loop import Kernel, Load, Output, Piece, SplitMode, Store
from graphpass.kernels.rows import ROW_FORMULAS, elementwise_operands, row_axes
from graphpass.kernels.types import FLOAT, UnsupportedError, element_type
from graphpass.ops.kinds import REDUCTIONS
from graphpass.ops.standard import attribute, constant_ints, has_parameter, produced_by
from graphpass.shapes.fact import Fact


@dataclass(frozen=True)
class _Mapped:
    """A tensor is its element, and the loads whose shapes broadcast to its shape."""

    element: Expr | Load
    extent: frozenset[Load]
    is_reduced: bool = False
    """Whether it has one element for each row, and so is smaller than its extent."""


def lower_group(
    body: ir.Graph,
    facts: Mapping[ir.Value, Fact],
    anchor_of: Callable[[ir.Node], Anchor | None],
) -> Kernel:
    """Lower an explicit body, given the facts of its values, or raise `UnsupportedError`."""
    lowering = Lowering(body, facts)
    for node in body:
        if (anchor := anchor_of(node)) is not None:
            lowering.add_anchor(anchor, operands(node), node.outputs[0])
        else:
            lowering.add(node)
    kernel = lowering.kernel(body.outputs)
    if kernel.anchor is None:
        return kernel
    return replace(kernel, anchor=kernel.anchor.with_epilogue(kernel))


class Lowering:
    def __init__(self, body: ir.Graph, facts: Mapping[ir.Value, Fact]) -> None:
        self.recorder = Recorder()
        self._body, self._facts = body, facts
        self._kernel = Kernel(tuple(element_type(facts[v].dtype) for v in body.inputs), (), ())
        self._tensors: dict[ir.Value, _Mapped] = {}
        for index, value in enumerate(body.inputs):
            self._define_load(value, Load(self._kernel.inputs[index], index))

    def kernel(self, results: Sequence[ir.Value]) -> Kernel:
        outputs = tuple(map(self._output, results))
        return replace(self._kernel, instructions=self.recorder.instructions, outputs=outputs)

    def add_anchor(self, anchor: Anchor, sources: Sequence[ir.Value], result: ir.Value) -> None:
        inputs = list(self._body.inputs)
        if self._kernel.anchor is not None or not all(value in inputs for value in sources):
            raise UnsupportedError("a second anchor, or one of computed values")
        positions = tuple(map(inputs.index, sources))
        self._kernel = replace(self._kernel, anchor=anchor, operands=positions)
        self._define_load(result, Load(FLOAT, len(inputs)))

    def add(self, node: ir.Node) -> None:
        if node.op_type == "Expand":
            self._expand(node)
        elif node.op_type == "Split":
            self._split(node)
        elif node.op_type in ROW_FORMULAS:
            self._row_op(node)
        elif node.op_type not in ("Constant", "Shape", "Concat"):  # read where they are used
            self._compute(node, [None if v is None else self._tensor(v) for v in node.inputs])

    def _compute(self, node: ir.Node, tensors: Sequence[_Mapped | None]) -> None:
        element = compute(node, [None if t is None else self._expr(t.element) for t in tensors])
        require_computed_types(node, lambda value: self._facts[value].dtype)
        extent = frozenset(load for tensor in tensors if tensor for load in tensor.extent)
        sources = [tensor for tensor in tensors if tensor and tensor.extent]
        is_reduced = node.op_type in REDUCTIONS or (
            bool(sources) and all(tensor.is_reduced for tensor in sources)
        )
        self._tensors[node.outputs[0]] = _Mapped(element, extent, is_reduced)

    def _row_op(self, node: ir.Node) -> None:
        rank = self._facts[operand(node, 0)].rank
        axes = row_axes(node, rank, self._body.opset_imports[""])
        if self._kernel.row_axes not in (0, axes):
            raise UnsupportedError("reductions over different axes")
        self._kernel = replace(self._kernel, row_axes=axes)
        tensors = [self._tensor(value) for value in elementwise_operands(node)]
        if node.op_type == "InstanceNormalization":
            tensors[1:] = [_by_channel(tensor, axes) for tensor in tensors[1:]]
        self._compute(node, tensors)

    def _output(self, value: ir.Value) -> Output:
        concat = produced_by(value, "Concat")
        parts = [self._tensor(part) for part in (operands(concat) if concat else [value])]
        if any(part.is_reduced for part in parts):
            raise UnsupportedError("a reduction as the result of a group")
        stores = tuple(
            Store(self._expr(part.element).register, self._registers(part.extent)) for part in parts
        )
        axis = attribute(concat, "axis") if concat else 0
        return Output(element_type(self._facts[value].dtype), stores, axis)

    def _expand(self, node: ir.Node) -> None:
        shape = produced_by(node.inputs[1], "Shape")
        if shape is None or shape.attributes:
            raise UnsupportedError("an Expand to anything but the shape of another value")
        source, other = self._tensor(operand(node, 0)), self._tensor(operand(shape, 0))
        self._tensors[node.outputs[0]] = _Mapped(source.element, source.extent | other.extent)

    def _split(self, node: ir.Node) -> None:
        whole = self._tensor(operand(node, 0))
        if not isinstance(whole.element, Load) or any(load.piece for load in whole.extent):
            raise UnsupportedError("a Split of a computed value")
        source = tuple(sorted(load.input for load in whole.extent))
        mode, sizes = split_mode_of(node)
        for index, value in enumerate(node.outputs):
            if is_used(value):
                piece = Piece(source, attribute(node, "axis", 0), mode, sizes, index)
                self._define_load(value, Load(whole.element.storage, whole.element.input, piece))

    def _define_load(self, value: ir.Value, load: Load) -> None:
        self._tensors[value] = _Mapped(load, frozenset({load}))

    def _tensor(self, value: ir.Value) -> _Mapped:
        if value in self._tensors:
            return self._tensors[value]
        array = constant_array(value)
        if array is None or array.ndim:
            raise UnsupportedError("an operand that is neither an input nor a scalar")
        dtype = element_type(ir.DataType.from_numpy(array.dtype)).arithmetic
        return _Mapped(self.recorder.immediate(array, dtype), frozenset())

    def _expr(self, element: Expr | Load) -> Expr:
        # Loads are recorded on first use: an input that is only split is never loaded whole.
        return self.recorder.record(element) if isinstance(element, Load) else element

    def _registers(self, loads: frozenset[Load]) -> tuple[int, ...]:
        return tuple(sorted(self._expr(load).register for load in sorted(loads, key=repr)))


def _by_channel(vector: _Mapped, spatial_axes: int) -> _Mapped:
    if not isinstance(vector.element, Load) or vector.element.piece:
        raise UnsupportedError("a norm whose scale or bias is computed in its group")
    load = replace(vector.element, added_axes=spatial_axes)
    return _Mapped(load, frozenset({load}))


def split_mode_of(split: ir.Node) -> tuple[SplitMode, tuple[int, ...]]:
    count = len(split.outputs)
    if not has_parameter(split, "split", 1):
        uneven = "num_outputs" in split.attributes
        return SplitMode.LAST_SHORTER if uneven else SplitMode.EQUAL, (0,) * count
    sizes = constant_ints(split, "split", 1)
    if sizes is None or len(sizes) != count or min(sizes) < 0:
        raise UnsupportedError("a Split by sizes that are computed at run time")
    return SplitMode.GIVEN, tuple(sizes)
