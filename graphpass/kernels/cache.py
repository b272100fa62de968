"""The libraries and object files that this user's graphpass has built.

A library is native code. The cache is also the record of which ones are safe to load unasked.
Each is stored under the hash of its bytes; a recipe file points from a build's key to that hash.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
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
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _write(_folder() / _digest(data), data)
        _write(_folder() / f"{key}.recipe", _digest(data).encode())


def _folder() -> Path:
    if configured := os.environ.get("GRAPHPASS_CACHE_DIR"):
        return Path(configured) / "kernels-1"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "graphpass/kernels-1")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _intact(digest: str) -> Path | None:
    path = _folder() / digest
    return path if _digest(path.read_bytes()) == digest else None


def _write(path: Path, data: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(data)
    Path(file.name).replace(path)
