"""Finding the library that has a model's kernels, or the reason why they would not run."""

from __future__ import annotations

import mmap
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphpass.formats import wire
from graphpass.graph.domains import is_group_domain
from graphpass.libraries.cache import trusted_copy
from graphpass.libraries.manifest import has_kernels_for, is_kernel_library, read_manifest
from graphpass.libraries.platforms import (
    PLATFORMS,
    folder_stem,
    host_platform,
    library_path,
)
from graphpass.libraries.seal import is_damaged
from graphpass.runtime.engine import why_not_runnable

_WAY_OUT = "Copy the one that was built with the model, or optimize again"

Domains: TypeAlias = frozenset[str]
"""The domains of a model's groups. Each is a hash of the kernels that can stand in for them."""


@dataclass(frozen=True)
class Found:
    path: Path | None = None
    """The library as the user knows it."""
    loadable: Path | None = None
    """A copy to load, if the library may be loaded and is of use."""
    problem: str | None = None
    """Why the kernels would not run."""
    is_untrusted: bool = False

    def problem_on(self, provider: str) -> str | None:
        if self.path and self.loadable and not has_kernels_for(self.loadable, provider):
            return cpu_only_note(self.path)
        return self.problem


def domains_of(functions: Iterable[ir.Function | onnx.FunctionProto]) -> Domains:
    return frozenset(f.domain for f in functions if is_group_domain(f.domain))


def domains_in_file(model: Path) -> Domains:
    """No weights are read. A file that is not binary ONNX has none."""
    try:
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return domains_of(onnx.ModelProto.FromString(wire.without_graph(data)).functions)
    except (OSError, ValueError, DecodeError):
        return frozenset()


def find_library(model: Path, domains: Domains, trust_any: bool) -> Found:
    """Look beside the model, and then for the library of a folder that it lies in."""
    if not domains:
        return Found()
    places = [path for stem in _stems(model) for path in _for_this_machine(stem) if path.is_file()]
    serving = (path for path in places if _serves(path, domains))
    own = (path for path in places if path.parent == model.parent or is_kernel_library(path))
    if (path := next(serving, None) or next(own, None)) is not None:
        return examine_library(path, domains, trust_any)
    stems = list(_stems(model))
    others = [
        n for n, each in PLATFORMS.items() if any(library_path(s, each).exists() for s in stems)
    ]
    if others:
        host = host_platform()
        return Found(
            problem=f"{model} has libraries for {', '.join(others)}, and none for "
            f"{host.name if host else 'this machine'}. --platform builds one"
        )
    return Found(problem=f"{model} has no library: there is no {library_path(model)}. {_WAY_OUT}")


def examine_library(path: Path, domains: Domains, trust_any: bool) -> Found:
    if is_damaged(path.read_bytes()):
        return Found(path, problem=f"{path} is damaged, perhaps cut short. {_WAY_OUT}")
    loadable = trusted_copy(path, trust_any)
    if loadable is None:
        problem = f"{path} was left out, as it was not built by this user's graphpass"
        return Found(path, problem=problem, is_untrusted=True)
    if not is_kernel_library(loadable):
        return Found(path, problem=f"{path} is not a library of graphpass. {_WAY_OUT}")
    if not _serves(loadable, domains):
        return Found(path, problem=f"{path} is stale: it was built for another model. {_WAY_OUT}")
    if (obstacle := why_not_runnable(loadable)) is not None:
        return Found(path, problem=f"{path} {obstacle}")
    return Found(path, loadable)


def _stems(model: Path) -> Iterator[Path]:
    yield model
    folder = model.parent
    yield folder_stem(folder)
    for above in Path(os.path.abspath(folder)).parents:  # noqa: PTH100 - links stay as they are
        if os.name == "posix" and above.stat().st_mode & stat.S_IWOTH:  # Anyone could plant one.
            return
        yield folder_stem(above)


def _for_this_machine(stem: Path) -> list[Path]:
    host = host_platform()
    return [library_path(stem), *([library_path(stem, host)] if host else [])]


def _serves(library: Path, domains: Domains) -> bool:
    manifest = read_manifest(library)
    return manifest is not None and not domains.isdisjoint(manifest.domains)


def no_kernels_note(model: Path | str) -> str:
    return f"{model} has no kernels. `graphpass optimize` gives a model some"


def cpu_only_note(library: Path) -> str:
    return (
        f"{library} has kernels for the CPU only, so CUDA runs the model without it. Registered "
        "there, it would move every group to the CPU. --target cuda builds kernels for both"
    )
