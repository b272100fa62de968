"""The one place that decides whether a file may be written.

An output may not be an input, another output, or what another model needs. Two paths are one file
if links lead them to the same place, whether or not anything is there yet.
"""

from __future__ import annotations

import filecmp
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from graphpass.driver.neighbours import model_that_needs
from graphpass.driver.settings import TABLE, Kind, PathLike, Settings
from graphpass.errors import InputError
from graphpass.formats.recording import is_recording, is_sample
from graphpass.formats.references import is_model_file
from graphpass.libraries.platforms import LIBRARY_SUFFIXES

STDIN = Path("/dev/stdin")
"""A caller reserves this path if the model is read from there."""

_WAY_OUT = "Choose another name"
_ARRAY_FILES = ("*.npy", "input_*.pb", "output_*.pb")


class FileClaims:
    """Knows the files of one call. Every input is declared before the first output."""

    def __init__(self, settings: Settings | None = None) -> None:
        """Start with the files that the settings name."""
        settings = settings or Settings()
        self._inputs: set[object] = set()
        self._outputs: dict[object, str] = {}
        self._reserved = {key for path in settings.reserved for key in _identities(Path(path))}
        self.sources = data_sources(settings)
        """The inputs that the outputs are made from, and whose readers they may have."""
        self.add_inputs([*_named_files(settings, False), *_named_files(settings, True)])

    def add_sources(self, paths: Sequence[Path]) -> None:
        self.add_inputs(paths)
        self.sources += paths

    def add_inputs(self, paths: Iterable[PathLike]) -> None:
        for path in map(Path, paths):
            identities = _identities(path)
            if identities & self._reserved:
                raise InputError(f"{path} is an input, and would be replaced. {_WAY_OUT}")
            self._inputs |= identities

    def add_output(self, path: Path, role: str) -> None:
        """Claim a path. `role` names it in errors, as in "the kernel library"."""
        self._refuse_taken(path, role)
        self._outputs |= dict.fromkeys(_identities(path), role)

    def add_file(self, path: Path, role: str) -> None:
        """Claim a path for a single file, such as a report."""
        self.check_file(path, role)
        self.add_output(path, role)

    def check_file(self, path: Path, role: str) -> None:
        """Raise unless a single file may be written there now."""
        self._refuse_taken(path, role)
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        require_folder(path)
        if path.is_file() and LIBRARY_SUFFIXES & {path.suffix, path.resolve().suffix}:
            raise InputError(f"{path} is a library, and would be replaced. {_WAY_OUT}")
        if path.is_file() and is_model_file(path):
            raise InputError(f"{path} is a model, and would be replaced by {role}. {_WAY_OUT}")
        refuse_if_needed(path)

    def _refuse_taken(self, path: Path, role: str) -> None:
        identities = _identities(path)
        if identities & self._inputs:
            raise InputError(f"{path} is an input, and would be replaced by {role}. {_WAY_OUT}")
        if identities & self._reserved:
            raise InputError(f"{path} is {role}, and cannot be another file as well. {_WAY_OUT}")
        if shared := identities & self._outputs.keys():
            raise InputError(f"{path} is both {self._outputs[shared.pop()]} and {role}. {_WAY_OUT}")


def data_sources(settings: Settings) -> list[Path]:
    """Return the files with the user's data that a call reads, beside its models."""
    stdin = [STDIN] if STDIN in settings.reserved else []
    return [*_named_files(settings, runs_code=False), *stdin]


def require_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")


def refuse_if_needed(path: Path, new: Path | None = None, replaced: Collection[Path] = ()) -> None:
    """Raise if a model other than the `replaced` needs the file, unless `new` has its bytes."""
    other = model_that_needs(path, replaced)
    if other is not None and not (new and filecmp.cmp(new, path, shallow=False)):
        raise InputError(
            f"{path} belongs to {other}, and would be replaced. {_WAY_OUT}, or remove that model"
        )


def _identities(path: Path) -> set[object]:
    """Return what two paths share if they are one file. A pipe or a device has nothing to lose."""
    place = os.path.realpath(path)
    if not os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it never raises
        return {place}
    if not path.is_file() and not path.is_dir():
        return set()
    status = path.stat()
    return {place, (status.st_dev, status.st_ino)}


def _named_files(settings: Settings, runs_code: bool) -> Iterator[Path]:
    for name, row in TABLE.items():
        if row.kind not in (Kind.FILE, Kind.FILES, Kind.ARRAYS) or row.runs_code != runs_code:
            continue
        value = getattr(settings, name)
        for item in value if isinstance(value, tuple | list) else [value]:
            if isinstance(item, str | os.PathLike):
                yield from _array_files(item) if row.kind is Kind.ARRAYS else [Path(item)]


def _array_files(source: PathLike) -> Iterator[Path]:
    """Yield the files behind `FILE`, `NAME=FILE` or a folder of test data."""
    path = Path(source)
    if not path.exists():
        path = Path(os.fspath(source).partition("=")[2] or source)
    if not path.is_dir():
        yield path
        return
    if is_recording(path) or is_sample(path):
        yield from (file for pattern in ("*.npz", "*/*.npz") for file in path.glob(pattern))
    for pattern in _ARRAY_FILES:
        yield from path.glob(pattern)
    for folder in path.glob("test_data_set_*"):
        yield from _array_files(folder)
