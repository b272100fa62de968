"""Measuring how much rounding alone changes a model's results."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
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
    """It runs a perturbed copy of the reference on nudged inputs and weights."""

    def __init__(self, reference: ModelUnderTest, tolerance: Tolerance) -> None:
        self._reference = reference
        self._tolerance = tolerance
        self._probes: dict[Case, int] = defaultdict(int)
        self._noise: dict[Case, dict[str, Noise]] = {}

    def measure(self, case: Case, expected: Feed, probes: int) -> dict[str, Noise]:
        """The noise of each output, over at least this many runs."""
        noise = self._noise.get(case, dict.fromkeys(expected, Noise()))
        while self._probes[case] < probes:
            probe = self._probes[case]
            self._probes[case] += 1
            setup, perturbation = self._perturbed
            try:
                feed = perturbation.feed(case.feed, probe)
                results = self._reference.run(feed, setup, is_bounded=case.origin != Origin.GIVEN)
            except RunError:
                continue
            noise = {
                name: so_far
                | probe_noise(name, expected[name], results[name], self._tolerance, probe)
                for name, so_far in noise.items()
            }
        self._noise[case] = noise
        return noise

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
