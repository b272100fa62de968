"""Turning the explicit form of a fusion group into a loop.

An Expand becomes a stride of 0 and a Split an offset, so neither leaves an instruction.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphpass.graph.constants import constant_array
from graphpass.graph.walk import is_used, operand, operands
from graphpass.kernels.formulas import compute, scalar_type
from graphpass.kernels.loop import Division, Kernel, Load, Output, Piece, Scalar, Store
from graphpass.kernels.products import Product
from graphpass.kernels.rows import ROW_FORMULAS, elementwise_operands, row_axes
from graphpass.kernels.terms import Tape, Term, UnsupportedError
from graphpass.ops.standard import attribute, constant_ints, has_parameter, produced_by
from graphpass.shapes.fact import Fact


@dataclass(frozen=True)
class _Mapped:
    """A tensor: its element, and the loads whose shapes broadcast to its shape."""

    element: Term | Load
    extent: frozenset[Load]
    is_reduced: bool = False
    """Whether it has one element for each row, and so is smaller than its extent."""


def lower_group(
    body: ir.Graph,
    facts: Mapping[ir.Value, Fact],
    product_of: Callable[[ir.Node], Product | None],
) -> Kernel:
    """`facts` are those of the body's values. Raises `UnsupportedError` if it is not explicit."""
    lowering = Lowering(body, facts)
    for node in body:
        if (product := product_of(node)) is not None:
            lowering.add_product(product, operands(node), node.outputs[0])
        else:
            lowering.add(node)
    return lowering.kernel(body.outputs)


class Lowering:
    def __init__(self, body: ir.Graph, facts: Mapping[ir.Value, Fact]) -> None:
        self.tape = Tape()
        self._body, self._facts = body, facts
        self._kernel = Kernel(tuple(scalar_type(facts[v].dtype) for v in body.inputs), (), ())
        self._tensors: dict[ir.Value, _Mapped] = {}
        for index, value in enumerate(body.inputs):
            self._define_load(value, Load(self._kernel.inputs[index], index))

    def kernel(self, results: Sequence[ir.Value]) -> Kernel:
        outputs = tuple(map(self._output, results))
        return replace(self._kernel, instructions=self.tape.instructions, outputs=outputs)

    def add_product(self, product: Product, sources: Sequence[ir.Value], result: ir.Value) -> None:
        inputs = list(self._body.inputs)
        if self._kernel.product is not None or not all(value in inputs for value in sources):
            raise UnsupportedError("a second product, or one of computed values")
        positions = tuple(map(inputs.index, sources))
        self._kernel = replace(self._kernel, product=product, operands=positions)
        self._define_load(result, Load(Scalar.F32, len(inputs)))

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
        element = compute(node, [None if t is None else self._term(t.element) for t in tensors])
        extent = frozenset(load for tensor in tensors if tensor for load in tensor.extent)
        sources = [tensor for tensor in tensors if tensor and tensor.extent]
        is_reduced = node.op_type.startswith("Reduce") or (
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
            Store(self._term(part.element).register, self._registers(part.extent)) for part in parts
        )
        axis = attribute(concat, "axis") if concat else 0
        return Output(parts[0].element.dtype, stores, axis)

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
        division, sizes = division_of(node)
        for index, value in enumerate(node.outputs):
            if is_used(value):
                piece = Piece(source, attribute(node, "axis", 0), division, sizes, index)
                self._define_load(value, Load(whole.element.dtype, whole.element.input, piece))

    def _define_load(self, value: ir.Value, load: Load) -> None:
        self._tensors[value] = _Mapped(load, frozenset({load}))

    def _tensor(self, value: ir.Value) -> _Mapped:
        if value in self._tensors:
            return self._tensors[value]
        array = constant_array(value)
        if array is None or array.ndim:
            raise UnsupportedError("an operand that is neither an input nor a scalar")
        dtype = scalar_type(ir.DataType.from_numpy(array.dtype))
        return _Mapped(self.tape.immediate(array, dtype), frozenset())

    def _term(self, element: Term | Load) -> Term:
        # Loads are recorded on first use: an input that is only split is never loaded whole.
        return self.tape.record(element) if isinstance(element, Load) else element

    def _registers(self, loads: frozenset[Load]) -> tuple[int, ...]:
        return tuple(sorted(self._term(load).register for load in sorted(loads, key=repr)))


def _by_channel(vector: _Mapped, spatial_axes: int) -> _Mapped:
    if not isinstance(vector.element, Load) or vector.element.piece:
        raise UnsupportedError("a norm whose scale or bias is computed in its group")
    load = replace(vector.element, added_axes=spatial_axes)
    return _Mapped(load, frozenset({load}))


def division_of(split: ir.Node) -> tuple[Division, tuple[int, ...]]:
    count = len(split.outputs)
    if not has_parameter(split, "split", 1):
        uneven = "num_outputs" in split.attributes
        return Division.LAST_SHORTER if uneven else Division.EQUAL, (0,) * count
    sizes = constant_ints(split, "split", 1)
    if sizes is None or len(sizes) != count or min(sizes) < 0:
        raise UnsupportedError("a Split by sizes that are computed at run time")
    return Division.GIVEN, tuple(sizes)
