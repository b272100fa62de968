"""A recording is a folder with a sample of the inputs that some models were called with.

    calls/recording.json                    the version
    calls/NAME-HASH/model.json              the path of the model, if it had one
    calls/NAME-HASH/RANK-KIND-HASH.npz      one set of inputs

The names of the sets are all the state, so several processes can add to one recording.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import operator
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import NamedTuple

from graphpass.errors import InputError, reading
from graphpass.formats.arrays import write_arrays
from graphpass.graph.constants import Array

MAX_SETS, MAX_BYTES, MAX_MODELS = 16, 2**28, 64
"""The first two hold for each model."""

_VERSION, _MANIFEST, _MODEL = 1, "recording.json", "model.json"
_SET = re.compile(r"([0-9a-f]{6})-([0-9a-f]{4})-([0-9a-f]{8})\.npz")
_PRIVATE = 0o700
_UNKNOWN_LIKENESS = 0.5
"""A model without a path may be any, but less so than one of the same name."""


class _Set(NamedTuple):
    rank: str
    """It is random. Of the sets of one kind, those with the lowest stay."""
    kind: str
    contents: str


@dataclass(frozen=True)
class Sample:
    """The sets of one model."""

    folder: Path

    @property
    def model(self) -> PurePath | None:
        path = _read_json(self.folder / _MODEL).get("path")
        return PurePath(path.replace("\\", "/")) if isinstance(path, str) else None

    @property
    def files(self) -> list[Path]:
        return [self._file(each) for each in self._sets()]

    def likeness(self, model: Path | None) -> float:
        """Count the parts in which the two paths end alike. `m.opt.onnx` counts as `m.onnx`."""
        if model is None or (own := self.model) is None:
            return _UNKNOWN_LIKENESS
        ends = ([p.name.partition(".")[0], *p.parent.parts[::-1]] for p in (own, model.absolute()))
        return (
            sum(itertools.takewhile(bool, map(operator.eq, *ends))) + (own.name == model.name) / 2
        )

    def has_room_for(self, arrays: Mapping[str, Array], rank: int) -> bool:
        sets, new = self._sets(), _Set(f"{rank:06x}", _kind(arrays), "")
        return len(sets) < MAX_SETS or _most_dispensable([*sets, new]) != new

    def add(self, arrays: Mapping[str, Array], rank: int) -> None:
        """Keep the set unless it is there already, and then make room."""
        new = _Set(f"{rank:06x}", _kind(arrays), _contents(arrays))
        if any(each.contents == new.contents for each in self._sets()):
            return
        _write(self._file(new), lambda path: write_arrays(path, arrays))
        sizes = {each: self._file(each).stat().st_size for each in self._sets()}
        while len(sizes) > MAX_SETS or (sum(sizes.values()) > MAX_BYTES and len(sizes) > 1):
            del sizes[spare := _most_dispensable(list(sizes))]
            self._file(spare).unlink(missing_ok=True)

    def _sets(self) -> list[_Set]:
        names = (_SET.fullmatch(path.name) for path in self.folder.iterdir())
        return sorted(_Set(*name.groups()) for name in names if name)

    def _file(self, entry: _Set) -> Path:
        return self.folder / f"{'-'.join(entry)}.npz"


def is_recording(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file()


def is_sample(folder: Path) -> bool:
    return (folder / _MODEL).is_file() and is_recording(folder.absolute().parent)


def start_recording(folder: Path) -> None:
    """Create the folder, or go on with the recording in it."""
    try:
        folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
        if is_recording(folder):
            samples_in(folder)
        elif any(not path.name.startswith(".") for path in folder.iterdir()):
            raise InputError(f"{folder} has other files, and is no recording. Choose another name")
        folder.chmod(_PRIVATE)
        _write_json(folder / _MANIFEST, {"version": _VERSION})
    except OSError as error:
        raise InputError(f"cannot record to {folder}: {error.strerror}") from error


def samples_in(folder: Path) -> list[Sample]:
    version = _read_json(folder / _MANIFEST).get("version")
    if not isinstance(version, int):
        raise InputError(f"{folder / _MANIFEST} is damaged: it has no version")
    if version > _VERSION:
        raise InputError(f"a newer graphpass wrote {folder}. Upgrade, or record again")
    return [Sample(path.parent) for path in sorted(folder.glob(f"*/{_MODEL}"))]


def sample_for(folder: Path, model: str | bytes) -> Sample:
    """Return the sample of a model by its path or its contents, and start it if it is new."""
    path = str(Path(model).absolute()) if isinstance(model, str) else None
    stem = re.sub(r"[^\w.]", "_", Path(path).stem)[:40].lstrip(".") if path else "model"
    digest = hashlib.sha256(model if isinstance(model, bytes) else os.fsencode(path or ""))
    own = folder / f"{stem}-{digest.hexdigest()[:8]}"
    if not (own / _MODEL).is_file():
        if len(samples_in(folder)) >= MAX_MODELS:
            raise InputError(f"{folder} has {MAX_MODELS} models already")
        own.mkdir(_PRIVATE, exist_ok=True)
        _write_json(own / _MODEL, {"path": path})
    return Sample(own)


def _most_dispensable(sets: list[_Set]) -> _Set:
    """That is one of the commonest kind, so that a rare kind of call stays in the sample."""
    counts = Counter(each.kind for each in sets)
    return max(sets, key=lambda each: (counts[each.kind], each.rank))


def _kind(arrays: Mapping[str, Array]) -> str:
    """Sets are of one kind if their sizes are within a power of two, and their flags the same."""
    size = sum(array.size for array in arrays.values()).bit_length()
    traits = [
        (name, array.size == 0, array.dtype == bool and array.size == 1 and bool(array.all()))
        for name, array in sorted(arrays.items())
    ]
    return hashlib.sha256(repr((size, traits)).encode()).hexdigest()[:4]


def _contents(arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(repr((name, array.shape)).encode())
        digest.update((array.astype(str) if array.dtype == object else array).tobytes())
    return digest.hexdigest()[:8]


def _read_json(path: Path) -> dict[str, object]:
    try:
        with reading(path):
            return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: it holds no JSON object") from error


def _write_json(path: Path, contents: Mapping[str, object]) -> None:
    _write(path, lambda own: own.write_text(json.dumps(contents)))


def _write(path: Path, write: Callable[[Path], object]) -> None:
    """The file appears whole, and only its owner can ever read it."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
    os.close(descriptor)
    try:
        write(Path(name))
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
