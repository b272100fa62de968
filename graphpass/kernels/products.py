"""The matmuls, convolutions and attentions that a kernel can start with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

PRODUCT = "graphpass.product"
"""The key in a function's `meta` that says which product its body computes."""

PANEL = 16
"""Weights are stored in panels of this many columns, as `include/tile.h` reads them."""

Pair: TypeAlias = tuple[int, int]


@dataclass(frozen=True)
class MatMul:
    """Takes a tensor and packed weights."""

    depth: int
    columns: int
    runs_backwards: bool = False
    """Whether it starts with the last columns, which an earlier reader has left in the cache."""


@dataclass(frozen=True)
class Conv:
    """Takes an image, weights and perhaps a bias. A 1-D convolution has a height of 1."""

    spatial_axes: int
    in_channels: int
    out_channels: int
    groups: int
    is_transposed: bool
    is_packed: bool
    may_pair: bool
    """Whether outputs may be computed in pairs, as `include/pairs.h` does."""
    has_subnormals: bool
    """Whether its weights call for `include/subnormals.h`."""
    kernel: Pair
    strides: Pair
    dilations: Pair
    pads_before: Pair
    pads_after: Pair
    output_padding: Pair


@dataclass(frozen=True)
class Attention:
    """Takes a query, a key and a value. The kernel's loop turns their products into scores."""

    orders: tuple[tuple[int, ...], ...]
    """How the three, and the result, are transposed. Empty for one that is not."""
    zeroes_nan: bool
    scale: float
    """The product of the constant factors of the query and the key."""


Product: TypeAlias = MatMul | Conv | Attention


def product_of(model: ir.Model, call: ir.Node) -> Product | None:
    function = model.functions.get(call.op_identifier())
    return None if function is None else function.meta.get(PRODUCT)


def takes_epilogue(model: ir.Model, call: ir.Node) -> bool:
    return isinstance(product_of(model, call), MatMul | Conv)
