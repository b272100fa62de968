"""Measuring how much rounding alone changes a model's results."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from graphpass.errors import RunError
from graphpass.formats.load import load_model
from graphpass.formats.save import save_model
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.verify.compare.difference import Noise, distance
from graphpass.verify.compare.perturb import Perturbation, is_wide
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.feeds import Case, Origin
from graphpass.verify.model_under_test import ModelUnderTest


class NoiseMeter:
    """The meter runs a perturbed copy of the reference on nudged inputs and weights."""

    def __init__(self, reference: ModelUnderTest, tolerance: Tolerance) -> None:
        self._reference = reference
        self._tolerance = tolerance
        self._noise: dict[Case, list[dict[str, Noise]]] = {}
        """For each case, the noise before the first probe and after each."""
        self.results = cache(reference.run_given)
        """The model's own results on a case."""

    def measure(self, case: Case, probes: int, expected: Feed | None = None) -> dict[str, Noise]:
        """The noise of each output over at least this many runs. `expected` spares one run."""
        expected = expected or self.results(case)
        history = self._noise.setdefault(case, [dict.fromkeys(expected, Noise())])
        for probe in range(len(history) - 1, probes):
            history.append(noise := dict(history[-1]))
            setup, perturbation = self._perturbed
            with contextlib.suppress(RunError):
                feed = perturbation.feed(case.feed, probe)
                results = self._reference.run(feed, setup, is_bounded=case.origin != Origin.GIVEN)
                for name, data in expected.items():
                    noise[name] |= probe_noise(name, data, results[name], self._tolerance, probe)
        return history[-1]

    @cached_property
    def _perturbed(self) -> tuple[SessionSetup, Perturbation]:
        model = load_model(self._reference.path)
        perturbation = Perturbation(model, self._tolerance.tf32)
        path = self._reference.scratch / "perturbed.onnx"
        save_model(model, path)
        return replace(self._reference.setup, model=path), perturbation


def probe_noise(name: str, expected: Any, result: Any, tolerance: Tolerance, probe: int) -> Noise:
    noise = distance(name, expected, result, tolerance)
    return Noise(unstable=noise.unstable) if is_wide(probe) else noise
