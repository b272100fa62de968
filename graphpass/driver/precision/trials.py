"""The sets of inputs on which a choice is tried, and what they tell of those that are to come."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphpass.driver.compilation import Compilation
from graphpass.errors import InputError, RunError, listed
from graphpass.runtime.setup import Feed
from graphpass.verify.compare.usage import budget_used
from graphpass.verify.feeds import Case, Origin
from graphpass.verify.inputs.generate import why_no_inputs
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.reference import LiveReference

Runner: TypeAlias = Callable[[Feed], Feed]

RECORD = 'Record some in `with graphpass.record("calls"):`, and pass --inputs calls'

_MAX_CHOOSING_SETS = 3
_CLEARLY_HARDER = 1.5
_MIN_DATA = 8
"""A shorter axis, or a smaller input, is likely to hold settings or sizes."""
_USUAL_SPREAD, _USUAL_SETS = 0.15, 3
"""The logarithm of the error is taken to spread so much, with the weight of so many sets."""
_DEVIATIONS = 2.2
_FLATTERY = 1.2
"""The weights are rounded to suit a lone set, and its rolled copy shares in that."""
_FAR_BETTER = 4
"""A set with so much less error than the worst says no more about the worse ones to come."""


class Trials:
    """The original's results on all sets. Some are for choosing, and the others confirm."""

    def __init__(self, job: Compilation, probe: ModelUnderTest) -> None:
        """The reference gets the random draws of the probe."""
        self._budget, self._loss = job.bounds.budget, job.settings.loss
        real = real_sets(job.cases)
        self._independent = len(real)
        job.settings.progress("running the reference")
        with job.reference() as reference:
            self._outputs = {v.name or "": v.shape for v in reference.subject.model.graph.outputs}
            self.expected = _results_of(reference, probe, job.source.label)
            self.random_names = reference.random_names
            if len(real) == 1:
                self.expected |= (rolled := _rolled(real[0], reference))
                real, job.cases = [*real, *rolled], [*job.cases, *rolled]
        self._budget.refuse_empty_gates(self.expected.values())
        self._samples = real or [case for case in self.expected if case.origin != Origin.EXTRA]
        self.chosen_on = for_choosing(self._samples)

    @property
    def held_out(self) -> list[Case]:
        return [case for case in self.expected if case not in self.chosen_on]

    def used(self, run: Runner, case: Case) -> float:
        """Return the largest share of a budget that a model uses on one set."""
        try:
            results = run(case.feed)
        except RunError:
            return math.inf
        shares = [
            budget_used(self._budget, name, data, results[name], self._batch_axis(name, data, case))
            for name, data in self.expected[case].items()
        ]
        if self._loss is not None and case in self._samples:
            actual = {name: results[name] for name in self.expected[case]}
            shares.append(_as_share(self._loss(self.expected[case], actual)))
        return max(shares, default=0.0)

    def used_by_all(self, run: Runner) -> dict[Case, float]:
        return {case: self.used(run, case) for case in self.expected}

    def learn_from(self, used: Mapping[Case, float]) -> bool:
        """Choose on a set too if it is clearly harder than those so far. Return whether one is."""
        hardest = max(used, key=used.__getitem__)
        if used[hardest] <= _CLEARLY_HARDER * max(used[case] for case in self.chosen_on):
            return False
        self.chosen_on.insert(0, hardest)
        return True

    def forecast(self, used: Mapping[Case, float]) -> float:
        """Return the share that nearly all further sets will stay within, and that these do.

        The shares are taken to be log-normal. The fewer the sets, the wider is the margin.
        """
        worst = max(used[case] for case in self._samples)
        if not 0 < worst < math.inf:
            return max(used.values())
        logs = {case: math.log(max(used[case], worst / _FAR_BETTER)) for case in self._samples}
        mean = statistics.fmean(logs.values())
        squares = sum((log - mean) ** 2 for log in logs.values()) + _USUAL_SETS * _USUAL_SPREAD**2
        spread = math.sqrt(squares / (len(logs) - 1 + _USUAL_SETS))
        # A choice flatters the sets that it was made on.
        unseen = [log for case, log in logs.items() if case not in self.chosen_on]
        mean = max(mean, statistics.fmean(unseen or [mean]))
        margin = _DEVIATIONS * spread * math.sqrt(1 + 1 / (self._independent or len(logs)))
        flattery = _FLATTERY if self._independent == 1 else 1
        return max(math.exp(mean + margin) * flattery, *used.values())

    def _batch_axis(self, name: str, data: Any, case: Case) -> int | None:
        """It is the one that is called so, or else a first axis that is as long as an input's."""
        if not isinstance(data, np.ndarray) or not data.ndim:
            return None
        for axis, dim in enumerate(self._outputs[name] or ()):
            if "batch" in str(dim).lower() and axis < data.ndim:
                return axis
        return 0 if data.shape[:1] in (shape[:1] for shape in case.shapes.values()) else None


