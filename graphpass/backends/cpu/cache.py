"""The libraries and object files that this user's graphpass has built.

A library is native code. The cache is also the record of which ones are safe to load unasked.
Each is stored under the hash of its bytes; a recipe file points from a build's key to that hash.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path


def lookup(key: str) -> Path | None:
    """The file that the build with this key gave."""
    try:
        return _intact((_folder() / f"{key}.recipe").read_text("ascii"))
    except (OSError, ValueError, RuntimeError):
        return None


def library_path(model: Path) -> Path:
    return model.with_suffix(".so")


def find_library(model: Path, trust_any: bool) -> tuple[Path | None, Path | None]:
    """The library to load for a model, or else the one beside it that must not be loaded."""
    beside = library_path(model)
    if not beside.is_file():
        return None, None
    try:
        # The cached copy is loaded, because the other could change after it was hashed.
        own = _intact(_digest(beside.read_bytes()))
    except (OSError, RuntimeError):
        own = None
    return (own or beside, None) if own or trust_any else (None, beside)


def store(key: str, built: Path) -> None:
    # Without a writable cache, builds are only repeated.
    with contextlib.suppress(OSError, RuntimeError):
        data = built.read_bytes()
        _write(_folder() / _digest(data), data)
        _write(_folder() / f"{key}.recipe", _digest(data).encode())


def _folder() -> Path:
    """Raises `OSError` unless only this user can write there."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "graphpass")
    folder = Path(os.environ.get("GRAPHPASS_CACHE_DIR") or default, "kernels-1")
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if sys.platform != "win32" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        raise PermissionError(f"others can write to {folder}")
    return folder


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _intact(digest: str) -> Path | None:
    path = _folder() / digest
    return path if _digest(path.read_bytes()) == digest else None


def _write(path: Path, data: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(data)
    Path(file.name).replace(path)
