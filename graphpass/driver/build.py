"""The one step that builds libraries: to run on this machine, or to ship."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

from graphpass.driver.scratch import is_path_for_runtime, new_folder
from graphpass.errors import InputError
from graphpass.graph.domains import qualified
from graphpass.graph.scope import GROUP_DOMAIN
from graphpass.kernels.backend import NATIVE, Backend, CompilerError, NoCompilerError
from graphpass.kernels.loop import Kernel
from graphpass.libraries import cache
from graphpass.libraries.platforms import Platform, host_platform, library_path
from graphpass.progress import Progress, no_progress

Contents: TypeAlias = Mapping[str, Mapping[str, Kernel]]
"""For the domain of each model that a library serves: its kernels, by their functions' names."""


@dataclass(frozen=True, kw_only=True)
class Library:
    """A library that was built for a platform."""

    path: Path
    platform: str
    arch: str
    was_run: bool
    """Whether the check ran it. If not, it ran the same kernels as built for this machine."""


@dataclass(frozen=True, kw_only=True)
class Shipment:
    """The libraries that go with a model, or with a folder of them."""

    library: Path | None = None
    """The library that this machine loads."""
    arch: str | None = None
    """The instruction sets that `library` is built for, with commas between them."""
    libraries: tuple[Library, ...] = ()
    """One library for each platform that was asked for."""


@dataclass(frozen=True)
class LibraryBuilder:
    """Builds repeat bit for bit, and come from the cache, so what ships is what was run."""

    backend: Backend
    scratch: Path
    progress: Progress = no_progress
    notes: list[str] = field(default_factory=list)

    def to_run(self, contents: Contents, only_here: bool = False) -> Path | None:
        """Return a path from which the library loads. Without a compiler there is only a note."""
        host = host_platform()
        backend = self.backend
        if only_here or (backend.platforms and host not in backend.platforms):
            backend = backend.for_arches([NATIVE])
        path = library_path(new_folder(self.scratch) / "kernels.onnx")
        if not self._build(backend, contents, path, host if backend.platforms else None):
            return None
        return cache.loadable(path, is_usable=is_path_for_runtime(path))

    def for_pipeline(self, kernels: Mapping[str, Kernel], only_here: bool = False) -> Path | None:
        """Like `to_run`, for a model whose groups still have the plain domain."""
        return self.to_run({GROUP_DOMAIN: kernels} if kernels else {}, only_here)

    def to_ship(
        self, contents: Contents, stem: Path, folder: Path, was_checked: bool
    ) -> tuple[list[Path], Shipment]:
        """Stage a library for each platform, named after `stem`. Describe them as in `folder`."""
        files, shipment, host = [], Shipment(), host_platform()
        systems: Sequence[Platform | None] = self.backend.platforms
        for system in systems or [None]:
            if not (
                arch := self._build(self.backend, contents, library_path(stem, system), system)
            ):
                continue
            files.append(library_path(stem, system))
            path, was_run = folder / files[-1].name, was_checked and system == host
            if system in (None, host):
                shipment = replace(shipment, library=path, arch=arch)
            if system is not None:
                library = Library(path=path, platform=system.name, arch=arch, was_run=was_run)
                shipment = replace(shipment, libraries=(*shipment.libraries, library))
        return files, shipment

    def _build(
        self, backend: Backend, contents: Contents, path: Path, system: Platform | None
    ) -> str:
        """Return the instruction sets with commas between them, or nothing if there is no file."""
        if not contents:
            return ""
        ops = {k: v for domain, own in contents.items() for k, v in qualified(own, domain).items()}
        subject = "the kernels" if system is None else f"the kernels for {system.name}"
        self.progress(f"compiling {subject}")
        try:
            return ",".join(backend.build(ops, path, sorted(contents), system))
        except CompilerError as error:
            if isinstance(error, NoCompilerError) and system is None:
                self.notes.append(f"the model runs without generated kernels, because {error}")
                return ""
            way_out = ". Set CC to another compiler, or use --no-library" if system is None else ""
            raise InputError(
                f"cannot build {subject}: {error}. Nothing was written{way_out}"
            ) from error


def joined(parts: Iterable[Contents]) -> Contents:
    """Models with the same kernels have one domain."""
    whole: dict[str, dict[str, Kernel]] = {}
    for domain, kernels in (entry for part in parts for entry in part.items()):
        whole.setdefault(domain, {}).update(kernels)
    return whole
