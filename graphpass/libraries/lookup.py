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
from graphpass.graph.scope import GROUP_DOMAIN
from graphpass.libraries.cache import LIBRARY_MARK, trusted_copy
from graphpass.libraries.platforms import (
    PLATFORMS,
    folder_stem,
    host_platform,
    library_path,
)
from graphpass.libraries.seal import is_damaged
from graphpass.runtime.engine import why_not_runnable

_WAY_OUT = "Copy the one that was built with the model, or optimize again"

Groups: TypeAlias = frozenset[tuple[str, str]]
"""Each is the domain and the name of a function that a kernel can stand in for."""


@dataclass(frozen=True)
class Found:
    path: Path | None = None
    """It is the library as the user knows it."""
    loadable: Path | None = None
    """It is set only if the library may be loaded, and is of use."""
    problem: str | None = None
    """It says why the kernels would not run."""
    is_untrusted: bool = False


def groups_of(functions: Iterable[ir.Function | onnx.FunctionProto]) -> Groups:
    return frozenset((f.domain, f.name) for f in functions if is_group_domain(f.domain))


def groups_in_file(model: Path) -> Groups:
    """It reads no weights. A file that is not binary ONNX has none."""
    try:
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return groups_of(onnx.ModelProto.FromString(wire.without_graph(data)).functions)
    except (OSError, ValueError, DecodeError):
        return frozenset()


def find_library(model: Path, groups: Groups, trust_any: bool) -> Found:
    """Look beside the model, and then for the library of a folder that it lies in."""
    if not groups:
        return Found()
    places = [path for stem in _stems(model) for path in _for_this_machine(stem) if path.is_file()]
    serving = (path for path in places if _serves(path, groups))
    own = (path for path in places if path.parent == model.parent or _is_ours(path))
    if (path := next(serving, None) or next(own, None)) is not None:
        return examine_library(path, groups, trust_any)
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


def examine_library(path: Path, groups: Groups, trust_any: bool) -> Found:
    if is_damaged(path.read_bytes()):
        return Found(path, problem=f"{path} is damaged, perhaps cut short. {_WAY_OUT}")
    loadable = trusted_copy(path, trust_any)
    if loadable is None:
        problem = f"{path} was left out, as it was not built by this user's graphpass"
        return Found(path, problem=problem, is_untrusted=True)
    if not _is_ours(loadable):
        return Found(path, problem=f"{path} is not a library of graphpass. {_WAY_OUT}")
    if not _serves(loadable, groups):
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


def _is_ours(library: Path) -> bool:
    return LIBRARY_MARK in library.read_bytes()


def _serves(library: Path, groups: Groups) -> bool:
    """The guard may have left out any of the kernels."""
    code = library.read_bytes()
    domains = {domain for domain, _ in groups if f"{domain}\0".encode() in code}
    if domains - {GROUP_DOMAIN}:  # Such a domain is a hash of the kernels' names.
        return True
    return any(domain in domains and name.encode() in code for domain, name in groups)
