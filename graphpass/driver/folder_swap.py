"""An optimized folder takes the place of an earlier one, and keeps what the user saved there."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from graphpass.errors import InputError
from graphpass.formats.record import (
    FOLDER,
    Fingerprints,
    fingerprints,
    read_record,
    record_name,
    would_be_lost,
    write_record,
)
from graphpass.formats.staging import publish_folder

_RECORD = Path(record_name("optimize"))


def refuse_to_replace(output: Path, planned: Callable[[], Fingerprints]) -> None:
    """Raise if the folder is not from graphpass, or if a file of the user's is in the way."""
    if not os.path.lexists(output):
        return
    if not output.is_dir():
        raise InputError(f"cannot write the folder {output}: it is a file")
    try:
        old = fingerprints(output)
    except OSError as error:
        raise InputError(f"cannot replace {output}: {error}") from error
    if not (users := _users_own(output, old)):
        return
    new = planned()
    if not read_record(output / _RECORD):
        for own in users:
            if old[own] not in (FOLDER, new.get(own)):
                raise InputError(
                    f"{output} has no record that graphpass wrote it, and {output / own} would be "
                    "lost. Remove the folder, or choose another"
                )
    _to_keep(users, old, new, output)


def swap_in(staged: Path, output: Path, sources: Mapping[Path, Sequence[Path]]) -> None:
    """Publish the folder. `sources` has what each path in it was made from."""
    new = fingerprints(staged)
    write_record(staged / _RECORD, new)
    outdated: list[Path] = []
    known: dict[object, str] = {}

    def saved_in(earlier: Path) -> set[Path]:
        old = fingerprints(earlier, known)
        users = _users_own(earlier, old)
        kept = _to_keep(users, old, new, output)
        ours = (own for own in old.keys() - users if old[own] != FOLDER)
        outdated[:] = (own for own in ours if kept.intersection(own.parents))
        return kept

    everything = [path for paths in sources.values() for path in paths]
    publish_folder(staged, output, {**sources, _RECORD: everything}, saved_in)
    for own in outdated:  # They came along in a folder that was kept for the user's files.
        (output / own).unlink()


def _users_own(folder: Path, found: Fingerprints) -> list[Path]:
    """Return what was added or changed since graphpass wrote the folder."""
    recorded = read_record(folder / _RECORD)
    return [own for own, mark in found.items() if own != _RECORD and recorded.get(own) != mark]


def _to_keep(
    users: Sequence[Path], old: Fingerprints, new: Fingerprints, output: Path
) -> set[Path]:
    """Return the files and folders that carry the user's own into the new folder."""
    kept = set()
    for own in users:
        for step in (*reversed(own.parents[:-1]), own):
            if step not in new:
                kept.add(step)
                break
            if new[step] != old[step]:
                raise would_be_lost(output / own)
    return kept
