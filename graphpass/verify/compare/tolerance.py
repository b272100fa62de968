"""How far a result may be from the reference."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.graph.constants import constant_derived
from graphpass.graph.dataflow import downstream
from graphpass.graph.walk import all_nodes, nested_nodes, operand
from graphpass.shapes.analysis import Facts
from graphpass.verify.compare.budget import Budget

NOISE_FACTOR = 8
"""A few nudged runs underestimate the largest error that rounding can cause."""

MEANINGFUL = 2e-3
"""Agreement means little where an error of this size could pass."""
GROSS_ERROR = 0.5
"""A relative L2 error of this size is a mismatch, unless rounding too changes the whole result."""

SATURATING = frozenset(
    "BiasGelu Celu Elu Erf FastGelu GRU Gelu LSTM QuickGelu Selu Sigmoid Tanh".split()
)
"""Runtimes compute these to an absolute error, which is all there is of a result near zero."""

PRODUCTS = frozenset(
    """
    Attention Conv ConvTranspose DecoderAttention Einsum FusedConv FusedGemm FusedMatMul GRU Gemm
    LSTM MatMul MatMulNBits MultiHeadAttention RNN
    """.split()
)
"""cuBLAS and cuDNN compute these, in TF32 if they may."""

_ONE_TF32_PRODUCT, _MEANINGFUL_IN_TF32 = 1e-3, 3e-2
_BY_ITEM_SIZE = {8: 1e-10, 4: 1e-5, 2: 4e-3}
_HALVES = {ir.DataType.FLOAT16: _BY_ITEM_SIZE[2], ir.DataType.BFLOAT16: 3.2e-2}
_SATURATED_FLOOR = 0.05
_UNDERFLOW_FLOORS = {8: 1e-290, 4: 1e-30, 2: 2.0**-14}


@dataclass(frozen=True)
class Tolerance:
    """By default an element passes within a share of its own size plus the typical size."""

    item_size: int = 4
    """This is the size of the smallest float type of 4 bytes or more that the reference uses."""
    saturates: bool = False
    low_precision: Mapping[str, float] = field(default_factory=dict)
    """The share for each value that is computed through 16-bit floats or in TF32."""
    tf32: bool = False
    """Whether noise is measured with the operands of products rounded to TF32."""
    rtol: Mapping[str | None, float] = field(default_factory=dict)
    """The user's own bounds by output, where None stands for every output."""
    atol: Mapping[str | None, float] = field(default_factory=dict)
    budget: Budget = field(default_factory=Budget)
    """The budget decides on the outputs that it covers, together with any of those bounds."""
    stored_sizes: Mapping[str, int] = field(default_factory=dict)
    """The size of the float type in which another framework saved each output."""

    @property
    def is_users(self) -> bool:
        return bool(self.rtol or self.atol or self.budget)

    def as_flags(self) -> tuple[str, ...]:
        """Return the user's own bounds as a shell takes them."""
        flags = []
        for kind, bounds in {"rtol": self.rtol, "atol": self.atol, **vars(self.budget)}.items():
            for name, bound in bounds.items():
                setting = f"{bound:g}" if name is None else f"{name}={bound:g}"
                flags.append(f"--{kind.replace('_', '-')} {shlex.quote(setting)}")
        return tuple(flags)

    def given(self, name: str) -> tuple[float, float] | None:
        """The user's rtol and atol for an output, which replace everything else."""
        rtol, atol = (bounds.get(name, bounds.get(None)) for bounds in (self.rtol, self.atol))
        return None if rtol is None and atol is None else (rtol or 0.0, atol or 0.0)

    @property
    def meaningful(self) -> float:
        """A larger error is no match, even if noise explains it."""
        return _MEANINGFUL_IN_TF32 if self.tf32 else MEANINGFUL

    def in_tf32(self, model: ir.Model) -> Tolerance:
        """What follows from a product may be off by its rounding, and by the measured noise."""
        products = [
            value for node in all_nodes(model) if node.op_type in PRODUCTS for value in node.outputs
        ]
        shares = {v.name or "": _ONE_TF32_PRODUCT for v in downstream(model.graph, products)}
        return replace(self, low_precision={**shares, **self.low_precision}, tf32=bool(products))

    def as_coarse_as(self, sets: Iterable[Mapping[str, Any]]) -> Tolerance:
        """No model can be closer to a stored output than the rounding of that output's type."""
        sizes: dict[str, int] = {}
        for outputs in sets:
            for name, data in outputs.items():
                if isinstance(data, np.ndarray) and data.dtype.kind == "f":
                    sizes[name] = min(data.dtype.itemsize, sizes.get(name, 8))
        return replace(self, stored_sizes=sizes)

    def base(self, name: str, dtype: np.dtype[Any]) -> float:
        """The relative error that passes, before the measured noise is added."""
        if dtype.kind != "f":
            return 0.0
        return max(_BY_ITEM_SIZE[self._size(name, dtype)], self.low_precision.get(name, 0.0))

    def floor(self, name: str, dtype: np.dtype[Any]) -> float:
        """The least that a typical size is taken to be."""
        if dtype.kind != "f":
            return 0.0
        if self.saturates:
            return _SATURATED_FLOOR
        return _UNDERFLOW_FLOORS[2 if name in self.low_precision else self._size(name, dtype)]

    def _size(self, name: str, dtype: np.dtype[Any]) -> int:
        return min(dtype.itemsize, self.item_size, self.stored_sizes.get(name, 8))


def noise_hides_errors(noise: float | None) -> bool:
    return NOISE_FACTOR * (noise or 0.0) > MEANINGFUL


def tolerance_for(model: ir.Model, given: Tolerance, tf32: bool = False) -> Tolerance:
    """`given` holds the user's own bounds."""
    facts = Facts(model)
    precomputed = constant_derived(model.graph)
    dtypes = {
        value: dtype
        for node in nested_nodes(model.graph)
        if node not in precomputed and node.op_type != "Constant"
        for value in node.outputs
        if (dtype := facts[value].dtype) is not None and dtype.is_floating_point()
    }
    shares: dict[str, float] = {}
    for half, share in _HALVES.items():
        rounded = [v for v, dtype in dtypes.items() if dtype == half and not _is_cast_input(v)]
        if rounded:
            shares |= {value.name or "": share for value in downstream(model.graph, rounded)}
    item_size = min((max(int(dtype.itemsize), 4) for dtype in dtypes.values()), default=4)
    saturates = any(node.op_type in SATURATING for node in all_nodes(model))
    tolerance = replace(given, item_size=item_size, saturates=saturates, low_precision=shares)
    return tolerance.in_tf32(model) if tf32 else tolerance


def _is_cast_input(value: ir.Value) -> bool:
    """An input rounds the same way in every model, so its cast alone widens no tolerance."""
    node = value.producer()
    return node is not None and node.op_type == "Cast" and operand(node, 0).is_graph_input()
