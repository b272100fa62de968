"""Choosing the number type of each layer, from the errors that are measured for choices."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from graphpass.driver.precision.probe import Choice
from graphpass.passes.precision import NumberType
from graphpass.progress import Progress, Step


@dataclass
class Chooser:
    forms: Mapping[str, tuple[NumberType, ...]]
    gains: Mapping[str, float]
    """A layer's gain is in proportion to the time that it saves by a step down."""
    measure: Callable[[Choice], float]
    """Returns the largest share of its budget that an output uses under a choice."""
    progress: Progress
    _measured: dict[frozenset[tuple[str, NumberType]], float] = field(default_factory=dict)

    def error(self, choice: Choice) -> float:
        key = frozenset(choice.items())
        if key not in self._measured:
            self._measured[key] = self.measure(choice)
        return self._measured[key]

    def error_alone(self, layer: str, form: NumberType) -> float | None:
        """Return the error of rounding only this layer, if that was measured."""
        return self._measured.get(frozenset({(layer, form)}))

    def choice_within(self, limit: float) -> Choice:
        """A type with more bits costs so much less error that it gets the budget first."""
        fewest_bits = {layer: min(forms) for layer, forms in self.forms.items()}
        if self.error(fewest_bits) <= limit:
            return fewest_bits
        if self.error({}) > limit:
            return {}
        choice: Choice = {}
        for form in sorted({form for forms in self.forms.values() for form in forms}, reverse=True):
            choice = self._lowered(choice, form, limit)
        return choice

    def _lowered(self, choice: Choice, form: NumberType, limit: float) -> Choice:
        """Lower the layers that cost the least error for their gain, as many as fit."""
        layers = [
            layer
            for layer, forms in self.forms.items()
            if form in forms and (layer in choice or form == max(forms))
        ]

        def lowering(count: int) -> Choice:
            return {**choice, **dict.fromkeys(layers[:count], form)}

        if self.error(lowering(len(layers))) <= limit:
            return lowering(len(layers))
        costs = {}
        for done, layer in enumerate(layers):
            self.progress(Step(f"measuring each layer in {form}", done, len(layers)))
            # The errors of different layers are about independent, so their squares add up.
            added = self.error({layer: form}) ** 2 - self.error({}) ** 2
            costs[layer] = added / self.gains[layer]
        layers.sort(key=costs.__getitem__)
        self.progress(f"choosing the layers that get {form}")
        too_many = bisect.bisect_right(
            range(len(layers)), limit, lo=1, key=lambda count: self.error(lowering(count))
        )
        return lowering(too_many - 1)
