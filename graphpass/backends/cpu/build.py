"""A library is the generated C, linked with the hand-written C of the families that it uses."""

from __future__ import annotations

import hashlib
import posixpath
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from graphpass.backends.cpu.descriptions import c_features, product_units
from graphpass.backends.cpu.emit import emit_library, needs_of
from graphpass.backends.cpu.families.table import FAMILIES
from graphpass.backends.cpu.isa import Arch
from graphpass.backends.cpu.toolchain import Compiler, build_folder, cross_compiler, find_compiler
from graphpass.kernels.loop import Kernel
from graphpass.libraries import cache
from graphpass.libraries.manifest import Manifest
from graphpass.libraries.platforms import Platform
from graphpass.libraries.seal import sealed

_CSRC = Path(__file__).parent / "csrc"
_COMMON_SOURCES = ("ort/compute.c", "loops/plan.c", "loops/sweep.c")
_INCLUDE = re.compile(rb'#\s*include\s*"([^"]+)"')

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
    """Their GP_ARCH, and the folder under which their C includes the files of `csrc`."""
    csrc: Path
    sources: tuple[str, ...]
    """The text of each unit. One of them defines their `gp_library`."""


def build_library(
    ops: Mapping[str, Kernel],
    path: Path,
    arches: Sequence[Arch],
    devices: Sequence[DeviceOps] = (),
    system: Platform | None = None,
    domains: Sequence[str] = (),
) -> list[str]:
    """Write the library and name its instruction sets, which come with the fastest first."""
    compiler = find_compiler() if system is None else cross_compiler(system)
    listed = (f"X({arch.name}, {c_features(arch.features)})" for arch in arches)
    entry = f"#define GP_ARCHES(X) {' '.join(listed)}\n"
    entry += f"#define GP_DEVICES(X) {' '.join(f'X({device.name})' for device in devices)}\n"
    manifest = Manifest(list(domains), ["cpu", *(device.name for device in devices)])
    *units, generated = (_Unit(text, tuple(a.flags)) for a in arches for text in _sources(ops, a))
    units += [
        # The manifest joins a generated unit, so that all the others serve every model.
        _Unit(f"{generated.source}{manifest.in_c()}\n", generated.flags),
        # The entry point has to run on any CPU, to find out which kernels can.
        _Unit(f'{entry}#include "ort/entry.c"\n', ()),
        *(_Unit(source, (f"-DGP_ARCH={d.name}",)) for d in devices for source in d.sources),
    ]
    files = c_files(_CSRC)
    for device in devices:
        files |= {f"{device.name}/{name}": data for name, data in c_files(device.csrc).items()}
    with build_folder() as folder:
        build = _Build(compiler, folder, files)
        shutil.copyfile(build.library(units, ["-lm", "-ldl"] if devices else ["-lm"]), path)
    cache.trim()
    return [arch.name for arch in arches]


def c_files(folder: Path) -> dict[str, bytes]:
    paths = sorted(folder.rglob("*.[ch]"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _sources(ops: Mapping[str, Kernel], arch: Arch) -> list[str]:
    """Return the text of each unit for one instruction set, with the kernels that it can run."""
    own = {name: kernel for name, kernel in ops.items() if arch.may_meet(needs_of(kernel))}
    names = {name for kernel in own.values() for name in FAMILIES[kernel.family].sources}
    anchors = (kernel.anchor for kernel in own.values() if kernel.anchor is not None)
    names.update(name for anchor in anchors for name in product_units(anchor.parameters()))
    written = (f'#include "{name}"\n' for name in sorted(names.union(_COMMON_SOURCES)))
    return [*written, emit_library(own, arch)]


@dataclass(frozen=True)
class _Unit:
    source: str
    flags: tuple[str, ...]


class _Build:
    """A build compiles in a folder of its own, and takes what it can from the cache."""

    def __init__(self, compiler: Compiler, folder: Path, files: Mapping[str, bytes]) -> None:
        self._compiler, self._folder, self._files = compiler, folder, files
        # The macros tell the compiler's version and target.
        self._setting = repr((compiler, sorted(compiler.macros().splitlines()), _FLAGS))

    def library(self, units: Sequence[_Unit], linked: Sequence[str]) -> Path:
        def link(name: str) -> list[str]:
            for file, data in self._included(units).items():
                (self._folder / file).parent.mkdir(parents=True, exist_ok=True)
                (self._folder / file).write_bytes(data)
            with ThreadPoolExecutor() as pool:
                objects = [path.name for path in pool.map(self._object, units)]
            return ["-shared", *objects, *linked]

        return self._cached(units, self._compiler.suffix, link)

    def _object(self, unit: _Unit) -> Path:
        def compile_(name: str) -> list[str]:
            source = (self._folder / name).with_suffix(".c")
            source.write_text(unit.source)
            return [*_FLAGS, *unit.flags, "-c", source.name]

        return self._cached([unit], ".o", compile_)

    def _included(self, units: Sequence[_Unit]) -> dict[str, bytes]:
        """Return the files that the units may include, whatever the conditions around that."""
        found: dict[str, bytes] = {}
        pending = [("", unit.source.encode()) for unit in units]
        while pending:
            folder, text = pending.pop()
            for name in map(bytes.decode, _INCLUDE.findall(text)):
                for path in {name, posixpath.normpath(posixpath.join(folder, name))}:
                    if path in self._files and path not in found:
                        found[path] = self._files[path]
                        pending.append((posixpath.dirname(path), found[path]))
        return found

    def _cached(
        self, units: Sequence[_Unit], suffix: str, prepare: Callable[[str], list[str]]
    ) -> Path:
        """`prepare` takes the name of the file to make, and gives the compiler's arguments."""
        recipe = self._setting, units, suffix, sorted(self._included(units).items())
        key = hashlib.sha256(repr(recipe).encode()).hexdigest()
        path = self._folder / f"{hashlib.sha256(repr(units).encode()).hexdigest()[:16]}{suffix}"
        if (cached := cache.lookup(key)) is not None:
            path.write_bytes(cached)
        else:
            self._compiler.make(path, prepare(path.name))
            if suffix != ".o":
                path.write_bytes(sealed(path.read_bytes()))
            cache.store(key, path)
        return path
