"""The search for the target cpu, whose kernels multiply integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphpass.driver.compilation import Compilation, StagedModel
from graphpass.driver.precision.choose import Choice
from graphpass.driver.precision.input_sizes import measure_input_sizes
from graphpass.driver.precision.integer_probe import IntegerProbe, marking_pass
from graphpass.driver.precision.report import LayerPrecision
from graphpass.driver.precision.search import Search
from graphpass.driver.precision.trials import RECORD, for_choosing, real_inputs, real_sets
from graphpass.errors import InternalError, RunError
from graphpass.graph.constants import Array
from graphpass.passes.precision import SAFE_BITS, WIDE, Mark, MarkLayers, NumberType
from graphpass.pipeline.manager import NamedPass, with_pass
from graphpass.runtime.setup import Feed
from graphpass.verify.model_under_test import ModelUnderTest

_SIZE_WORTH = 0.5
"""Saving a share of the weights' bytes counts so much against saving that share of the time."""


class IntegerSearch(Search):
    def __init__(self, job: Compilation) -> None:
        names, self._sizes = real_inputs(job.cases), dict[str, Array]()
        if names and job.settings.precision < SAFE_BITS:
            cases = for_choosing(real_sets(job.cases))
            self._sizes = measure_input_sizes(job, marking_pass(job.pipeline), cases)
        self._switched = IntegerProbe(job, names, self._sizes)
        super().__init__(job, self._switched.subject)
        self._layers, self._marks = self._switched.layers, dict[str, Mark]()
        try:
            self._work = self._switched.multiply_adds([c.feed for c in self._trials.chosen_on])
        except RunError as error:
            raise InternalError(f"the model with every form of a layer fails: {error}") from error
        if job.cases:
            return
        if job.settings.precision < SAFE_BITS:
            job.notes.append(
                f"without real inputs, no layer gets fewer than {SAFE_BITS} bits. "
                f"8 bits would take about half the time and half the bytes. {RECORD}"
            )
        else:
            job.notes.append(
                "the budget was checked on generated inputs, which are weak evidence. "
                f"Real ones would show it, and allow --precision 8. {RECORD}"
            )

    def _gains(self) -> dict[str, dict[NumberType, float]]:
        layers = {key: self._layers[key] for key in self._work if self._layers[key].forms}
        work = sum(self._work.values()) or 1
        weights = (sum(layer.weights for layer in layers.values()) or 1) / _SIZE_WORTH
        return {
            key: {
                form: saving * self._work[key] / work
                + (1 - form.bits / WIDE) * max(layer.weights, 1) / weights
                for form, saving in layer.forms.items()
            }
            for key, layer in layers.items()
        }

    def _run(self, choice: Choice, feed: Feed) -> Feed:
        return self._switched.run(feed, choice)

    def _pipeline(self, choice: Choice) -> list[NamedPass]:
        self._marks = {
            key: Mark(replace(form, input_sizes=self._sizes.get(key)))
            for key, form in choice.items()
        }
        marker = type(marking_pass(self._job.pipeline))(_marks=self._marks)
        return with_pass(self._job.pipeline, MarkLayers, marker)

    def _finished(self, staged: StagedModel) -> ModelUnderTest:
        return self._job.subject("the optimized model", staged.runnable, staged.loadable)

    def _describe(self, choice: Choice) -> Sequence[LayerPrecision]:
        return [self._describe_layer(key, key in choice) for key in self._layers]

    def _describe_layer(self, key: str, is_chosen: bool) -> LayerPrecision:
        layer, work = self._layers[key], self._work.get(key)
        taken = self._marks[key].taken if is_chosen else None
        bits = taken.bits if taken else WIDE
        fewer = max((form for form in layer.forms if form.bits < bits), default=None)
        if layer.forms and work is None:
            reason = "it does not run on these inputs"
        elif fewer is not None:
            reason = self._why_not_lower()
        else:
            reason = layer.obstacle or "it has no kernel in fewer bits that gains"
        return LayerPrecision(
            name=layer.name,
            op_type=layer.op_type,
            layer=layer.source,
            bits=bits,
            share=None if work is None else work / (sum(self._work.values()) or 1),
            reason=reason if bits > self._job.settings.precision else None,
            budget_used=None if fewer is None else self._used_alone(key, fewer),
        )
