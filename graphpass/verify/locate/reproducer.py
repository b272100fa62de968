"""The smallest pair of models that compute one inner value, which may show a difference."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.formats.arrays import write_arrays
from graphpass.formats.record import publish_named
from graphpass.formats.staging import make_folder, staging_folder
from graphpass.libraries.platforms import library_path
from graphpass.runtime.sessions import Session
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.verify.compare.difference import Noise, compare
from graphpass.verify.compare.noise import probe_noise
from graphpass.verify.compare.perturb import MAX_PROBES, Perturbation
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.fragments import Fragment
from graphpass.verify.report import Difference, Verdict


@dataclass(frozen=True)
class Reproducer:
    """The two ways in which a value is computed, and what both are given."""

    reference: Fragment
    candidate: Fragment
    known: Feed

    def examine(
        self, expected: Any, setups: tuple[SessionSetup, SessionSetup], tolerance: Tolerance
    ) -> Difference:
        """Compare the one result of two fragments, allowing for the noise of the reference's."""
        (name,), (other_name,) = self.reference.results, self.candidate.results
        try:
            actual = self.candidate.run(setups[1], self.known)[other_name]
        except RunError as error:
            return Difference(name=name, verdict=Verdict.MISMATCH, problem=str(error))
        fragment, setup = self.reference, setups[0]
        return compare_with_noise(
            fragment, self.known, setup, tolerance, expected, actual, expected
        )

    def save(self, folder: Path, library: Path | None, sources: Sequence[Path]) -> None:
        """Write the files that `command` reads."""
        reads = {value.name: value for value in (*self.reference.reads, *self.candidate.reads)}
        make_folder(folder, sources)
        with staging_folder(folder / "candidate.onnx") as staging:
            for name, part in (("reference", self.reference), ("candidate", self.candidate)):
                proto = replace(part, reads=list(reads.values())).proto(self.known)
                (staging / f"{name}.onnx").write_bytes(proto.SerializeToString())
            arrays = {name: array for name, array in self.known.items() if name in reads}
            write_arrays(staging / "inputs.npz", arrays)
            if library is not None:
                shutil.copyfile(library, library_path(staging / "candidate.onnx"))
            publish_named("reproducer", sorted(staging.iterdir()), folder, sources)

    @staticmethod
    def command(setup: SessionSetup) -> str:
        """Return what shows the difference in its folder, with the candidate run in this way."""
        words = ["graphpass", "check", "reference.onnx", "candidate.onnx", "--inputs", "inputs.npz"]
        for library in setup.libraries:
            words += ["--custom-ops", str(library.absolute())]
        if setup.provider != "cpu":
            words += ["--provider", setup.provider, "--device", str(setup.device)]
        if setup.tf32:
            words.append("--tf32")
        return shlex.join(words)


def compare_with_noise(
    fragment: Fragment,
    known: Feed,
    setup: SessionSetup,
    tolerance: Tolerance,
    expected: Any,
    actual: Any,
    own: Any,
) -> Difference:
    """Allow for the noise of a fragment around `own`, which is its one result."""
    (name,) = fragment.results
    difference = compare(name, expected, actual, tolerance)
    if difference.verdict != Verdict.MISMATCH or (difference.problem and not difference.misplaced):
        return difference
    model = ir.from_proto(fragment.proto(known))
    perturbation, noise = Perturbation(model, tolerance.tf32), Noise()
    with Session(replace(setup, model=ir.to_proto(model).SerializeToString())) as session:
        for probe in range(MAX_PROBES):
            (result,) = session.run(perturbation.feed(fragment.feed(known), probe)).values()
            noise |= probe_noise(name, own, result, tolerance, probe)
            difference = compare(name, expected, actual, tolerance, noise)
            if difference.verdict != Verdict.MISMATCH:
                break
    return difference
