"""How far a result may be from the reference."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.graph.constants import constant_derived
from graphpass.graph.walk import all_nodes, nested_graphs
from graphpass.shapes.analysis import Facts

NOISE_FACTOR = 8
"""A few nudged runs underestimate the largest error that rounding can cause."""

MEANINGFUL = 2e-3
_BY_ITEM_SIZE = {8: 1e-10, 4: 1e-5, 2: 4e-3}

# Runtimes compute these to an absolute error, which is all there is of a result near zero.
_SATURATING = frozenset({"Celu", "Elu", "Erf", "Gelu", "GRU", "LSTM", "Selu", "Sigmoid", "Tanh"})


@dataclass(frozen=True)
class Tolerance:
    """By default an element passes within a share of its own size plus the typical size."""

    item_size: int = 4
    """That of the narrowest float type that the reference computes in."""
    saturates: bool = False
    rtol: Mapping[str | None, float] = field(default_factory=dict)
    """The user's own bounds by output, where None stands for every output."""
    atol: Mapping[str | None, float] = field(default_factory=dict)

    def given(self, name: str) -> tuple[float, float] | None:
        """The user's rtol and atol for an output, which replace everything else."""
        rtol, atol = (bounds.get(name, bounds.get(None)) for bounds in (self.rtol, self.atol))
        return None if rtol is None and atol is None else (rtol or 0.0, atol or 0.0)

    def base(self, dtype: np.dtype[Any]) -> float:
        if dtype.kind != "f":
            return 0.0
        return _BY_ITEM_SIZE[min(dtype.itemsize, self.item_size)]

    @property
    def least_scale(self) -> float:
        return 0.05 if self.saturates else 0.0


def drowns(noise: float | None) -> bool:
    """Whether the noise would hide a real difference."""
    return NOISE_FACTOR * (noise or 0.0) > MEANINGFUL


def tolerance_for(model: ir.Model, given: Tolerance, tf32: bool = False) -> Tolerance:
    """`given` holds the user's own bounds. TF32 multiplies with the precision of float16."""
    facts = Facts(model)
    precomputed = constant_derived(model.graph)
    dtypes = {
        facts[value].dtype
        for graph in nested_graphs(model.graph)
        for node in graph
        if node not in precomputed and node.op_type != "Constant"
        for value in node.outputs
    }
    sizes = [max(int(t.itemsize), 4) for t in dtypes if t is not None and t.is_floating_point()]
    saturates = any(node.op_type in _SATURATING for node in all_nodes(model))
    return replace(given, item_size=2 if tf32 else min(sizes, default=4), saturates=saturates)
