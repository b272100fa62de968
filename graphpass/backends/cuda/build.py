"""The CUDA half of a library has each kernel's code for the GPU, and the C that launches it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from graphpass.backends.cpu.build import DeviceOps
from graphpass.backends.cpu.descriptions import (
    c_list,
    c_struct,
    describe_kernel,
    describe_library,
    distinct,
)
from graphpass.backends.cuda import nvrtc
from graphpass.backends.cuda.emit import emit_kernel, lanes_of
from graphpass.kernels.loop import Kernel

_ESCAPES = [f"\\{byte:o}" for byte in range(256)]


def cuda_ops(ops: Mapping[str, Kernel], architectures: Sequence[str]) -> DeviceOps:
    """The driver is offered the architectures in their order, and takes the first that fits."""
    kernels = distinct(ops)
    compiled = nvrtc.compile_all([emit_kernel(kernel) for kernel in kernels], architectures)
    lines = ['#include "cuda/host/op.h"\n']
    for kernel, images in zip(kernels, compiled, strict=True):
        lines += _definition(kernel, images)
    lines += describe_library(ops, "GP_CUDA_OP")
    written = (f'#include "{name}"\n' for name in ("cuda/host/op.c", "loops/plan.c"))
    return DeviceOps("cuda", nvrtc.CSRC, (*written, "\n".join([*lines, ""])))


def _definition(kernel: Kernel, images: Sequence[bytes]) -> Iterator[str]:
    names = [f"{kernel.name}_image{number}" for number in range(len(images))]
    for name, image in zip(names, images, strict=True):
        text = "".join(map(_ESCAPES.__getitem__, image))
        yield f'static _Alignas(16) const char {name}[] = "{text}";'
    code = c_struct(
        name=f'"{kernel.name}"', lanes=lanes_of(kernel), images=c_list("char *const", names)
    )
    yield from describe_kernel(kernel, {"parameters": f"&(const gp_cuda_parameters){code}"})