def real_sets(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if _varied_in(case, cases)]


def for_choosing(cases: Sequence[Case]) -> list[Case]:
    return list(cases[::2][:_MAX_CHOOSING_SETS])


def real_inputs(cases: Sequence[Case]) -> set[str]:
    """Name the inputs that hold data in some set, and refuse sets in which none does."""
    found = {name for case in cases for name in _varied_in(case, cases)}
    if cases and not found:
        raise InputError(
            f"{listed([case.label for case in cases])} cannot show the error of --precision, as "
            f"each input there is constant or only counts up, like the dummies of an export. "
            f"It needs real inputs. {RECORD}"
        )
    return found


def _varied_in(case: Case, cases: Sequence[Case]) -> set[str]:
    arrays = {name: a for name, a in case.feed.items() if isinstance(a, np.ndarray)}
    least = min(_MIN_DATA, max((array.size for array in arrays.values()), default=0))
    varied = case.feed.keys() - arrays.keys()
    for name, array in arrays.items():
        if array.size == 1:  # One token at a time differs from set to set.
            differs = any(not np.array_equal(array, other.feed.get(name, array)) for other in cases)
            if array.any() and (differs or (least == 1 and array.item() != 1)):
                varied.add(name)
        elif array.size >= max(least, 2) and not _is_dummy(array):
            varied.add(name)
    return varied


def _is_dummy(array: np.ndarray[Any, Any]) -> bool:
    if (array == array.flat[0]).all():
        return True
    return array.dtype.kind in "iu" and bool((array == np.arange(array.shape[-1])).all())


def _as_share(loss: object) -> float:
    number = np.asarray(loss)
    if number.size != 1 or number.dtype.kind not in "fiu":
        raise InputError(f"loss has to return a number, of which up to 1 passes, and not {loss!r}")
    return math.inf if math.isnan(number.item()) else max(float(number.item()), 0.0)


def _results_of(reference: LiveReference, probe: ModelUnderTest, label: str) -> dict[Case, Feed]:
    reference.meet(probe)
    reference.forget_candidate()  # Its switches are no inputs to generate.
    try:
        return dict(reference.expected)
    except RunError as error:
        problem = why_no_inputs(label, error, reference.provider)
        raise InputError(f"--precision has to measure errors, but {problem}") from error


def _rolled(case: Case, reference: LiveReference) -> dict[Case, Feed]:
    """Make a second set of a lone one, by turning each input around its longest axis."""
    feed = dict(case.feed)
    for name, array in feed.items():
        if isinstance(array, np.ndarray) and max(array.shape, default=0) >= _MIN_DATA:
            axis = int(np.argmax(array.shape))
            feed[name] = np.roll(array, array.shape[axis] // 3 | 1, axis)
    try:
        return {Case(f"{case.label}, rolled", feed): reference.subject.run(feed)}
    except RunError:
        return {}
