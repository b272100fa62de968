"""The cache holds the libraries and object files that this user's graphpass has built.

A library is native code. The cache is also the record of which ones are safe to load unasked.
Each is stored under the hash of its bytes; a recipe file points from a build's key to that hash.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import time
from pathlib import Path

from graphpass.errors import InputError
from graphpass.libraries.manifest import is_kernel_library

_DEFAULT_MEGABYTES = 1000
_RECIPE, _BUILT_HERE = ".recipe", ".built"
_SUFFIX = ".dll" if sys.platform == "win32" else ""
"""Windows would add it to the name of a library that has none."""
_UNUSABLE = (OSError, ValueError, RuntimeError)
"""Without a cache that works, builds are only repeated."""


def restore(key: str, path: Path) -> bool:
    """Write what the build with this key gave, and tell whether the cache had it."""
    try:
        recipe = _folder() / f"{key}{_RECIPE}"
        digest = recipe.read_text("ascii")
        data = (entry := recipe.with_name(f"{digest}{_SUFFIX}")).read_bytes()
        _touch(recipe, entry)
    except _UNUSABLE:
        return False
    return _digest(data) == digest and path.write_bytes(data) == len(data)


def store(key: str, built: Path) -> None:
    with contextlib.suppress(*_UNUSABLE):
        data = built.read_bytes()
        _write(_entry(_digest(data)), data)
        _write(_folder() / f"{key}{_RECIPE}", _digest(data).encode())


def trim() -> None:
    """Drop what was used least recently, down to the limit. A library leaves its hash behind."""
    with contextlib.suppress(*_UNUSABLE):
        _trim(_limit(), _folder(), minute=time.monotonic() // 60)


@functools.lru_cache(1)  # Looking at every entry takes longer than a build from the cache.
def _trim(room: int, folder: Path, minute: float) -> None:
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime):
        room -= entry.stat().st_size
        if room >= 0 or (path := Path(entry)).suffix == _BUILT_HERE:
            continue
        with contextlib.suppress(OSError):  # Another run may have dropped it, or be using it.
            if is_kernel_library(path):
                path.with_suffix(_BUILT_HERE).touch()
            path.unlink()


def own_copy(library: Path) -> Path | None:
    """Return the cache's copy of a library, if this user's graphpass has built it.

    That is the one to load. The other could change after it was hashed, and a process that has
    loaded a path once gets the same code from it ever after.
    """
    try:
        data = library.read_bytes()
        copy = _entry(_digest(data))
        if copy.with_suffix(_BUILT_HERE).exists() and not copy.exists():
            _write(copy, data)
        if copy.read_bytes() != data:
            return None
    except _UNUSABLE:
        return None
    _touch(copy)
    return copy


def loadable(library: Path, is_usable: bool = True) -> Path:
    """Return the library that was just built, or its cached copy if it is no place to load from.

    Windows cannot remove a library that is loaded.
    """
    if is_usable and sys.platform != "win32" and allows_execution(library):
        return library
    return _first_executable(own_copy(library), library)


def trusted_copy(library: Path, trust_any: bool) -> Path | None:
    """Return a path that always holds these bytes, unless the library may not be loaded."""
    if (own := own_copy(library)) is not None and (allows_execution(own) or not trust_any):
        return _first_executable(own)
    return _first_executable(_private_copy(library), library) if trust_any else None


def _private_copy(library: Path) -> Path | None:
    try:
        data = library.read_bytes()
        copy = Path(_private_folder().name, _digest(data), library.name)
        if not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            _write(copy, data)
    except OSError:
        return None
    return copy


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="graphpass-", ignore_cleanup_errors=True)


def allows_execution(path: Path) -> bool:
    return sys.platform != "linux" or not os.statvfs(path).f_flag & os.ST_NOEXEC


def _first_executable(*copies: Path | None) -> Path:
    for path in copies:
        if path is not None and allows_execution(path):
            return path
    raise InputError(
        "the kernel library cannot be loaded from a folder that is mounted noexec. "
        "Set GRAPHPASS_CACHE_DIR to a folder that allows execution, and optimize again"
    )


def _limit() -> int:
    megabytes = os.environ.get("GRAPHPASS_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise InputError(f"GRAPHPASS_CACHE_MB has to be a whole number, not {megabytes!r}")
    return int(megabytes) * 10**6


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


def _entry(digest: str) -> Path:
    return _folder() / f"{digest}{_SUFFIX}"


def _touch(*paths: Path) -> None:
    for path in paths:
        with contextlib.suppress(OSError):  # A cache in a read-only image still serves.
            os.utime(path)


def _write(path: Path, data: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(data)
    Path(file.name).replace(path)
