"""The search chooses on some sets of inputs, and holds its choice against the others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from graphpass.driver.compilation import Compilation
from graphpass.driver.precision.choose import Chooser
from graphpass.driver.precision.probe import Choice, Probe, marking_pass
from graphpass.driver.precision.report import LayerPrecision, PrecisionReport
from graphpass.errors import InputError, InternalError, RunError
from graphpass.passes.precision import WIDE, Mark
from graphpass.runtime.setup import Feed
from graphpass.verify.compare.difference import error_of
from graphpass.verify.feeds import Case, Origin
from graphpass.verify.inputs.generate import why_no_inputs
from graphpass.verify.reference import LiveReference
from graphpass.verify.report import CheckReport

_LIMITS = (0.85, 0.7, 0.5, 0.3, 0.1)
"""A choice may use this much of the budget. Each later one is for when the check has failed."""
_HELD_OUT_LIMIT = 0.95
"""The finished model rounds otherwise than the probe does, as it fuses more."""
_MAX_CHOOSING_SETS = 3
_WINOGRAD_GAIN = 0.2
"""Such a layer saves most of its products already, except on a small image."""
_MIN_ROLLED = 8
"""A shorter axis is likely to hold settings or sizes, and not data."""

_WEAK_EVIDENCE = (
    "the budget was checked on generated inputs, which are weak evidence: real data can have "
    "outliers that these lack. Give a few real sets with --inputs"
)


def can_be_rounded(job: Compilation) -> bool:
    """Raise for options that rule it out. A CPU that would gain nothing gets a note."""
    settings = job.settings
    if job.target.name != "cpu" or settings.provider != "cpu":
        raise InputError("--precision is for the target cpu, on the CPU provider")
    if obstacle := marking_pass(job.pipeline).obstacle(job.target.backend, settings.precision):
        job.notes.append(f"the model keeps 32 bits, as {obstacle}")
    return obstacle is None


class Search:
    """The search keeps sessions open until the job ends."""

    def __init__(self, job: Compilation) -> None:
        self._job, self._budget = job, job.bounds.budget
        self._probe = Probe(job)
        self._chosen_on, self._held_out, self._expected = self._run_reference()
        job.enter_context(self._probe.subject)
        try:
            self._work = self._probe.multiply_adds([case.feed for case in self._chosen_on])
        except RunError as error:
            raise InternalError(f"the model with every form of a layer fails: {error}") from error
        layers = {k: layer for k, layer in self._probe.layers.items() if self._work.get(k)}
        self._chooser = Chooser(
            forms={key: layer.forms for key, layer in layers.items() if layer.forms},
            gains={
                key: self._work[key] * (_WINOGRAD_GAIN if layer.has_winograd else 1)
                for key, layer in layers.items()
            },
            measure=partial(self._budget_used, self._chosen_on),
            progress=job.settings.progress,
        )

    def choices(self) -> Iterator[Choice]:
        """Yield ever more careful choices that hold on all inputs."""
        tried: list[Choice] = [{}]
        for limit in _LIMITS:
            self._job.settings.progress("measuring the error")
            if (choice := self._chooser.choice_within(limit)) in tried:
                continue
            tried.append(choice)
            if self._budget_used(self._held_out, choice) <= _HELD_OUT_LIMIT:
                self._probe.subject.close()
                yield choice
        self._probe.subject.close()

    def report(self, marks: Mapping[str, Mark], check: CheckReport | None) -> PrecisionReport:
        judged = {} if check is None else check.judged_by_budget()
        outputs = next(iter(self._expected.values()))
        return PrecisionReport(
            bits=self._job.settings.precision,
            max_error={name: self._budget.error_allowed(name) or 0.0 for name in outputs},
            errors={name: output.error or 0.0 for name, output in judged.items()},
            chosen_on=tuple(case.label for case in self._chosen_on),
            held_out=tuple(case.label for case in self._held_out),
            layers=tuple(self._describe(key, marks.get(key)) for key in self._probe.layers),
        )

    def _run_reference(self) -> tuple[list[Case], list[Case], dict[Case, Feed]]:
        job = self._job
        job.settings.progress("running the reference")
        if not job.cases:
            job.notes.append(_WEAK_EVIDENCE)
        with job.reference() as reference:
            reference.meet(self._probe.subject)
            reference.forget_candidate()  # Its switches are no inputs to generate.
            try:
                expected = dict(reference.expected)
            except RunError as error:
                problem = why_no_inputs(job.source.label, error, reference.provider)
                raise InputError(f"--precision has to measure errors, but {problem}") from error
            if len(job.cases) == 1:
                expected |= _rolled(job.cases[0], reference)
                job.cases = [case for case in expected if case.origin == Origin.GIVEN]
        ordinary = [case for case in expected if case.origin != Origin.EXTRA]
        chosen = ordinary[::2][:_MAX_CHOOSING_SETS]
        return chosen, [case for case in expected if case not in chosen], expected

    def _budget_used(self, cases: Sequence[Case], choice: Choice) -> float:
        used = 0.0
        for case in cases:
            try:
                results = self._probe.run(case.feed, choice)
            except RunError:
                return math.inf
            for name, expected in self._expected[case].items():
                error, allowed = error_of(expected, results[name]), self._budget.error_allowed(name)
                if error:
                    used = max(used, error / allowed if allowed else math.inf)
        return used

    def _describe(self, key: str, mark: Mark | None) -> LayerPrecision:
        layer, work = self._probe.layers[key], self._work.get(key)
        bits = mark.taken.bits if mark and mark.taken else WIDE
        fewer = max((form for form in layer.forms if form.bits < bits), default=None)
        reason = layer.obstacle
        if reason is None and not work:
            reason = "it does not run on these inputs"
        elif reason is None and fewer is not None:
            reason = "it costs too much error for the time that it saves"
            if self._chooser.error({}) > _LIMITS[0]:
                reason = "rounding in float32 alone uses up the budget"
        elif reason is None and bits > self._job.settings.precision:
            reason = "it has no kernel in fewer bits that gains"
        return LayerPrecision(
            name=layer.name,
            op_type=layer.op_type,
            bits=bits,
            share=None if work is None else work / (sum(self._work.values()) or 1),
            reason=reason,
            budget_used=None if fewer is None else self._chooser.error_alone(key, fewer),
        )


def _rolled(case: Case, reference: LiveReference) -> dict[Case, Feed]:
    """Make a second set of a lone one, by turning each input around its longest axis."""
    feed = dict(case.feed)
    for name, array in feed.items():
        if isinstance(array, np.ndarray) and max(array.shape, default=0) >= _MIN_ROLLED:
            axis = int(np.argmax(array.shape))
            feed[name] = np.roll(array, array.shape[axis] // 3 | 1, axis)
    try:
        return {Case(f"{case.label}, rolled", feed): reference.subject.run(feed)}
    except RunError:
        return {}
