"""The record of what a command wrote into a folder, which tells those files from the user's.

A record is a hidden JSON file with a version, and a fingerprint for each path.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from graphpass.errors import InputError
from graphpass.formats.staging import publish

FOLDER = "folder"
_VERSION = 1

Fingerprints = Mapping[Path, str]
"""The paths are relative to the folder."""


def record_name(command: str) -> str:
    return f".graphpass.{command}.json"


def is_record(path: Path) -> bool:
    return path.match(record_name("*"))


def read_record(path: Path) -> Fingerprints:
    """A record that is missing or damaged vouches for nothing."""
    try:
        record = json.loads(path.read_bytes())
        if record["version"] > _VERSION:
            raise InputError(f"a newer graphpass wrote {path.parent}. Upgrade, or remove it")
        return {Path(name): mark for name, mark in record["files"].items()}
    except (OSError, AttributeError, LookupError, TypeError, ValueError):
        return {}


def write_record(path: Path, marks: Fingerprints) -> None:
    files = {own.as_posix(): mark for own, mark in marks.items()}
    path.write_text(json.dumps({"version": _VERSION, "files": files}, indent=1, sort_keys=True))


def publish_named(
    command: str,
    staged: Sequence[Path],
    folder: Path,
    sources: Sequence[Path],
    outdated: Sequence[Path] = (),
) -> None:
    """Like `publish`, but only replace what the command wrote there, or what has the same bytes."""
    record = staged[0].with_name(record_name(command))
    marks = {Path(path.name): fingerprint(path) for path in staged}
    recorded = read_record(folder / record.name)
    write_record(record, {**recorded, **marks})
    for path in filter(os.path.lexists, [*(folder / own for own in marks), *outdated]):
        if fingerprint(path) not in (recorded.get(Path(path.name)), marks.get(Path(path.name))):
            raise would_be_lost(path)
    publish([record, *staged], folder, sources, outdated)


def would_be_lost(path: Path) -> InputError:
    way_out = "Move it away, or choose another folder"
    return InputError(f"{path} is not as graphpass wrote it, and would be lost. {way_out}")


def fingerprints(folder: Path, known: dict[object, str] | None = None) -> dict[Path, str]:
    """With the same `known`, a later call reads only the files that have changed."""
    known, marks = {} if known is None else known, {}
    for path in _all_under(folder):
        own, status = path.relative_to(folder), path.lstat()
        key = own, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        marks[own] = known[key] = known.get(key) or fingerprint(path)
    return marks


def fingerprint(path: Path) -> str:
    if path.is_symlink():
        return link_fingerprint(path.readlink())
    if path.is_dir():
        return FOLDER
    if not path.is_file() or not os.access(path, os.R_OK):
        return f"unreadable {path}"
    with path.open("rb") as file:
        return f"sha256 {hashlib.file_digest(file, 'sha256').hexdigest()}"


def link_fingerprint(target: Path) -> str:
    return f"link to {target.as_posix()}"


def _all_under(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from _all_under(path)
