"""A reference of outputs that another framework gave, such as PyTorch."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.errors import RunError, listed
from graphpass.graph.layers import layer_of
from graphpass.ops.standard import attribute
from graphpass.runtime.setup import Feed
from graphpass.verify.compare.difference import Noise, compare
from graphpass.verify.compare.noise import NoiseMeter
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.counterparts import Counterpart, counterparts
from graphpass.verify.draws import random_names
from graphpass.verify.feeds import Case, Expected
from graphpass.verify.locate.stored import first_departure
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.reference import Reference
from graphpass.verify.report import Divergence, Run, Verdict

_DRAWS = 8


class FrameworkReference(Reference):
    """Outputs that another framework gave. They bring no noise, so the model's own stands in."""

    def __init__(
        self, subject: ModelUnderTest, stored: dict[Case, Expected], tolerance: Tolerance
    ) -> None:
        outputs = {case: each.outputs for case, each in stored.items()}
        self._captures = [each for each in stored.values() if each.captured is not None]
        self._inner = {case: each.inner for case, each in stored.items()}
        self.tolerance = tolerance.as_coarse_as(outputs.values())
        self._subject, self._outputs, self.provider = subject, outputs, subject.setup.provider
        self._meter = NoiseMeter(subject, self.tolerance)
        self._own_tolerance = tolerance
        self._sampled = _sampled_outputs(subject, list(outputs), self.tolerance)

    def meet(self, candidate: ModelUnderTest) -> list[str]:
        for subject in (self._subject, candidate):
            subject.fix_draws(random_names(subject.model))
        return []

    @cached_property
    def expected(self) -> dict[Case, Feed]:
        declared = {value.name: value for value in self._subject.model.graph.outputs}
        return {
            case: {
                name: _in_form_of(own, stored[name], _labels(declared[name]))
                for name, own in self._meter.results(case).items()
                if name in stored and name not in self._sampled
            }
            for case, stored in self._outputs.items()
        }

    def departure(self, case: Case, wrong_outputs: Collection[str]) -> Divergence | None:
        graph = self._subject.model.graph
        if not (stored := counterparts(graph, self._inner[case])):
            return None
        for value in graph.outputs:
            node, array = value.producer(), self.expected[case].get(value.name or "")
            if node is not None and isinstance(array, np.ndarray):
                stored.setdefault(value, []).append(Counterpart(layer_of(node), array))
        try:
            return first_departure(
                self._subject, case.feed, self._inner[case], stored, wrong_outputs, self.tolerance
            )
        except RunError:
            return None

    def why_no_departure(self, failure: Run) -> list[str]:
        if failure.error or failure.library or failure.runtime_optimizer or self.tolerance.budget:
            return []
        case = next(case for case in self._inner if case.label == failure.inputs)
        if not self._inner[case]:
            return ["to learn which layer differs, save PyTorch's values with graphpass.capture"]
        if not counterparts(self._subject.model.graph, self._inner[case]):
            return ["the model names none of the captured layers, so it cannot be traced"]
        return ["no single layer differs by more than rounding does, so their errors add up"]

    def gaps(self, cases: Sequence[Case]) -> list[str]:
        if any(self.expected.values()):
            declared = (value.name for value in self._subject.model.graph.outputs)
            unpaired = (n for n in declared if any(n not in e.outputs for e in self._captures))
            return [f"no output of the captured module is known to be {n!r}" for n in unpaired]
        return ["every output is sampled by a random op, so no stored one can be compared"]

    @property
    def notes(self) -> list[str]:
        notes = [
            f"the output {name!r} was not compared, as a random op samples it"
            for name in self._sampled
        ]
        for each in self._captures[:1]:
            if (lost := len(each.captured or ()) - len(each.outputs)) > 0:
                notes.append(f"the model lacks {lost} of the captured module's outputs")
        fed = {name for case in self._outputs for name in case.feed}
        defaults = (value for value in self._subject.model.graph.inputs if value.is_initializer())
        if unfed := [value.name or "" for value in defaults if value.name not in fed]:
            notes.append(f"only the defaults were compared for {listed(unfed)}")
        for name, own in next(map(self._meter.results, self._outputs), {}).items():
            if not isinstance(own, np.ndarray) or self.tolerance.given(name) is not None:
                continue
            share = self.tolerance.base(name, own.dtype)
            if share > self._own_tolerance.base(name, own.dtype):
                saved = f"{name!r} was saved as float{8 * self.tolerance.stored_sizes[name]}"
                notes.append(f"{saved}, so a relative error of {share:g} passes")
        return notes

    def noise(self, case: Case, probes: int) -> dict[str, Noise]:
        return self._meter.measure(case, probes)

    def optimizer_noise(self, case: Case) -> dict[str, Noise] | None:
        """There is no original that onnxruntime's optimizer could be blamed on."""
        return dict.fromkeys(self._meter.results(case), Noise())


def _sampled_outputs(
    subject: ModelUnderTest, cases: Sequence[Case], tolerance: Tolerance
) -> list[str]:
    """Return the outputs that change from run to run. A scale of 0 may silence a random op."""
    sampled: dict[str, None] = {}
    for case in cases if random_names(subject.model) else ():
        first = subject.run_given(case)
        for _ in range(_DRAWS):
            for name, data in subject.run_given(case).items():
                if compare(name, first[name], data, tolerance).verdict != Verdict.MATCH:
                    sampled[name] = None
    return list(sampled)


def _labels(output: ir.Value) -> Sequence[Any]:
    """The columns of a stored matrix are in the order in which a ZipMap lists its labels."""
    node = output.producer()
    if node is None:
        return ()
    return attribute(node, "classlabels_int64s") or attribute(node, "classlabels_strings") or ()


def _in_form_of(own: Any, stored: Any, labels: Sequence[Any]) -> Any:
    """A stored result in the model's type, as frameworks save float64 or int32 at will."""
    if isinstance(own, list) and own and isinstance(stored, np.ndarray) and stored.ndim:
        # numpy stacks a list when it saves it.
        return [_in_form_of(own[0], item, labels) for item in stored]
    if isinstance(own, dict) and np.shape(stored) == (len(own),):
        row = dict(zip(labels or own, np.asarray(stored).tolist(), strict=True))
        return {key: row[key] for key in own}
    if not isinstance(own, np.ndarray):
        return stored
    array = np.asarray(stored)
    if array.dtype.kind in "SU":
        return array.astype(str).astype(object)
    if array.dtype.kind not in "biuf" or own.dtype.kind not in "biuf":
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(own.dtype)
    is_rounding = array.dtype.kind == own.dtype.kind == "f"
    return converted if is_rounding or np.array_equal(converted, array) else array
