"""The files that the command line reads and writes itself, beside those of the library."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

STANDARD_STREAM = "-"

_STDIN = Path("/dev/stdin")


def reserve(
    reports: Mapping[str, str | None], config: Path | None, models: Sequence[str | None]
) -> list[Path]:
    """Check the reports, given by flag, before any work. Return what the library must not touch.

    Only the library knows all of its own files, so it makes the other half of the check.
    """
    from graphpass.driver.claims import FileClaims

    inputs = [config] if config else []
    claims = FileClaims()
    claims.add_inputs([*inputs, _STDIN] if STANDARD_STREAM in models else inputs)
    paths = []
    for flag, name in reports.items():
        if name and name != STANDARD_STREAM:
            paths.append(Path(name))
            claims.add_file(paths[-1], f"the output of {flag}")
    # stdin may be redirected from a file. With several models, that may be one of the others.
    if list(models) == [STANDARD_STREAM]:
        inputs.append(_STDIN)
    return [*inputs, *paths]


def read_model(name: str) -> str | bytes:
    return sys.stdin.buffer.read() if name == STANDARD_STREAM else name


def write_text(name: str, content: str) -> None:
    from graphpass.formats.staging import staged_file

    path, data = Path(name), content.encode(errors="backslashreplace")
    if name in (STANDARD_STREAM, "/dev/stdout"):
        sys.stdout.buffer.write(data)
    elif _is_stream(path):
        with path.open("ab") as stream:
            stream.write(data)
    else:
        with staged_file(path) as staged:
            staged.write_bytes(data)


def _is_stream(path: Path) -> bool:
    """A rename must not replace a pipe or a device, nor a link such as /dev/stderr."""
    if not path.exists():
        return False
    return not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd"))
