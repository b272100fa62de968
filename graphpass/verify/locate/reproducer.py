"""The smallest pair of models that shows a difference."""

from __future__ import annotations

import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from graphpass.backends.cpu.platforms import library_path
from graphpass.formats.arrays import write_arrays
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.verify.fragments import Fragment


@dataclass(frozen=True)
class Reproducer:
    """The two ways in which a diverging value is computed, and what both are given."""

    reference: Fragment
    candidate: Fragment
    known: Feed

    def save(self, folder: Path, library: Path | None) -> None:
        """Write the files that `command` reads."""
        reads = {value.name: value for value in (*self.reference.reads, *self.candidate.reads)}
        folder.mkdir(parents=True, exist_ok=True)
        for name, part in (("reference", self.reference), ("candidate", self.candidate)):
            proto = replace(part, reads=list(reads.values())).proto(self.known)
            (folder / f"{name}.onnx").write_bytes(proto.SerializeToString())
        write_arrays(folder / "inputs.npz", {n: a for n, a in self.known.items() if n in reads})
        if library is not None:
            shutil.copyfile(library, library_path(folder / "candidate.onnx"))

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
