"""NVRTC compiles kernels for any kind of GPU, and needs neither one nor a CUDA toolkit."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphpass.backends.cpu.build import c_files
from graphpass.backends.cpu.toolchain import build_folder
from graphpass.errors import InputError, InternalError
from graphpass.libraries import cache

CSRC = Path(__file__).parent / "csrc"

_OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    # A Mul and an Add round twice in onnxruntime, and a Floor or an Equal after them can tell.
    "--fmad=false",
    "--no-cache",  # Its own cache would start the driver in this process.
    "--ptxas-options=--verbose",
)


@dataclass(frozen=True)
class Image:
    code: bytes
    log: str
    """The log has the registers and the spills of each entry point."""


def compile_all(sources: Sequence[str], architectures: Sequence[str]) -> list[list[bytes]]:
    """Return each source's code for each architecture. One named `compute_NN` gives PTX."""
    setting = repr((_call("nvrtcVersion"), _OPTIONS, c_files(CSRC / "device")))
    with build_folder() as folder, ThreadPoolExecutor() as pool:

        def cached(source: str, architecture: str) -> bytes:
            key = hashlib.sha256(f"{setting}{architecture}{source}".encode()).hexdigest()
            if not cache.restore(key, path := folder / key):
                path.write_bytes(compile_one(source, architecture).code)
                cache.store(key, path)
            return path.read_bytes()

        jobs = [[pool.submit(cached, source, name) for name in architectures] for source in sources]
        return [[job.result() for job in of_source] for of_source in jobs]


def compile_one(source: str, architecture: str) -> Image:
    files = c_files(CSRC / "device")
    names, headers = [name.encode() for name in files], list(files.values())
    options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={architecture}")]
    (program,) = _call(
        "nvrtcCreateProgram", source.encode(), b"kernel.cu", len(names), headers, names
    )
    try:
        (failure,) = _nvrtc().nvrtcCompileProgram(program, len(options), options)
        log = _result(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failure:
            raise InternalError(f"NVRTC refused a kernel for {architecture}: {log}")
        return Image(_result(program, "CUBIN" if architecture.startswith("sm_") else "PTX"), log)
    finally:
        _call("nvrtcDestroyProgram", program)


def known_architectures() -> list[str]:
    (numbers,) = _call("nvrtcGetSupportedArchs")
    return [f"sm_{number}" for number in numbers]


def _result(program: object, kind: str) -> bytes:
    (size,) = _call(f"nvrtcGet{kind}Size", program)
    data = bytearray(size)
    _call(f"nvrtcGet{kind}", program, data)
    return bytes(data)


def _call(name: str, *arguments: object) -> list[Any]:
    failure, *results = getattr(_nvrtc(), name)(*arguments)
    if failure:
        raise InternalError(f"{name} failed with {failure!r}")
    return list(results)


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The first call loads the library.
    except (ImportError, RuntimeError) as error:
        raise InputError(
            "the target cuda needs NVRTC to compile its kernels. "
            "Install it with graphpass's extra: pip install 'graphpass[cuda]'"
        ) from error
    return nvrtc
