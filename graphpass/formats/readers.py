"""Who may read a file, by its mode, its group and the folders that lead to it."""

from __future__ import annotations

import os
import shutil
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

Groups: TypeAlias = frozenset[int]
"""The groups that a reader other than the owner has to be in. With none, anyone may read."""

_NO_GROUP = -1
_ANYONE: Groups = frozenset()
_OWNER_ONLY: Groups = frozenset({_NO_GROUP})
_READ, _ENTER = 4, 1


def groups_to_enter(folder: Path) -> Groups:
    real = Path(os.path.realpath(folder))
    return _ANYONE.union(*(groups_to_pass(each) for each in (real, *real.parents)))


def groups_to_pass(folder: Path) -> Groups:
    return _groups_for(folder, _ENTER)


def restrict(path: Path, sources: Iterable[Path], around: Groups) -> None:
    """Take from a new file or folder each right of others that one of `sources` does not give.

    `around` is what it takes to enter the folder where it will lie. Whoever that keeps out needs
    no mode to keep them out, so a model in a private home keeps its usual mode there.
    """
    status = path.stat()
    mode, groups = stat.S_IMODE(status.st_mode), _ANYONE
    for source in set(sources):
        if source.is_dir():
            mode &= source.stat().st_mode | ~0o077
            groups |= _groups_for(source, _READ | _ENTER)
        elif source.is_file():
            given = source.stat().st_mode
            mode &= given | (given & 0o044) >> 2 | ~0o077  # Who reads it may also enter or run.
            groups |= _groups_for(source, _READ)
        elif source.exists():  # A pipe says nothing about its contents.
            continue
        else:
            groups |= _OWNER_ONLY
        if _NO_GROUP not in around:
            groups |= groups_to_enter(Path(os.path.realpath(source)).parent) - around
    if groups:
        mode &= ~0o007 if _give_to_group(path, groups) else ~0o077
    with suppress(PermissionError):  # Only a file system without modes refuses this to the owner.
        path.chmod(mode)


def _give_to_group(path: Path, groups: Groups) -> bool:
    if len(groups) > 1 or groups == _OWNER_ONLY or has_acl(path):
        return False
    with suppress(OSError):  # The user need not be in that group.
        shutil.chown(path, group=min(groups))
    return path.stat().st_gid in groups


def _groups_for(path: Path, rights: int) -> Groups:
    try:
        status = path.stat()
    except OSError:
        return _OWNER_ONLY
    if status.st_mode >> 3 & rights != rights:
        return _OWNER_ONLY
    if status.st_mode & rights == rights:
        return _ANYONE
    return _OWNER_ONLY if has_acl(path) else frozenset({status.st_gid})


def has_acl(path: Path) -> bool:
    """With an access control list, the group's bits stand for the users that it names."""
    with suppress(OSError):
        return sys.platform == "linux" and "system.posix_acl_access" in os.listxattr(path)
    return False
