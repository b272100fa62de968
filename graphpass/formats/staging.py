"""Output files that appear whole or not at all."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from graphpass.errors import InputError


@contextmanager
def staging_folder(output: Path) -> Iterator[Path]:
    """A scratch folder beside `output`, from which a rename is atomic."""
    try:
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".graphpass-") as folder:
            yield Path(folder)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror or error}") from error


def publish(staged: Iterable[Path], folder: Path) -> None:
    """Move files into `folder` in the order given, once all of them are on disk."""
    staged = list(staged)
    for path in staged:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    for path in staged:
        path.replace(folder / path.name)


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """A place to write one file, which is moved to `path` if the block succeeds."""
    with staging_folder(path) as folder:
        yield folder / path.name
        publish([folder / path.name], path.parent)
