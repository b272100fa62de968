"""A capture holds the calls of a PyTorch module, each with the results of all modules in it.

The format is an .npz file. Its array `manifest` is JSON text, which refers to the others by name.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from graphpass.errors import InputError
from graphpass.formats.arrays import read_with_manifest, stored_format, write_with_manifest
from graphpass.formats.staging import staged_file
from graphpass.graph.constants import Array

_FORMAT, _VERSION = "graphpass.capture", 1

Named: TypeAlias = list[tuple[str, Array]]
"""Arrays in order. A name may be empty, or come several times."""


class CapturedCall(NamedTuple):
    inputs: Named
    outputs: Named
    layers: Named
    """These come in the order in which the modules returned."""


def write_capture(path: Path, calls: Sequence[CapturedCall]) -> None:
    """An array that several modules return is stored once. Only the owner may read the file."""
    arrays = {id(array): array for call in calls for named in call for _, array in named}
    keys = {identity: str(number) for number, identity in enumerate(arrays)}
    entries = [
        {part: [[name, keys[id(a)]] for name, a in named] for part, named in call._asdict().items()}
        for call in calls
    ]
    manifest = {"format": _FORMAT, "version": _VERSION, "calls": entries}
    with staged_file(path, []) as staged:
        stored = {keys[identity]: array for identity, array in arrays.items()}
        write_with_manifest(staged, manifest, stored)
        staged.chmod(0o600)


def read_capture(path: Path) -> list[CapturedCall]:
    try:
        manifest, arrays = read_with_manifest(path, _VERSION)
        calls = []
        for call in manifest["calls"]:
            parts = (call[part] for part in CapturedCall._fields)
            calls.append(CapturedCall(*([(str(n), arrays[key]) for n, key in p] for p in parts)))
        return calls
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"the capture {path} is damaged. Make it again") from error


def is_capture(path: Path) -> bool:
    return path.is_file() and stored_format(path) == _FORMAT
