"""What every command does around its function: read settings and models, and write reports."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from graphpass.reports.json import to_json
from graphpass.reports.layout import Section

from . import terminal
from .config import merge_settings

STANDARD_STREAM = "-"
_REPORT_FLAGS = ("json", "junit", "markdown", "c", "dot", "svg")
_Result = TypeVar("_Result")


class Invocation:
    def __init__(self, command: str, flags: Mapping[str, Any], *models: str | None) -> None:
        self._command, self._quiet = command, flags["quiet"]
        self._models = [name for name in models if name is not None]
        self.reports = {flag: flags[flag] for flag in _REPORT_FLAGS if flags.get(flag)}
        self.uses_stdout = STANDARD_STREAM in self.reports.values()
        """If a report or a model goes there, the sections go to stderr."""
        self.arguments, self.config = merge_settings(command, flags)

    def read_models(self) -> list[str | bytes]:
        stdin = sys.stdin.buffer
        return [stdin.read() if name == STANDARD_STREAM else name for name in self._models]

    def call(self, function: Callable[..., _Result], *positional: object) -> _Result:
        self.arguments["reserved"] = self.reserve()
        with terminal.progress(self._quiet) as progress:
            return function(*positional, progress=progress, **self.arguments)

    def write_json(self, *parts: object) -> None:
        self.write("json", lambda: to_json(self._command, *parts))

    def write(self, flag: str, render: Callable[[], str]) -> None:
        """Write a report if it was asked for, with the readers of the models and their inputs."""
        from graphpass.formats.staging import staged_file

        if (name := self.reports.get(flag)) is None:
            return
        path, data = Path(name), render().encode(errors="backslashreplace")
        if name in (STANDARD_STREAM, "/dev/stdout"):
            sys.stdout.buffer.write(data)
        elif _is_stream(path):
            with path.open("ab") as stream:
                stream.write(data)
        else:
            with staged_file(path, self._sources) as staged:
                staged.write_bytes(data)

    def show(self, sections: Iterable[Section], warnings: Iterable[str] = ()) -> None:
        terminal.show(terminal.console(stderr=self.uses_stdout), sections)
        for warning in warnings:
            terminal.warn(warning)

    def reserve(self) -> list[Path]:
        """Check the reports' paths before any work. Return what the function must not touch.

        Only the function knows all of its own files, so it makes the other half of the check.
        """
        from graphpass.driver.claims import STDIN, FileClaims

        inputs = [self.config] if self.config else []
        claims = FileClaims()
        claims.add_inputs([*inputs, STDIN] if STANDARD_STREAM in self._models else inputs)
        paths = []
        for flag, name in self.reports.items():
            if name != STANDARD_STREAM:
                paths.append(Path(name))
                claims.add_file(paths[-1], f"the output of --{flag}")
        # stdin may be redirected from a file. With several models, that may be one of the others.
        if self._models == [STANDARD_STREAM]:
            inputs.append(STDIN)
        return [*inputs, *paths]

    @functools.cached_property
    def _sources(self) -> list[Path]:
        from graphpass.driver.claims import STDIN, data_sources
        from graphpass.driver.folders import models_at
        from graphpass.driver.neighbours import data_files_of
        from graphpass.driver.settings import settings_from

        sources = data_sources(settings_from(self.arguments))
        for path in (STDIN if name == STANDARD_STREAM else Path(name) for name in self._models):
            for model in models_at(path):
                sources += [model, *data_files_of(model)]
        return sources


def _is_stream(path: Path) -> bool:
    """A rename must not replace a pipe or a device, nor a link such as /dev/stderr."""
    if not path.exists():
        return False
    return not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd"))
