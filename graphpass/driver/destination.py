"""The files that `optimize` writes, and the ones that it must not touch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from graphpass.backends.cpu.build import is_kernel_library
from graphpass.backends.cpu.cache import library_path
from graphpass.driver.source import PathLike, Source
from graphpass.errors import InputError, suggestion
from graphpass.formats.save import data_path

_FORMATS = ("onnx", "text")
_TEXT_SUFFIXES = (".onnxtxt", ".onnxtext", ".txt")


@dataclass(frozen=True)
class Destination:
    model: Path
    is_text: bool

    @property
    def library(self) -> Path:
        return library_path(self.model)


def destination_for(source: Source, output: PathLike | None, format: str | None) -> Destination:
    if format is not None and format not in _FORMATS:
        raise InputError(f"there is no format {format!r}. {suggestion(format, _FORMATS)}")
    path = None if output is None else Path(output)
    if path is None or path.is_dir():
        if source.origin is None:
            raise InputError("a model that is not read from a file needs the name of an output")
        name = f"{source.origin.stem}.opt.{'onnxtxt' if format == 'text' else 'onnx'}"
        path = (path or source.origin.parent) / name
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    is_text = path.suffix.lower() in _TEXT_SUFFIXES if format is None else format == "text"
    destination = Destination(path, is_text)
    if path == destination.library:
        raise InputError(f"cannot write {path}: the suffix .so is that of the kernel library")
    refuse_to_replace([path, data_path(path), destination.library], source.files)
    if destination.library.exists() and not is_kernel_library(destination.library):
        raise InputError(
            f"{destination.library} is not a library of graphpass, and would be replaced. "
            "Choose another output name"
        )
    return destination


def refuse_to_replace(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    existing = [path for path in inputs if path.exists()]
    for output in outputs:
        if output.exists() and any(output.samefile(path) for path in existing):
            raise InputError(f"{output} is an input, and would be replaced. Choose another name")
