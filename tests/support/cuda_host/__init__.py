"""Runs CUDA kernels without a GPU: their source is compiled for the host, behind a stand-in driver.

With GRAPHPASS_TEST_GPU=1, the same tests use NVRTC and the real driver.
"""

import ctypes
import functools
import hashlib
import os
import re
import tempfile
from pathlib import Path

from bridge import Bridge

from graphpass.backends.cpu.toolchain import find_compiler
from graphpass.backends.cuda import nvrtc

HERE = Path(__file__).parent
ON_GPU = bool(os.environ.get("GRAPHPASS_TEST_GPU"))
_FLAGS = ["-shared", "-fPIC", f"-I{HERE}", f"-I{nvrtc.CSRC / 'device'}"]
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def driver():
    """Once it is loaded, whoever asks for libcuda.so.1 gets it."""
    path = Path(_FOLDER.name, "libcuda.so.1")
    sources = [str(HERE / name) for name in ("driver.c", "threads.c")]
    flags = ["-O2", "-fno-sanitize=all", "-Wl,-soname,libcuda.so.1"]
    find_compiler().make(path, [*_FLAGS, *flags, *sources, "-ldl", "-lpthread"])
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


@functools.cache
def bridge():
    if not ON_GPU:
        driver()
    return Bridge(Path(_FOLDER.name))


def compile_all(sources, architectures):
    """Stands in for NVRTC. Only the last image suits the driver, so that all have to be tried."""
    text = "\n".join(['#include "device.h"', *sources, *map(_entries, sources)])
    path = Path(_FOLDER.name, f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.so")
    if not path.exists():
        path.with_suffix(".cc").write_text(text)
        flags = ["-std=c++17", "-fno-exceptions", "-fno-strict-aliasing", "-ffp-contract=off"]
        checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        find_compiler().make(path, [*_FLAGS, *flags, *checks, f"{path.stem}.cc", "-lm"])
    return [[name.encode() for name in architectures[:-1]] + [bytes(path)] for _ in sources]


def _entries(source):
    family, kernel = re.search(r"GP_(\w+)_ENTRIES\((\w+)\)", source).groups()
    reduces = family == "ROWS"
    variants = ["vector", "scalar", "wide", *["long"] * reduces]
    return "\n".join(f"HOST_ENTRY({kernel}, {name}, {int(reduces)})" for name in variants)


def install(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(nvrtc, "compile_all", compile_all)
