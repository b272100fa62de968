"""A library is the generated C, linked with the hand-written C of the families that it uses."""

from __future__ import annotations

import functools
import hashlib
import posixpath
import re
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from graphpass.backends.cpu.descriptions import c_features, product_units
from graphpass.backends.cpu.emit import emit_library, needs_of
from graphpass.backends.cpu.families.table import FAMILIES
from graphpass.backends.cpu.isa import Arch
from graphpass.backends.cpu.toolchain import Compiler, build_folder, cross_compiler, find_compiler
from graphpass.graph.walk import reachable
from graphpass.kernels.loop import Kernel
from graphpass.libraries import cache
from graphpass.libraries.manifest import Manifest
from graphpass.libraries.platforms import Platform
from graphpass.libraries.seal import sealed

_CSRC = Path(__file__).parent / "csrc"
_COMMON_SOURCES = ("ort/compute.c", "loops/plan.c", "loops/sweep.c")
_INCLUDE = re.compile(r'#\s*include\s*"([^"]+)"')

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
    files = dict(c_files(_CSRC))
    for device in devices:
        files |= {f"{device.name}/{name}": data for name, data in c_files(device.csrc).items()}
    with build_folder() as folder:
        build = _Build(compiler, folder, files)
        shutil.copyfile(build.library(units, ["-lm", "-ldl"] if devices else ["-lm"]), path)
    cache.trim()
    return [arch.name for arch in arches]


@functools.cache
def c_files(folder: Path) -> Mapping[str, bytes]:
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
        self._setting = _digest(repr((compiler, sorted(compiler.macros().splitlines()), _FLAGS)))

    def library(self, units: Sequence[_Unit], linked: Sequence[str]) -> Path:
        keys = {unit: self._key(unit) for unit in units}
        objects = {unit: self._folder / f"{_digest(repr(unit))[:16]}.o" for unit in units}
        key = _digest(repr([*keys.values(), *linked]))
        library = self._folder / f"{_digest(repr(units))[:16]}{self._compiler.suffix}"
        if cache.restore(key, library):
            return library
        missing = [unit for unit in units if not cache.restore(keys[unit], objects[unit])]
        for file in self._included(missing):
            (self._folder / file).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / file).write_bytes(self._files[file])
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda unit: self._compile(unit, objects[unit], keys[unit]), missing))
        self._compiler.make(library, ["-shared", *(o.name for o in objects.values()), *linked])
        library.write_bytes(sealed(library.read_bytes()))
        cache.store(key, library)
        return library

    def _compile(self, unit: _Unit, path: Path, key: str) -> None:
        (source := path.with_suffix(".c")).write_text(unit.source)
        self._compiler.make(path, [*_FLAGS, *unit.flags, "-c", source.name])
        cache.store(key, path)

    def _key(self, unit: _Unit) -> str:
        included = [(file, _scan(self._files[file])[0]) for file in sorted(self._included([unit]))]
        return _digest(repr((self._setting, unit, included)))

    def _included(self, units: Sequence[_Unit]) -> list[str]:
        """Return the files that the units may include, whatever the conditions around that."""

        def named_in(file: str) -> list[str]:
            names, folder = _scan(self._files[file])[1], posixpath.dirname(file)
            beside = (posixpath.normpath(posixpath.join(folder, name)) for name in names)
            return [path for path in (*names, *beside) if path in self._files]

        names = (name for unit in units for name in _INCLUDE.findall(unit.source))
        return reachable((name for name in names if name in self._files), named_in)


@functools.cache
def _scan(data: bytes) -> tuple[str, list[str]]:
    """Return a file's hash, and the names that it includes."""
    return _digest(text := data.decode()), _INCLUDE.findall(text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
