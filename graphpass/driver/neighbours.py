"""Finding the other models in a folder that need a library or a data file."""

from __future__ import annotations

import mmap
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphpass.driver.model_formats import parse_model
from graphpass.driver.settings import Settings
from graphpass.errors import InputError
from graphpass.formats import wire
from graphpass.formats.text.decode import may_be_text
from graphpass.formats.weights import data_files
from graphpass.libraries.lookup import domains_of
from graphpass.libraries.manifest import read_manifest
from graphpass.libraries.platforms import LIBRARY_SUFFIXES, folder_stem, library_paths

_MODEL_SUFFIXES = (".onnx", ".onnxtxt", ".onnxtext")
_NO_MODEL = (InputError, OSError, ValueError, DecodeError)
_TEXT_HEADER = re.compile(rb"\s*<\s*ir_version")


def model_that_needs(file: Path, replaced: Collection[Path] = ()) -> Path | None:
    """Find a model beside `file` whose kernels or weights are in it, other than the `replaced`."""
    if not file.is_file() or file.suffix in _MODEL_SUFFIXES:
        return None
    gone = {path.parent.resolve() / path.name for path in replaced}
    for other in _files_beside(file):
        if other.name in {path.name for path in gone} or other.resolve() in gone:
            continue
        try:
            if _has_kernels_in(other, file) or _has_weights_in(other, file):
                return other
        except _NO_MODEL:
            continue
    return None


def data_files_of(path: Path) -> list[Path]:
    """Return the data files of a model in any format, and none for a file of another kind."""
    try:
        return data_files(_load(path)) if path.is_file() and _looks_like_model(path) else []
    except _NO_MODEL:
        return []


def _files_beside(file: Path) -> Iterator[Path]:
    try:
        yield from (path for path in sorted(file.parent.iterdir()) if path.is_file())
    except PermissionError:  # a folder may allow writing but not listing
        return


def _has_kernels_in(other: Path, library: Path) -> bool:
    its_own = [*library_paths(other), *library_paths(folder_stem(other.parent))]
    is_its_own = any(path.exists() and path.samefile(library) for path in its_own)
    if not (is_its_own and _looks_like_model(other)):
        return False
    manifest = read_manifest(library)
    domains = domains_of(_load(other).functions.values())
    return manifest is not None and not domains.isdisjoint(manifest.domains)


def _has_weights_in(other: Path, data: Path) -> bool:
    if data.suffix in LIBRARY_SUFFIXES or not _looks_like_model(other):
        return False
    # Most models do not even mention the name, and that is quick to see.
    with other.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
        searched = whole if may_be_text(other) else wire.without_weights(whole)[0]
        if searched.find(data.name.encode()) < 0:
            return False
    return any(map(data.samefile, data_files(_load(other))))


def _looks_like_model(path: Path) -> bool:
    if path.suffix in _MODEL_SUFFIXES or not may_be_text(path):
        return True
    with path.open("rb") as file:
        return _TEXT_HEADER.match(file.read(64)) is not None


def _load(path: Path) -> ir.Model:
    return parse_model(path, str(path), Settings()).load()
