"""Whether anyone but this user and root may change a file."""

from __future__ import annotations

import os
import stat
import sys
from pathlib import Path

from graphpass.formats.readers import has_acl


def open_to_others(file: Path) -> Path | None:
    """Return the file or the folder through which others could change it, if there is one."""
    if sys.platform == "win32":
        return None
    real = file.resolve()
    return next(filter(_others_may_write, (file, real, file.parent.resolve(), real.parent)), None)


def _others_may_write(path: Path) -> bool:
    status = path.lstat()
    if status.st_uid not in (0, os.geteuid()):
        return True
    # In a sticky folder, such as /tmp, only a file's owner can replace it.
    if path.is_symlink() or (path.is_dir() and status.st_mode & stat.S_ISVTX):
        return False
    if status.st_mode & stat.S_IWGRP and (has_acl(path) or not _is_private_group(status)):
        return True
    return bool(status.st_mode & stat.S_IWOTH)


def _is_private_group(status: os.stat_result) -> bool:
    """Many systems give each user a group of the same name, and then the umask 002."""
    import grp  # Windows has neither module.
    import pwd

    try:
        owner, group = pwd.getpwuid(status.st_uid).pw_name, grp.getgrgid(status.st_gid)
    except KeyError:
        return False
    return group.gr_name == owner and set(group.gr_mem) <= {owner}
