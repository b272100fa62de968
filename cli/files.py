"""The files that the command line reads and writes itself, beside those of the library."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

STANDARD_STREAM = "-"

Writer = Callable[[str, str], None]
"""It takes the name of a report, and its text."""


def reserve(
    reports: Mapping[str, str | None], config: Path | None, models: Sequence[str | None]
) -> list[Path]:
    """Check the reports, given by flag, before any work. Return what the library must not touch.

    Only the library knows all of its own files, so it makes the other half of the check.
    """
    from graphpass.driver.claims import STDIN, FileClaims

    inputs = [config] if config else []
    claims = FileClaims()
    claims.add_inputs([*inputs, STDIN] if STANDARD_STREAM in models else inputs)
    paths = []
    for flag, name in reports.items():
        if name and name != STANDARD_STREAM:
            paths.append(Path(name))
            claims.add_file(paths[-1], f"the output of {flag}")
    # stdin may be redirected from a file. With several models, that may be one of the others.
    if list(models) == [STANDARD_STREAM]:
        inputs.append(STDIN)
    return [*inputs, *paths]


def read_model(name: str) -> str | bytes:
    return sys.stdin.buffer.read() if name == STANDARD_STREAM else name


def writer(models: Sequence[str | None], arguments: Mapping[str, Any]) -> Writer:
    """Return what writes the reports of a command, for the readers of its models and inputs."""
    from graphpass.formats.staging import staged_file

    sources = functools.cache(lambda: _sources(models, arguments))

    def write(name: str, content: str) -> None:
        path, data = Path(name), content.encode(errors="backslashreplace")
        if name in (STANDARD_STREAM, "/dev/stdout"):
            sys.stdout.buffer.write(data)
        elif _is_stream(path):
            with path.open("ab") as stream:
                stream.write(data)
        else:
            with staged_file(path, sources()) as staged:
                staged.write_bytes(data)

    return write


def _sources(models: Sequence[str | None], arguments: Mapping[str, Any]) -> list[Path]:
    from graphpass.driver.claims import STDIN, data_sources
    from graphpass.driver.folders import models_under
    from graphpass.driver.neighbours import data_files_of
    from graphpass.driver.settings import settings_from

    sources = data_sources(settings_from(arguments))
    for path in (STDIN if name == STANDARD_STREAM else Path(name) for name in models if name):
        for model in models_under(path) if path.is_dir() else [path]:
            sources += [model, *data_files_of(model)]
    return sources


def _is_stream(path: Path) -> bool:
    """A rename must not replace a pipe or a device, nor a link such as /dev/stderr."""
    if not path.exists():
        return False
    return not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd"))
