"""Measuring how much rounding alone changes a model's results."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.formats.load import load_model
from graphpass.formats.save import save_model
from graphpass.runtime.sessions import Session
from graphpass.runtime.setup import Feed, Setup
from graphpass.verify.compare import Noise, compare, distance
from graphpass.verify.feeds import Case
from graphpass.verify.perturb import MAX_PROBES, Perturbation, is_wide
from graphpass.verify.report import Difference, Verdict
from graphpass.verify.reproducer import Reproducer
from graphpass.verify.subject import Subject
from graphpass.verify.tolerance import Tolerance


class NoiseMeter:
    """It runs a perturbed copy of the reference on nudged inputs and weights."""

    def __init__(self, reference: Subject, tolerance: Tolerance) -> None:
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
                results = self._reference.run(perturbation.feed(case.feed, probe), setup)
            except RunError:
                continue
            noise = {
                name: so_far | _seen(name, expected[name], results[name], self._tolerance, probe)
                for name, so_far in noise.items()
            }
        self._noise[case] = noise
        return noise

    @cached_property
    def _perturbed(self) -> tuple[Setup, Perturbation]:
        model = load_model(self._reference.path)
        perturbation = Perturbation(model)
        path = self._reference.scratch / "perturbed.onnx"
        save_model(model, path)
        return replace(self._reference.setup, model=path), perturbation


def examine(
    pair: Reproducer, expected: Any, setups: tuple[Setup, Setup], tolerance: Tolerance
) -> Difference:
    """Compare the one result of two fragments, allowing for the noise of the reference's."""
    (name,), (other_name,) = pair.reference.results, pair.candidate.results
    try:
        actual = pair.candidate.run(setups[1], pair.known)[other_name]
    except RunError as error:
        return Difference(name=name, verdict=Verdict.MISMATCH, problem=str(error))
    difference = compare(name, expected, actual, tolerance)
    if difference.verdict != Verdict.MISMATCH or (difference.problem and not difference.misplaced):
        return difference
    model = ir.from_proto(pair.reference.proto(pair.known))
    perturbation, noise = Perturbation(model), Noise()
    with Session(replace(setups[0], model=ir.to_proto(model).SerializeToString())) as session:
        for probe in range(MAX_PROBES):
            feed = perturbation.feed(pair.reference.feed(pair.known), probe)
            (result,) = session.run(feed).values()
            noise |= _seen(name, expected, result, tolerance, probe)
            difference = compare(name, expected, actual, tolerance, noise)
            if difference.verdict != Verdict.MISMATCH:
                break
    return difference


def _seen(name: str, expected: Any, result: Any, tolerance: Tolerance, probe: int) -> Noise:
    noise = distance(name, expected, result, tolerance)
    return Noise(unstable=noise.unstable) if is_wide(probe) else noise
