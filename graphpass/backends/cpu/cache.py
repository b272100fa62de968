"""The cache holds the libraries and object files that this user's graphpass has built.

A library is native code. The cache is also the record of which ones are safe to load unasked.
Each is stored under the hash of its bytes; a recipe file points from a build's key to that hash.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from graphpass.errors import InputError


def lookup(key: str) -> Path | None:
    """Return the file that the build with this key gave."""
    try:
        return _intact((_folder() / f"{key}.recipe").read_text("ascii"))
    except (OSError, ValueError, RuntimeError):
        return None


def library_path(model: Path) -> Path:
    return model.with_suffix(".so")


def find_library(model: Path, trust_any: bool) -> tuple[Path | None, Path | None]:
    """Return the library to load for a model, and the one beside it if that is not trusted."""
    beside = library_path(model)
    if not beside.is_file():
        return None, None
    # The cached copy is loaded, because the other could change after it was hashed.
    own = _cached_copy(beside)
    if own is None and not trust_any:
        return None, beside
    return _first_executable([own, beside] if trust_any else [own]), None


def loadable(library: Path) -> Path:
    """Return the library that was just built, or its cached copy if its folder is noexec."""
    return library if _is_executable(library) else _first_executable([_cached_copy(library)])


def _cached_copy(library: Path) -> Path | None:
    try:
        return _intact(_digest(library.read_bytes()))
    except (OSError, RuntimeError):
        return None


def _is_executable(path: Path) -> bool:
    return sys.platform != "linux" or not os.statvfs(path).f_flag & os.ST_NOEXEC


def _first_executable(copies: Iterable[Path | None]) -> Path:
    for path in copies:
        if path is not None and _is_executable(path):
            return path
    raise InputError(
        "the kernel library cannot be loaded from a folder that is mounted noexec. "
        "Set GRAPHPASS_CACHE_DIR to a folder that allows execution, and optimize again"
    )


def store(key: str, built: Path) -> None:
    # Without a writable cache, builds are only repeated.
    with contextlib.suppress(OSError, RuntimeError):
        data = built.read_bytes()
        _write(_folder() / _digest(data), data)
        _write(_folder() / f"{key}.recipe", _digest(data).encode())


def _folder() -> Path:
    """Raise `OSError` unless only this user can write there."""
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
