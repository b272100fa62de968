"""Choosing the number type of each layer, from the errors that are measured for choices."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from graphpass.passes.precision import NumberType
from graphpass.progress import Progress, Step

Choice: TypeAlias = Mapping[str, NumberType]
"""A choice has the type of each rounded layer, by the layer's key."""


@dataclass
class Chooser:
    gains: Mapping[str, Mapping[NumberType, float]]
    """What each layer saves in each of its forms, against float32."""
    error: Callable[[Choice], float]
    """Returns the largest share of a budget that a choice uses."""
    quick_error: Callable[[Choice], float]
    """Does the same on fewer inputs, to rank the layers."""
    progress: Progress

    @property
    def fewest_bits(self) -> Choice:
        return {layer: min(forms) for layer, forms in self.gains.items()}

    def choice_within(self, limit: float) -> Choice:
        """A type with more bits costs so much less error that it gets the budget first."""
        if self.error(self.fewest_bits) <= limit:
            return self.fewest_bits
        if self.error({}) > limit:
            return {}
        choice: Choice = {}
        for bits in sorted({f.bits for forms in self.gains.values() for f in forms}, reverse=True):
            choice = self._lowered(choice, bits, limit)
        return choice

    def _lowered(self, choice: Choice, bits: int, limit: float) -> Choice:
        """Lower the layers that cost the least error for their gain, as many as fit."""
        steps = [
            (layer, form)
            for layer, forms in self.gains.items()
            for form in forms
            if form.bits == bits and (layer in choice or form == max(forms))
        ]

        def lowering(count: int) -> Choice:
            return {**choice, **dict(steps[:count])}

        if self.error(lowering(len(steps))) <= limit:
            return lowering(len(steps))
        added, costs = {}, {}
        for done, step in enumerate(steps):
            layer, form = step
            self.progress(Step(f"measuring each layer in {form}", done, len(steps)))
            # The errors of different layers are about independent, so their squares add up.
            added[step] = self.quick_error({layer: form}) ** 2 - self.quick_error({}) ** 2
            before = self.gains[layer][choice[layer]] if layer in choice else 0
            costs[step] = added[step] / (self.gains[layer][form] - before)
        steps.sort(key=costs.__getitem__)
        # A large layer that is unlikely to fit must not keep out the small ones after it.
        room, too_large = limit**2 - self.error(choice) ** 2, set()
        for step in steps:
            if added[step] <= room:
                room -= added[step]
            else:
                too_large.add(step)
        steps.sort(key=too_large.__contains__)
        self.progress(f"choosing the layers that get {bits} bits")
        too_many = bisect.bisect_right(
            range(len(steps)), limit, lo=1, key=lambda count: self.error(lowering(count))
        )
        return lowering(too_many - 1)
