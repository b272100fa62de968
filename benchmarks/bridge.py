"""Runs a library's CUDA kernels from onnxruntime's CPU provider. bridge.c says how."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

import graphpass.backends.cpu
from graphpass.backends.cpu.toolchain import find_compiler


class Bridge:
    """It takes whichever `libcuda.so.1` the process finds, or has loaded already."""

    def __init__(self, folder: Path, device: int = 0) -> None:
        self._path = folder.absolute() / "bridge.so"
        headers = Path(graphpass.backends.cpu.__file__).with_name("csrc")
        source = Path(__file__).absolute().with_suffix(".c")
        flags = ["-std=gnu11", "-O2", "-shared", "-fPIC", f"-I{headers}"]
        find_compiler().make(self._path, [*flags, str(source), "-ldl"])
        self._c = ctypes.CDLL(str(self._path))
        self._c.bridge_start.restype = self._c.bridge_replay.restype = ctypes.c_bool
        if not self._c.bridge_start(device):
            raise RuntimeError(f"NVIDIA's driver is missing, or finds no GPU {device}")

    @property
    def stream(self) -> int:
        return ctypes.c_void_p.in_dll(self._c, "bridge_stream").value or 0

    def to(self, library: Path) -> Path:
        """Return what the next session has to register in place of the library."""
        entry = ctypes.cast(ctypes.CDLL(str(library.absolute())).RegisterCustomOps, ctypes.c_void_p)
        ctypes.c_void_p.in_dll(self._c, "bridge_register").value = entry.value
        return self._path

    @contextlib.contextmanager
    def switched_on(self, name: str) -> Iterator[None]:
        """The switches are `records`, `misaligns` and `in_place`."""
        switch = ctypes.c_bool.in_dll(self._c, f"bridge_{name}")
        switch.value = True
        try:
            yield
        finally:
            switch.value = False

    @property
    def recorded(self) -> int:
        return int(self._c.bridge_recorded())

    def replay(self, calls: range, times: int) -> None:
        if not self._c.bridge_replay(calls.start, calls.stop, times):
            raise RuntimeError("a launch failed")

    def forget(self) -> None:
        self._c.bridge_forget()
