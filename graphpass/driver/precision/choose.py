"""Choosing the bits of each layer, from the errors that are measured for choices."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from graphpass.driver.precision.probe import Plan
from graphpass.progress import Progress, Step


@dataclass
class Chooser:
    forms: Mapping[str, tuple[int, ...]]
    gains: Mapping[str, float]
    """Each is in proportion to the time that a layer saves by a step down."""
    measure: Callable[[Plan], float]
    """It gives the largest share of its budget that an output uses under a plan."""
    progress: Progress
    _measured: dict[frozenset[tuple[str, int]], float] = field(default_factory=dict)

    def error(self, plan: Plan) -> float:
        key = frozenset(plan.items())
        if key not in self._measured:
            self._measured[key] = self.measure(plan)
        return self._measured[key]

    def error_alone(self, layer: str, bits: int) -> float | None:
        """Return it only if it was measured."""
        return self._measured.get(frozenset({(layer, bits)}))

    def plan_within(self, limit: float) -> Plan:
        """16 bits cost so much less error than 8 that they get the budget first."""
        narrowest = {layer: min(forms) for layer, forms in self.forms.items()}
        if self.error(narrowest) <= limit:
            return narrowest
        if self.error({}) > limit:
            return {}
        return self._lowered(self._lowered({}, 16, limit), 8, limit)

    def _lowered(self, plan: Plan, bits: int, limit: float) -> Plan:
        """Lower the layers that cost the least error for their gain, as many as fit."""
        layers = [
            layer
            for layer, forms in self.forms.items()
            if bits in forms and (layer in plan or bits == max(forms))
        ]

        def lowering(count: int) -> Plan:
            return {**plan, **dict.fromkeys(layers[:count], bits)}

        if self.error(lowering(len(layers))) <= limit:
            return lowering(len(layers))
        costs = {}
        for done, layer in enumerate(layers):
            self.progress(Step(f"measuring each layer at {bits} bits", done, len(layers)))
            # The errors of different layers are about independent, so their squares add up.
            added = self.error({layer: bits}) ** 2 - self.error({}) ** 2
            costs[layer] = added / self.gains[layer]
        layers.sort(key=costs.__getitem__)
        self.progress(f"choosing the layers that get {bits} bits")
        too_many = bisect.bisect_right(
            range(len(layers)), limit, lo=1, key=lambda count: self.error(lowering(count))
        )
        return lowering(too_many - 1)
