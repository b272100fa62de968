"""The systems that a library can be built for, and what it is called on each."""

from __future__ import annotations

import platform
import sys
from dataclasses import dataclass
from pathlib import Path

FOLDER_STEM = "kernels"
"""A folder of models has one library, which has this name."""


@dataclass(frozen=True)
class Platform:
    name: str
    zig_target: str
    """The target names the oldest system or libc on which the library loads."""
    suffix: str

    @property
    def is_x64(self) -> bool:
        return self.name.endswith("-x64")


PLATFORMS = {
    each.name: each
    for each in (
        Platform("linux-x64", "x86_64-linux-gnu.2.17", ".so"),
        Platform("linux-arm64", "aarch64-linux-gnu.2.17", ".so"),
        Platform("linux-musl-x64", "x86_64-linux-musl", ".so"),
        Platform("macos-arm64", "aarch64-macos.11.0", ".dylib"),
        Platform("macos-x64", "x86_64-macos.10.15", ".dylib"),
        Platform("windows-x64", "x86_64-windows-gnu", ".dll"),
    )
}
LIBRARY_SUFFIXES = frozenset(each.suffix for each in PLATFORMS.values())


def host_platform() -> Platform | None:
    system = {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)
    if system == "linux" and platform.libc_ver()[0] != "glibc":
        system = "linux-musl"
    processor = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64", "arm64": "arm64"}
    return PLATFORMS.get(f"{system}-{processor.get(platform.machine().lower())}")


def native_suffix() -> str:
    return ".dll" if sys.platform == "win32" else ".so"


def library_path(model: Path, system: Platform | None = None) -> Path:
    """Without a platform, name the library that is built for the machine at hand."""
    return model.with_suffix(
        native_suffix() if system is None else f".{system.name}{system.suffix}"
    )


def library_paths(model: Path) -> list[Path]:
    """Return every name that a library of this model can have."""
    natives = (model.with_suffix(suffix) for suffix in (".so", ".dll"))
    return [*natives, *(library_path(model, system) for system in PLATFORMS.values())]


def folder_stem(folder: Path) -> Path:
    """Return what stands in for a model, where a library is named after one."""
    return folder / f"{FOLDER_STEM}.onnx"
