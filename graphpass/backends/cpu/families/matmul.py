"""The matmul family multiplies a tensor by a matrix of constant weights.

pack-matmul stores the weights in panels, and moves the op into a function that unpacks them:

    y = MatMul (x, w)    ->    y = graphpass.packed_matmul_0 (x, packed)
    w: float[64, 48]           packed: float[3, 64, 16]
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphpass.backends.cpu.family import AnchorPass
from graphpass.backends.cpu.formats import ProductFormat, take_format
from graphpass.backends.cpu.layouts import PANEL, Layout, exact_half
from graphpass.backends.cpu.packing import PackedAnchor, pack
from graphpass.graph.constants import constant_array
from graphpass.graph.scope import Scope
from graphpass.graph.walk import operands
from graphpass.kernels.loop import MAX_RANK, Apply, Immediate, Instruction, Kernel
from graphpass.kernels.types import FLOAT, Scalar
from graphpass.ops.standard import standard_op
from graphpass.passes.base import Context, option
from graphpass.passes.weights import stored_weight
from graphpass.shapes.dims import static_size

_CACHED_WEIGHTS = 2**16
"""A matrix of up to this many weights stays in the cache between two of its readers."""


@dataclass(frozen=True, kw_only=True)
class MatMul(PackedAnchor):
    """The operands are a tensor and the packed weights."""

    family = "matmul"

    depth: int
    columns: int
    runs_backwards: bool
    """Whether it starts with the last columns, which an earlier reader has left in the cache."""
    is_plain: bool = False
    """Whether its epilogue is no more than the next two say, which the microkernel can do."""
    adds: bool = False
    has_relu: bool = False

    @property
    def variant(self) -> str:
        if self.layout.format:
            return self.layout.format.name
        return "backwards" if self.runs_backwards else "forwards"

    def parameters(self) -> dict[str, object]:
        return super().parameters() | {"format": self.layout.format or self.layout.element}

    def with_epilogue(self, kernel: Kernel) -> MatMul:
        stores = [store for _, store in kernel.stores]
        loads = kernel.loads
        types = {kernel.outputs[0].storage, *(load.storage for load in loads.values())}
        if len(stores) != 1 or types != {FLOAT}:
            return self
        rectified = _operand_of_relu(kernel.instructions, stores[0].register)
        register = stores[0].register if rectified is None else rectified
        last = kernel.instructions[register]
        adds = isinstance(last, Apply) and last.primitive == "add"
        terms = last.operands if isinstance(last, Apply) and adds else (register,)
        if sorted(terms) != sorted(loads):
            return self
        return replace(self, is_plain=True, adds=adds, has_relu=rectified is not None)


def _operand_of_relu(instructions: Sequence[Instruction], register: int) -> int | None:
    """Return x if the register holds `select(x < 0, 0, x)`."""
    choice = instructions[register]
    if not isinstance(choice, Apply) or choice.primitive != "select":
        return None
    test, zero, x = choice.operands
    is_test = instructions[test] == Apply(Scalar.BOOL, "lt", (x, zero))
    return x if is_test and instructions[zero] == Immediate(Scalar.F32, 0) else None


def matmul_layout(depth: int, columns: int, product: ProductFormat | None = None) -> Layout:
    """Pack [depth, columns] as [panel, depth, column in the panel]."""
    if product:
        return Layout((depth, columns)).rounded((1, depth, columns), product)
    return Layout((depth, columns)).in_panels((depth, columns), axis=1, order=(1, 0, 2))


@dataclass(frozen=True)
class PackMatMul(AnchorPass):
    """Give each matmul with constant weights a kernel, and store the weights as it reads them."""

    min_weights: int = option(4096, "leave smaller matrices to onnxruntime")
    narrow: bool = option(True, "store large weights in 16 bits, if that holds each exactly")

    def run_on(self, context: Context, scope: Scope) -> None:
        anchors: dict[ir.Node, MatMul] = {}
        layouts: dict[ir.Value, Layout] = {}
        earlier_readers: Counter[tuple[ir.Graph | None, ir.Value]] = Counter()
        for node in ir.traversal.RecursiveGraphIterator(scope.graph):
            # Branches can share a weight, so the graph that has it packs it for them all.
            if standard_op(node) != "MatMul" or operands(node)[1].graph is not scope.graph:
                continue
            if (sizes := self._sizes(context, node)) is None:
                continue
            (depth, columns), reader = sizes, (node.graph, operands(node)[1])
            # A recurrent layer reads one matrix again and again, and may not cache it all.
            turns = depth * columns > _CACHED_WEIGHTS and earlier_readers[reader] % 2 == 1
            earlier_readers[reader] += 1
            if (weight := operands(node)[1]) not in layouts:
                layouts[weight] = self._layout(weight, depth, columns, scope.opset)
            anchors[node] = MatMul(
                layout=layouts[weight], depth=depth, columns=columns, runs_backwards=turns
            )
        pack(context.model, scope, anchors, ties_embeddings=True)
        context.count("matmuls packed", len(anchors))
        context.count(
            "weights in fewer bits", sum(each.element != FLOAT for each in layouts.values())
        )

    def _layout(self, weight: ir.Value, depth: int, columns: int, opset: int) -> Layout:
        layout = matmul_layout(depth, columns, take_format(weight))
        stored = constant_array(stored_weight(weight))
        if not self.narrow or layout.format or stored is None or stored.size < _CACHED_WEIGHTS:
            return layout
        half = exact_half(stored, opset)
        return layout if half is None else layout.converted(half)

    def _sizes(self, context: Context, node: ir.Node) -> tuple[int, int] | None:
        """Return the depth and the columns of a matmul that gains from a kernel."""
        left, right = operands(node)
        tensor, matrix = context.facts[left], context.facts[right]
        if stored_weight(right) is None or matrix.rank != 2:
            context.remark(node, "its right operand is not a constant matrix")
            return None
        if tensor.dtype != ir.DataType.FLOAT or not 0 < (tensor.rank or 0) <= MAX_RANK:
            context.remark(node, "its left operand is not known to be a float32 tensor")
            return None
        if stored_weight(left) is not None:  # onnxruntime folds it
            return None
        depth, columns = (static_size((dim,)) or 0 for dim in matrix.shape or ())
        if depth * columns < max(self.min_weights, 1) or columns < PANEL:
            context.remark(node, f"a {depth}x{columns} matrix is too small to gain from a kernel")
            return None
        return depth, columns
