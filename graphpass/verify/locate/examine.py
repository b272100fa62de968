"""Comparing one inner value, with the noise of the nodes that compute it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.runtime.sessions import Session
from graphpass.runtime.setup import SessionSetup
from graphpass.verify.compare.difference import Noise, compare
from graphpass.verify.compare.noise import probe_noise
from graphpass.verify.compare.perturb import MAX_PROBES, Perturbation
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.locate.reproducer import Reproducer
from graphpass.verify.report import Difference, Verdict


def examine(
    pair: Reproducer, expected: Any, setups: tuple[SessionSetup, SessionSetup], tolerance: Tolerance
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
    perturbation, noise = Perturbation(model, tolerance.tf32), Noise()
    with Session(replace(setups[0], model=ir.to_proto(model).SerializeToString())) as session:
        for probe in range(MAX_PROBES):
            feed = perturbation.feed(pair.reference.feed(pair.known), probe)
            (result,) = session.run(feed).values()
            noise |= probe_noise(name, expected, result, tolerance, probe)
            difference = compare(name, expected, actual, tolerance, noise)
            if difference.verdict != Verdict.MISMATCH:
                break
    return difference
