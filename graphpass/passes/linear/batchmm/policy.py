"""The policy says when batching pays, with the library and without it.

benchmarks/batchmm.py measures that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.graph.walk import operand, users
from graphpass.passes.linear.batchmm.operands import COLUMNS, ROWS, shape_of
from graphpass.passes.precision import mark_of
from graphpass.passes.weights import stored_weight
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import Dim, spelled, static_size

_LONE_ROWS = 4
"""Up to here a matmul takes as long as reading its larger operand does."""
_FEW_ROWS = 16
"""Up to here a node's overhead outweighs the copy that a Split or a Concat makes."""
_LARGE_MATRIX = 2**16
_LONG_SIDE = 128
_ARE_QUANTIZED = "each of their weights has a precision of its own"


@dataclass(frozen=True)
class Policy:
    facts: Facts
    min_side: int | None
    min_tree: int | None
    remark: Callable[[ir.Node, str], None]

    def batches_selected(self, matmuls: Sequence[ir.Node]) -> bool:
        return self._decide(matmuls, self.min_side, 2, "")

    def batches_side(self, matmuls: Sequence[ir.Node], joined: int, is_free: bool) -> bool:
        if any(mark_of(operand(node, joined)) for node in matmuls):
            return self._decide(matmuls, None, None, _ARE_QUANTIZED)
        return self._decide(matmuls, self.min_side, *self._side(matmuls, joined, is_free))

    def reduces_tree(self, matmuls: Sequence[ir.Node], free_sides: tuple[bool, bool]) -> bool:
        if any(mark_of(operand(node, 1)) for node in matmuls):
            return self._decide(matmuls, None, None, _ARE_QUANTIZED)
        return self._decide(matmuls, self.min_tree, *self._tree(matmuls, free_sides))

    def _decide(
        self, matmuls: Sequence[ir.Node], forced: int | None, needed: int | None, why: str
    ) -> bool:
        """`needed` is the number that pays, or None if no number does."""
        if len(matmuls) < 2:
            return False
        if forced is not None:
            needed, why = forced, "the pass's options say so"
        if needed is not None and len(matmuls) >= needed:
            return True
        verdict = "stay apart" if needed is None else f"are fewer than {needed}"
        for node in matmuls:
            self.remark(node, f"these {len(matmuls)} matmuls {verdict}, as {why}")
        return False

    def _side(
        self, matmuls: Sequence[ir.Node], joined: int, is_free: bool
    ) -> tuple[int | None, str]:
        parts = [operand(node, joined) for node in matmuls]
        shared = shape_of(operand(matmuls[0], 1 - joined), self.facts)
        if _would_be_stored_twice(parts):
            return None, "other nodes need their weights as they are"
        if all(map(stored_weight, parts)):
            rows = static_size((*shared[:-2], shared[ROWS if joined else COLUMNS]))
            is_few = rows is not None and rows <= _FEW_ROWS
            why = f"splitting a result of {rows or 'unknown'} rows costs more than it saves"
            if not is_few:
                why += f". It pays for 4 or more, of up to {_FEW_ROWS} rows, and min_side forces it"
            return (4 if is_few else None), why
        if is_free:
            return 2, ""
        extents = [shape_of(part, self.facts)[COLUMNS if joined else ROWS] for part in parts]
        is_large = (static_size(shared) or 0) >= _LARGE_MATRIX
        is_lone = _at_most(extents, _LONE_ROWS)
        needed = None
        if is_large and is_lone:
            needed = 2
        elif is_lone or (is_large and _may_be_few(extents)):
            needed = 8
        sizes = f"{spelled(shape_of(parts[0], self.facts))} beside {spelled(shared)}"
        return needed, f"joining operands such as {sizes} costs more than it saves"

    def _tree(
        self, matmuls: Sequence[ir.Node], free_sides: tuple[bool, bool]
    ) -> tuple[int | None, str]:
        lefts, rights = ([operand(node, side) for node in matmuls] for side in (0, 1))
        if _would_be_stored_twice(lefts) or _would_be_stored_twice(rights):
            return None, "other nodes need their weights as they are"
        outer = shape_of(matmuls[0].outputs[0], self.facts)[ROWS:]
        inner = [shape_of(left, self.facts)[COLUMNS] for left in lefts]
        is_wide = all(isinstance(size, int) and size >= _LONG_SIDE for size in outer)
        if all(free_sides) or (is_wide and _may_be_few(inner)):
            return 2, ""
        is_cheap = any(free_sides) or is_wide or _may_be_few(inner)
        why = f"joining the inner sizes {spelled(tuple(inner))} costs more than it saves"
        return (4 if is_cheap else None), why


def _at_most(sizes: Sequence[Dim], limit: int) -> bool:
    return all(isinstance(size, int) and size <= limit for size in sizes)


def _may_be_few(sizes: Sequence[Dim]) -> bool:
    return _at_most([size for size in sizes if isinstance(size, int)], _FEW_ROWS)


def _would_be_stored_twice(weights: Sequence[ir.Value]) -> bool:
    """Weights that only matmuls read, all equally often, are joined the same way each time."""
    if not all(map(stored_weight, weights)):
        return False
    readers = [users(weight) for weight in weights]
    is_even = len({len(nodes) for nodes in readers}) == 1
    return not is_even or any(node.op_type != "MatMul" for nodes in readers for node in nodes)
