"""What `--precision` has done, and why."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LayerPrecision:
    """An attention, or the readers of one weight by the name of the first. In float16, a node."""

    name: str
    op_type: str
    layer: str
    """The layer of the source model that the node `name` came from, or nothing."""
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
    forecast: float | None
    """The share of the budget that nearly all further sets of such inputs will stay within."""
    chosen_on: tuple[str, ...]
    held_out: tuple[str, ...]
    """These sets of inputs only confirmed the choice."""
    layers: tuple[LayerPrecision, ...]
