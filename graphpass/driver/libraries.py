"""Building a model's kernel library, and finding one that may be loaded."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from graphpass.backends.cpu.backend import CpuBackend
from graphpass.driver.scratch import is_path_for_runtime, new_folder
from graphpass.driver.settings import Settings
from graphpass.driver.source import Source
from graphpass.errors import InputError
from graphpass.graph.domains import PLACEHOLDER
from graphpass.kernels.backend import Backend, CompilerError, NoCompilerError
from graphpass.kernels.loop import Kernel
from graphpass.libraries.lookup import Found, find_library, groups_of
from graphpass.libraries.platforms import Platform, host_platform, library_path, native_suffix


@dataclass(frozen=True, kw_only=True)
class Library:
    """A library that was built for a platform."""

    path: Path
    platform: str
    arch: str
    was_run: bool
    """Whether the check ran it. If not, it ran the same kernels as built for this machine."""


def or_placeholder(kept: Mapping[str, Kernel], kernels: Mapping[str, Kernel]) -> dict[str, Kernel]:
    """A library that keeps none of a model's kernels still ships, so that a lost one shows."""
    return dict(kept) if kept or not kernels else {PLACEHOLDER: kernels[min(kernels)]}


def scratch_library(scratch: Path) -> Path:
    return new_folder(scratch) / f"kernels{native_suffix()}"


def build_or_note(
    kernels: Mapping[str, Kernel], path: Path, backend: Backend, notes: list[str]
) -> list[str]:
    """Return the instruction sets that the library was built for, or none if there is none."""
    try:
        return backend.build(kernels, path) if kernels else []
    except NoCompilerError as error:
        notes.append(f"the model runs without generated kernels, because {error}")
        return []
    except CompilerError as error:
        way_out = "Set CC to another compiler, or use --no-library"
        raise InputError(
            f"cannot build the kernels: {error}. Nothing was written. {way_out}"
        ) from error


def library_for_host(kernels: Mapping[str, Kernel], backend: Backend, scratch: Path) -> Path:
    """Build a library that this machine can load, whatever the user's is for."""
    path = scratch_library(scratch)
    try:
        backend.for_arches(()).build(kernels, path)
    except CompilerError as error:
        raise InputError(f"cannot build the kernels that have to be measured: {error}") from error
    return loadable_copy(path, backend, scratch)


def loadable_copy(library: Path, backend: Backend, scratch: Path) -> Path:
    """Return a library that was just built, or a copy of it if it cannot be loaded where it is."""
    with contextlib.suppress(InputError):
        if is_path_for_runtime(found := backend.loadable(library)):
            return found
    return backend.loadable(shutil.copyfile(library, scratch_library(scratch)))


def cross_build(
    kernels: Mapping[str, Kernel], stem: Path, backend: Backend, settings: Settings
) -> list[Library]:
    """Build a library for each of the back end's platforms, named after `stem`."""
    libraries, has_run_on = [], host_platform() if settings.check else None
    for system in platforms_of(backend) if kernels else ():
        assert isinstance(backend, CpuBackend)
        settings.progress(f"compiling for {system.name}")
        path = library_path(stem, system)
        try:
            arch = ",".join(backend.build_for(system, kernels, path))
        except CompilerError as error:
            problem = f"cannot build the kernels for {system.name}: {error}"
            raise InputError(f"{problem}. Nothing was written") from error
        libraries.append(
            Library(path=path, platform=system.name, arch=arch, was_run=system == has_run_on)
        )
    return libraries


def for_this_machine(libraries: Iterable[Library]) -> tuple[Path | None, str]:
    """Return the path and the instruction sets of the one that it can load."""
    host = host_platform()
    own = next((each for each in libraries if host and each.platform == host.name), None)
    return (None, "") if own is None else (own.path, own.arch)


def platforms_of(backend: Backend) -> tuple[Platform, ...]:
    return backend.platforms if isinstance(backend, CpuBackend) else ()


def library_for(source: Source, model: ir.Model, trust_any: bool) -> Found:
    groups = groups_of(model.functions.values())
    if source.origin is None:
        problem = f"{source.label} is not a file, so its library cannot be found. Give its path"
        return Found(problem=problem if groups else None)
    found = find_library(source.origin, groups, trust_any)
    if found.is_untrusted:
        return replace(found, problem=f"{found.problem}. --trust-library loads it")
    return found


def no_kernels_note(model: Path | str) -> str:
    return f"{model} has no kernels. `graphpass optimize` gives a model some"


def cpu_only_note(library: Path) -> str:
    return (
        f"{library} has kernels for the CPU only, so CUDA runs the model without it. Registered "
        "there, it would move every group to the CPU. --target cuda builds kernels for both"
    )
