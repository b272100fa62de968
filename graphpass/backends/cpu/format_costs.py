"""Which number types pay on a kind of CPU, by an estimate of their time against float32."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from graphpass.backends.cpu.formats import FORMATS, ProductFormat
from graphpass.backends.cpu.isa import Feature, meets
from graphpass.passes.precision import NumberType

_BEST_FIRST = (Feature.VNNI, Feature.AVX512, Feature.AVX2, Feature.DOTPROD)
_ROUNDING_COST = 10
"""Rounding an input takes as long as so many multiply-adds of floats."""
_BLOCK_COSTS = {Feature.VNNI: 2, Feature.AVX512: 3, Feature.AVX2: 4, Feature.DOTPROD: 4}
"""So does scaling the sum of a block."""
_LEAST_SAVING = 0.1


@dataclass(frozen=True)
class Product:
    """Each of its inputs goes into `filters * taps` sums, over so many channels."""

    channels: int
    filters: int
    taps: int = 1
    has_winograd: bool = False
    rounds_columns: bool = False
    """Whether its right operand is rounded while the model runs."""

    @property
    def time_in_floats(self) -> float:
        """Winograd saves three quarters of the products, and pays for its transforms."""
        if not self.has_winograd:
            return 1
        return min(1, 0.3 + 2 / self.channels + 3 / self.filters)


@dataclass(frozen=True)
class Costs:
    """The formats in which a kind of CPU should multiply, the most exact first."""

    times: dict[ProductFormat, float]
    block_cost: float = 0

    @classmethod
    def of(cls, library: Collection[str], machine: Collection[str], least_bits: int) -> Costs:
        """The kind is this machine's, as far as the library serves it. The machine has to run each
        format too, as it measures the error.
        """
        served = [feature for feature in _BEST_FIRST if feature in library]
        kind = next((feature for feature in served if feature in machine), None)
        if (kind := kind or next(iter(served), None)) is None:
            return cls({})
        usable = (
            each for each in FORMATS if each.bits >= least_bits and meets(machine, each.needs)
        )
        return cls({f: f.times[kind] for f in usable if kind in f.times}, _BLOCK_COSTS[kind])

    def forms(self, product: Product) -> dict[NumberType, float]:
        """Return the formats that gain on all with more bits, each with the time that it saves."""
        savings: dict[NumberType, float] = {}
        best = product.time_in_floats
        for each, time in self.times.items():
            if product.rounds_columns and not each.rounds_columns:
                continue
            time += _ROUNDING_COST / (product.filters * product.taps)
            time += self.block_cost / min(product.channels, each.block)
            if time <= best * (1 - _LEAST_SAVING):
                best = time
            elif each.is_rotated or not product.has_winograd or time > 1:
                continue
            # Winograd can widen such weights, and on a small image the direct product gains.
            savings[each] = product.time_in_floats - best
        return savings
