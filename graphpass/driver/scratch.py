"""Temporary folders, for the files that only onnxruntime reads."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from graphpass.errors import InputError


def temporary_directory() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="graphpass-")
    except OSError as error:
        problem = f"cannot create a temporary folder: {error.strerror}"
        raise InputError(f"{problem}. Set TMPDIR to a folder that you can write to") from error


def new_folder(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch))


def is_path_for_runtime(path: Path) -> bool:
    """Say whether onnxruntime can open the path, which it takes as UTF-8 whatever the locale."""
    name = str(path.absolute())
    return os.fsencode(name) == name.encode(errors="replace")
