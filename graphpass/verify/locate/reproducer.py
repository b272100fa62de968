"""The smallest pair of models that shows a difference."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphpass.formats.arrays import write_arrays
from graphpass.formats.output_folder import publish_named
from graphpass.formats.staging import make_folder, staging_folder
from graphpass.libraries.platforms import library_path
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.verify.fragments import Fragment


@dataclass(frozen=True)
class Reproducer:
    """The two ways in which a diverging value is computed, and what both are given."""

    reference: Fragment
    candidate: Fragment
    known: Feed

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
