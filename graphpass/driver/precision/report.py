"""What `--precision` has done, and why."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LayerPrecision:
    """One attention, or all the products with one weight, by the name of the first."""

    name: str
    op_type: str
    bits: int
    share: float | None
    """The layer's part of the multiply-adds, among the layers that can be rounded."""
    reason: str | None
    """Why the layer has more bits than were asked for."""
    budget_used: float | None
    """The share of the budget that it alone would use with fewer, if that was measured."""


@dataclass(frozen=True, kw_only=True)
class PrecisionReport:
    bits: int
    max_error: dict[str, float]
    errors: dict[str, float]
    """The largest of each output, over all runs of the check. Empty if no layer is rounded."""
    chosen_on: tuple[str, ...]
    held_out: tuple[str, ...]
    """These sets of inputs were only checked."""
    layers: tuple[LayerPrecision, ...]
