"""The search chooses on some sets of inputs, and confirms its choice on all."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator, Sequence
from functools import partial

from graphpass.driver.compilation import Compilation, StagedModel
from graphpass.driver.precision.choose import Choice, Chooser
from graphpass.driver.precision.report import LayerPrecision, PrecisionReport
from graphpass.driver.precision.trials import Trials
from graphpass.passes.precision import NumberType
from graphpass.pipeline.manager import NamedPass
from graphpass.runtime.setup import Feed
from graphpass.verify.feeds import Case
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.report import CheckReport

_AIM = 0.97
"""The finished model rounds otherwise than the probe does, as it fuses more."""
_MAX_CHOICES = 16
_MOST_MARGIN = 3
"""One broken layer can make a forecast of any size, which says little about the next choice."""


class Search(abc.ABC):
    """A kind of search has a probe: one model in which each layer can switch between its forms."""

    def __init__(self, job: Compilation, probe: ModelUnderTest) -> None:
        self._job, self._probe = job, job.enter_context(probe)
        self._trials = Trials(job, probe)
        self._forecast: float | None = None
        self._measured: dict[tuple[frozenset[tuple[str, NumberType]], Case], float] = {}
        self._ranking: list[Case] = []

    @abc.abstractmethod
    def _gains(self) -> dict[str, dict[NumberType, float]]: ...

    @abc.abstractmethod
    def _run(self, choice: Choice, feed: Feed) -> Feed:
        """Run the probe."""

    @abc.abstractmethod
    def _pipeline(self, choice: Choice) -> list[NamedPass]: ...

    @abc.abstractmethod
    def _finished(self, staged: StagedModel) -> ModelUnderTest:
        """Open a finished model in the way in which it rounds the most."""

    @abc.abstractmethod
    def _describe(self, choice: Choice) -> Sequence[LayerPrecision]: ...

    def attempts(self) -> Iterator[tuple[Choice, list[NamedPass]]]:
        """Yield ever more careful choices that are likely to hold, each with its pipeline."""
        self._job.settings.progress("measuring the error")
        trials, tried = self._trials, list[Choice]([{}])
        chooser = Chooser(
            self._gains(), self._error, self._quick_error, self._job.settings.progress
        )
        choice = chooser.fewest_bits
        for _ in range(_MAX_CHOICES):
            if choice in tried:
                break
            used = self._used_by_all(choice)
            if (forecast := trials.forecast(used)) <= 1:
                tried.append(choice)
                self._probe.close()
                yield choice, self._pipeline(choice)
                # The finished model was outside the budget.
                forecast = max(self._forecast or 1, 1 / _AIM ** len(tried))
            elif not trials.learn_from(used):
                tried.append(choice)
            error = self._error(choice)
            margin = min(forecast / error, _MOST_MARGIN) if 0 < error < math.inf else 1
            choice = chooser.choice_within(
                min(_AIM / margin, error * (_AIM if margin < _MOST_MARGIN else 0.5))
            )
        self._probe.close()

    def confirms(self, staged: StagedModel) -> bool:
        self._job.settings.progress("confirming the choice")
        with self._finished(staged) as finished:
            finished.fix_draws(self._trials.random_names)
            self._forecast = self._trials.forecast(self._trials.used_by_all(finished.run))
        return self._forecast <= 1

    def report(self, choice: Choice, check: CheckReport | None) -> PrecisionReport:
        judged = {} if check is None else check.judged_by_budget()
        trials, budget = self._trials, self._job.bounds.budget
        outputs = next(iter(trials.expected.values()))
        return PrecisionReport(
            bits=self._job.settings.precision,
            max_error={name: budget.error_allowed(name) or 0.0 for name in outputs},
            errors={name: output.error or 0.0 for name, output in judged.items()},
            forecast=self._forecast if choice else None,
            chosen_on=tuple(case.label for case in trials.chosen_on),
            held_out=tuple(case.label for case in trials.held_out),
            layers=tuple(self._describe(choice)),
        )

    def _used(self, choice: Choice, case: Case) -> float:
        """Return the share of the budget that the probe uses. Each is measured once."""
        if (key := (frozenset(choice.items()), case)) not in self._measured:
            self._measured[key] = self._trials.used(partial(self._run, choice), case)
        return self._measured[key]

    def _used_by_all(self, choice: Choice) -> dict[Case, float]:
        return {case: self._used(choice, case) for case in self._trials.expected}

    def _error(self, choice: Choice) -> float:
        return max(self._used(choice, case) for case in self._trials.chosen_on)

    def _quick_error(self, choice: Choice) -> float:
        """A layer is as bad as on the worst of the sets that have been the hardest."""
        if self._trials.chosen_on[0] not in self._ranking:
            self._ranking.append(self._trials.chosen_on[0])
        return max(self._used(choice, case) for case in self._ranking)

    def _used_alone(self, layer: str, form: NumberType) -> float | None:
        """Return the share that rounding only this layer uses, if that was measured."""
        keys = ((frozenset({(layer, form)}), case) for case in self._trials.expected)
        return max((self._measured[key] for key in keys if key in self._measured), default=None)

    def _why_not_lower(self) -> str:
        if self._error({}) > _AIM:
            return "rounding in float32 alone uses up the budget"
        return "it costs too much error for what it saves"
