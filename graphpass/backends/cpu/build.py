"""A library is the generated C, linked with the hand-written C of the families that it uses."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from graphpass.backends.cpu.emit import emit_library
from graphpass.backends.cpu.families.table import FAMILIES
from graphpass.backends.cpu.toolchain import (
    ARCHES,
    Arch,
    Compiler,
    best_arch,
    build_folder,
    cross_compiler,
    find_compiler,
)
from graphpass.kernels.loop import Kernel
from graphpass.libraries import cache
from graphpass.libraries.manifest import Manifest
from graphpass.libraries.platforms import Platform
from graphpass.libraries.seal import sealed

_CSRC = Path(__file__).parent / "csrc"
_COMMON_SOURCES = ("ort/compute.c", "loops/plan.c", "loops/sweep.c")

_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-fPIC",
    "-fvisibility=hidden",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    # A Mul and an Add round twice in onnxruntime, and a Floor or an Equal after them can tell.
    "-ffp-contract=off",
    "-Werror=implicit-function-declaration",
    "-Wno-psabi",
    "-g0",
    "-I.",
)


@dataclass(frozen=True)
class DeviceOps:
    """The same ops for another provider, which go into the library beside the CPU's."""

    name: str
    """It is their GP_ARCH, and the folder under which their C includes the files of `csrc`."""
    csrc: Path
    sources: tuple[str, ...]
    """Each is the text of a unit. One of them defines their `gp_library`."""


def build_library(
    ops: Mapping[str, Kernel],
    path: Path,
    arches: Iterable[Arch] = (),
    devices: Sequence[DeviceOps] = (),
    system: Platform | None = None,
    domains: Sequence[str] = (),
) -> list[Arch]:
    """Write the library, by default for this machine, or raise `CompilerError`."""
    compiler = find_compiler() if system is None else cross_compiler(system)
    macros = compiler.host_macros() if system is None else compiler.macros()
    wanted = set(arches) or {best_arch(macros)}
    chosen = [arch for arch in ARCHES.values() if arch in wanted]
    entry = [
        f"#define GP_ARCHES(X) {' '.join(f'X({arch.name})' for arch in chosen)}",
        f"#define GP_DEVICES(X) {' '.join(f'X({device.name})' for device in devices)}",
        '#include "ort/entry.c"',
        Manifest(list(domains), ["cpu", *(device.name for device in devices)]).in_c() + "\n",
    ]
    sources = [*(f'#include "{name}"\n' for name in sources_for(ops.values())), emit_library(ops)]
    units = [
        # The entry point has to run on any CPU, to find out which kernels can.
        _Unit("\n".join(entry), ()),
        *(_Unit(source, tuple(arch.flags)) for arch in chosen for source in sources),
        *(_Unit(source, (f"-DGP_ARCH={d.name}",)) for d in devices for source in d.sources),
    ]
    files = c_files(_CSRC)
    for device in devices:
        files |= {f"{device.name}/{name}": data for name, data in c_files(device.csrc).items()}
    with build_folder() as folder:
        build = _Build(compiler, macros, folder, files)
        shutil.copyfile(build.library(units, ["-lm", "-ldl"] if devices else ["-lm"]), path)
    cache.trim()
    return chosen


def c_files(folder: Path) -> dict[str, bytes]:
    paths = sorted(folder.rglob("*.[ch]"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def sources_for(kernels: Iterable[Kernel]) -> list[str]:
    """Return the files of `csrc` that are compiled for each instruction set."""
    families = (FAMILIES[kernel.family] for kernel in kernels)
    return sorted({*_COMMON_SOURCES, *(name for family in families for name in family.sources)})


@dataclass(frozen=True)
class _Unit:
    source: str
    flags: tuple[str, ...]


class _Build:
    """A build compiles in a folder of its own, and takes what it can from the cache."""

    def __init__(
        self, compiler: Compiler, macros: str, folder: Path, files: Mapping[str, bytes]
    ) -> None:
        self._compiler, self._folder = compiler, folder
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        self._setting = repr((sorted(files.items()), compiler, sorted(macros.splitlines()), _FLAGS))

    def library(self, units: Sequence[_Unit], linked: Sequence[str]) -> Path:
        def link(name: str) -> list[str]:
            with ThreadPoolExecutor() as pool:
                objects = [path.name for path in pool.map(self._object, units)]
            return ["-shared", *objects, *linked]

        return self._cached(units, self._compiler.suffix, link)

    def _object(self, unit: _Unit) -> Path:
        def compile_(name: str) -> list[str]:
            source = (self._folder / name).with_suffix(".c")
            source.write_text(unit.source)
            return [*_FLAGS, *unit.flags, "-c", source.name]

        return self._cached(unit, ".o", compile_)

    def _cached(self, subject: object, suffix: str, prepare: Callable[[str], list[str]]) -> Path:
        """`prepare` takes the name of the file to make, and gives the compiler's arguments."""
        key = hashlib.sha256(f"{self._setting}{subject!r}".encode()).hexdigest()
        path = self._folder / f"{hashlib.sha256(repr(subject).encode()).hexdigest()[:16]}{suffix}"
        if (cached := cache.lookup(key)) is not None:
            path.write_bytes(cached)
        else:
            self._compiler.make(path, prepare(path.name))
            if suffix != ".o":
                path.write_bytes(sealed(path.read_bytes()))
            cache.store(key, path)
        return path
