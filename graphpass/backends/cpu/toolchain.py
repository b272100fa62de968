"""This module finds a C compiler, and the vector instructions that this machine has."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from graphpass.backends.cpu.isa import Arch, best_arch
from graphpass.errors import InputError
from graphpass.kernels.backend import CompilerError, NoCompilerError
from graphpass.libraries.platforms import Platform, native_suffix

_HOW_TO_GET_ONE = "Install gcc 9 or later or clang, or run `pip install ziglang`"
_PROBE = """#include <stdlib.h>
typedef int integers __attribute__((vector_size(16)));
typedef float floats __attribute__((vector_size(16)));
floats needs_gcc_9_or_clang(integers x) { return __builtin_convertvector(x, floats); }
"""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    baseline_flags: tuple[str, ...] = ()
    """What keeps a compiler that targets its host by default from doing so."""
    suffix: str = field(default_factory=native_suffix)

    def run(self, arguments: Sequence[str], folder: str | None = None) -> str:
        name = shlex.join(self.command)
        try:
            done = subprocess.run(
                [*self.command, *arguments],
                cwd=folder,
                input="",
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise CompilerError(f"cannot run `{name}`: {error.strerror}") from error
        if done.returncode:
            lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[0])
            raise CompilerError(f"`{name}` failed: {cause}")
        return done.stdout

    def make(self, output: Path, arguments: Sequence[str]) -> None:
        """Run in the folder of `output`, by relative names, so that no path gets into it."""
        self.run([*self.baseline_flags, *arguments, "-o", output.name], str(output.parent))
        if not output.is_file():
            raise CompilerError(f"`{shlex.join(self.command)}` wrote no output")

    @functools.cache  # noqa: B019 (a process has few compilers)
    def macros(self, *flags: str) -> str:
        return self.run([*flags, "-dM", "-E", "-x", "c", "-"])


def native_macros() -> set[str]:
    """Return the macros of this machine's features, or without a compiler, those of AVX2."""
    for flags in (["-march=native"], []):  # Not every compiler knows `native` on every CPU.
        with contextlib.suppress(CompilerError):
            return set(re.findall(r"#define (\w+)", find_compiler().macros(*flags)))
    return {"__x86_64__", "__AVX2__", "__FMA__", "__F16C__"}


def host_arch() -> Arch:
    return best_arch(native_macros())


def find_compiler() -> Compiler:
    """Find a compiler that works. None stands in for `$CC`, which may be a cross-compiler."""
    failures = []
    for command in _candidates():
        try:
            return _proven(command)
        except CompilerError as error:
            failures.append(str(error))
    found = f"no C compiler works ({failures[0]})" if failures else "no C compiler was found"
    raise NoCompilerError(f"{found}. {_HOW_TO_GET_ONE}")


def _candidates() -> Iterator[tuple[str, ...]]:
    """Each command starts with an absolute path, because builds run in a folder of their own."""
    try:
        configured = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise NoCompilerError(f"$CC is not a command: {error}") from error
    if configured:
        if (path := shutil.which(configured[0])) is None:
            raise NoCompilerError(
                f"$CC names {configured[0]!r}, which was not found. {_HOW_TO_GET_ONE}"
            )
        yield (str(Path(path).absolute()), *configured[1:])
        return
    # On Windows, gcc misaligns wide vectors on the stack, and clang needs Microsoft's headers.
    for name in () if sys.platform == "win32" else ("cc", "gcc", "clang"):
        if (path := shutil.which(name)) is not None:
            yield (str(Path(path).absolute()),)
    if (zig := _zig()) is not None:
        yield zig


def _zig() -> tuple[str, ...] | None:
    package = importlib.util.find_spec("ziglang")
    folders = package.submodule_search_locations if package else None
    path = shutil.which("zig", path=os.pathsep.join(folders)) if folders else shutil.which("zig")
    return None if path is None else (str(Path(path).absolute()), "cc")


def cross_compiler(system: Platform) -> Compiler:
    if (zig := _zig()) is None:
        raise InputError(f"building for {system.name} takes zig: run `pip install ziglang`")
    return Compiler((*zig, "-target", system.zig_target), ("-mcpu=baseline", "-s"), system.suffix)


@functools.cache
def _proven(command: tuple[str, ...]) -> Compiler:
    """Raise `CompilerError` for a stub, or for a compiler that is too old or lacks a part."""
    is_zig = len(command) > 1 and command[-1] == "cc" and "zig" in command[-2]
    compiler = Compiler(command, ("-mcpu=baseline",) if is_zig else ())
    with build_folder() as folder:
        (folder / "probe.c").write_text(_PROBE)
        compiler.make(folder / f"probe{compiler.suffix}", ["-shared", "-fPIC", "probe.c", "-lm"])
    return compiler


@contextlib.contextmanager
def build_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="graphpass-") as folder:
            yield Path(folder)
    except OSError as error:
        raise CompilerError(f"the files of a build cannot be written: {error}") from error
