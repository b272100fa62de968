"""Building a model's kernel library, and finding one that may be loaded."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from graphpass.backends.cpu.cache import find_library
from graphpass.driver.scratch import is_path_for_runtime, new_folder
from graphpass.driver.source import Source
from graphpass.errors import InputError
from graphpass.graph.scope import GROUP_DOMAIN
from graphpass.kernels.backend import Backend, CompilerError, NoCompilerError
from graphpass.kernels.loop import Kernel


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
    path = new_folder(scratch) / "kernels.so"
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
    return backend.loadable(shutil.copyfile(library, new_folder(scratch) / "kernels.so"))


def library_for(
    source: Source, model: ir.Model, trust_any: bool
) -> tuple[Path | None, Path | None]:
    """Return the kernel library to load for a model, or else the one that was left out."""
    if source.origin is None or GROUP_DOMAIN not in model.opset_imports:
        return None, None
    return find_library(source.origin, trust_any)


def left_out_note(library: Path) -> str:
    reason = "because this user's graphpass did not build it"
    return f"{library} was left out, {reason}. --trust-library loads it"


def cpu_only_note(library: Path) -> str:
    return (
        f"{library} has kernels for the CPU only, so CUDA runs the model without it. Registered "
        "there, it would move every group to the CPU. --target cuda builds kernels for both"
    )
