"""When batching pays. benchmarks/batchmm.py measures the thresholds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.shapes.analysis import Facts


@dataclass(frozen=True)
class Policy:
    facts: Facts
    min_side: int | None
    min_tree: int | None

    def batches_selected(self, matmuls: Sequence[ir.Node]) -> bool:
        return len(matmuls) >= max(2, self.min_side or 4)

    def batches_side(self, matmuls: Sequence[ir.Node], joined: int, is_free: bool) -> bool:
        return len(matmuls) >= max(2, self.min_side or 8)

    def reduces_tree(self, matmuls: Sequence[ir.Node], free_sides: tuple[bool, bool]) -> bool:
        return len(matmuls) >= max(2, self.min_tree or 4)
