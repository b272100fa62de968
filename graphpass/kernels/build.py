"""Compiling kernels into one custom-op library."""

from __future__ import annotations

import hashlib
import shutil
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graphpass.kernels import cache
from graphpass.kernels.emit_c import emit_library
from graphpass.kernels.loop import Kernel
from graphpass.kernels.toolchain import Arch, Compiler, best_arch, find_compiler

_INCLUDE = Path(__file__).parent / "include"

_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-fPIC",
    "-fvisibility=hidden",
    "-fwrapv",
    "-fno-math-errno",
    # A Mul and an Add round twice in onnxruntime, and a Floor or an Equal after them can tell.
    "-ffp-contract=off",
    "-Wno-psabi",
    "-g0",
    "-I.",
)


def build_library(kernels: Iterable[Kernel], path: Path, arch: Arch | None = None) -> Arch:
    """Write the library to `path`, and return what it is built for. Raises `CompilerError`."""
    compiler = find_compiler()
    macros = compiler.host_macros()
    arch = arch or best_arch(macros)
    sources = {header.name: header.read_text() for header in sorted(_INCLUDE.glob("*.h"))}
    sources["kernels.c"] = emit_library(kernels)
    sources["entry.c"] = f'#define GP_BUILT_FOR_{arch.name.upper()}\n#include "entry.h"\n'

    recipe = (sources, compiler, sorted(macros.splitlines()), arch, _FLAGS)
    key = hashlib.sha256(repr(recipe).encode()).hexdigest()
    if (cached := cache.lookup(key)) is not None:
        shutil.copyfile(cached, path)
        return arch
    with tempfile.TemporaryDirectory(prefix="graphpass-") as folder:
        for name, text in sources.items():
            Path(folder, name).write_text(text)
        shutil.copyfile(_compile(compiler, arch, folder), path)
    cache.store(key, path)
    return arch


def is_kernel_library(path: Path) -> bool:
    """Whether the file is the output of some build, and so may be replaced by another."""
    return path.is_file() and b"graphpass_kernel_library_" in path.read_bytes()


def _compile(compiler: Compiler, arch: Arch, folder: str) -> Path:
    flags = [*compiler.baseline_flags, *_FLAGS]
    # The entry point has to run on any CPU, to find out whether the kernels can.
    units = [[*flags, "-c", "entry.c"], [*flags, *arch.flags, "-c", "kernels.c"]]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda arguments: compiler.run(arguments, folder), units))
    link = ["-shared", "entry.o", "kernels.o", "-o", "kernels.so", "-lm"]
    compiler.run([*compiler.baseline_flags, *link], folder)
    return Path(folder, "kernels.so")
