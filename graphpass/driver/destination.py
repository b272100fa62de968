"""Where a model goes, with its data file and its kernel library."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from graphpass.driver.claims import FileClaims, refuse_if_needed, require_folder
from graphpass.driver.neighbours import model_that_needs
from graphpass.driver.settings import PathLike
from graphpass.errors import InputError
from graphpass.formats.save import data_path
from graphpass.libraries.manifest import is_kernel_library
from graphpass.libraries.platforms import LIBRARY_SUFFIXES, Platform, library_path, library_paths

_TEXT_SUFFIXES = (".onnxtxt", ".onnxtext", ".txt")


@dataclass(frozen=True)
class Destination:
    model: Path
    is_text: bool = False

    @property
    def library(self) -> Path:
        return library_path(self.model)

    @property
    def data(self) -> Path:
        return data_path(self.model)

    def claim(self, claims: FileClaims, role: str, platforms: Iterable[Platform] = ()) -> None:
        """Claim all its paths, although it is not yet known which will be written."""
        for path in (self.model, self.data):
            if path.exists() and not path.is_file():
                raise InputError(f"cannot write {path}: it is not a regular file")
        if self.model.suffix in LIBRARY_SUFFIXES:
            problem = f"the suffix {self.model.suffix} is that of the kernel library"
            raise InputError(f"cannot write {self.model}: {problem}")
        claims.add_output(self.model, role)
        claims.add_output(self.data, f"the data file of {role}")
        refuse_if_needed(self.model)
        for library in (self.library, *(library_path(self.model, each) for each in platforms)):
            claims.add_output(library, f"the kernel library of {role}")
            if library.exists() and not is_kernel_library(library):
                raise InputError(
                    f"{library} is not a library of graphpass, and would be replaced. "
                    "Choose another output name"
                )

    def outdated_libraries(self, new: Iterable[Path]) -> list[Path]:
        """Return those of an earlier run that are not written anew, and that no model needs."""
        names = {path.name for path in new}
        ours = (
            p for p in library_paths(self.model) if p.name not in names and is_kernel_library(p)
        )
        return [path for path in ours if model_that_needs(path, [self.model]) is None]


def destination_for(
    origin: Path | None, output: PathLike | None, format: str | None
) -> Destination:
    """Without an output, or with a folder, the name comes from the input's."""
    path = None if output is None else Path(output)
    if path is None or path.is_dir():
        if origin is None:
            raise InputError("a model that is not read from a file needs the name of an output")
        name = f"{origin.stem}.opt.{'onnxtxt' if format == 'text' else 'onnx'}"
        path = (path or origin.parent) / name
    require_folder(path)
    is_text = path.suffix.lower() in _TEXT_SUFFIXES if format is None else format == "text"
    return Destination(path, is_text)
