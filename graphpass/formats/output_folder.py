"""A folder that the user names, in which a command chooses the names of its files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from graphpass.errors import InputError
from graphpass.formats.record import fingerprint, read_record, record_name, write_record
from graphpass.formats.staging import publish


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
            raise InputError(
                f"{path} is not as graphpass wrote it, and would be lost. "
                "Move it away, or choose another folder"
            )
    publish([record, *staged], folder, sources, outdated)
