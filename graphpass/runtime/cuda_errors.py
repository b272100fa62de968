"""The CUDA provider's failures are those of the machine, of the model, or of the process.

Only a failure of the model may read as a mismatch.
"""

from __future__ import annotations

import ctypes
import re

from graphpass.errors import DeviceFaultError, GraphpassError, InputError

_INSTALL = "pip install 'onnxruntime-gpu[cuda,cudnn]'"
_OLDEST_DRIVERS = {"12": 525, "13": 580}
"""The oldest driver for each major version of CUDA."""

_OUT_OF_MEMORY = (
    r"CUDA failure 2:|Failed to allocate memory|Available memory of|STATUS_ALLOC\w*_FAILED"
    r"|ERROR_DEVICE_ALLOCATION_FAILED"
)
_MACHINE_FAULTS = {
    _OUT_OF_MEMORY: "the GPU is out of memory. Free some, or use smaller inputs or --device",
    r"cuDNN is (un|not )available": f"cuDNN is missing. Get it with: {_INSTALL}",
    r"cuFFT is (un|not )available": f"cuFFT is missing. Get it with: {_INSTALL}",
    r"CUDA failure (34|35|803|804):": "NVIDIA's driver does not suit this CUDA. It needs {driver}",
    r"CUDA failure 100:": "the driver finds no GPU. See nvidia-smi, and CUDA_VISIBLE_DEVICES",
    r"CUDA failure 101:|Invalid device ID": "there is no such GPU. --device counts them from 0",
    r"CUDA failure 46:": "the GPU is busy, or reserved for another process. Use another --device",
    r"CUDA failure (200|209|218|222):.*kernel of graphpass": (
        "the kernel library has no code for this GPU and driver. Build it with their --arch"
    ),
    r"CUDA failure (209|222):": "this build of onnxruntime has no code for this GPU and driver",
}
_ANY_FAILURE = r"\b(CUDA|CUBLAS|CUDNN|CUDNN_FE|CURAND|CUFFT) failure|CUDA error"


def classify(message: str, cuda_version: str) -> GraphpassError | None:
    """Return the error for a message of a CUDA session, or None if the GPU has no part in it."""
    brief = re.sub(r" ; GPU=.*", "", message)  # The rest names the host and a source file.
    for pattern, cause in _MACHINE_FAULTS.items():
        if re.search(pattern, message):
            return InputError(f"{cause.format(driver=_needed_driver(cuda_version))} ({brief})")
    # After an illegal access, every library fails, and each reports it with a code of its own.
    return DeviceFaultError(brief) if re.search(_ANY_FAILURE, message) else None


def not_installed() -> InputError:
    swap = f"pip uninstall onnxruntime && {_INSTALL}"
    problem = f"this onnxruntime has no CUDA provider. Swap it for one that has: {swap}"
    return InputError(problem + _about_the_driver(max(_OLDEST_DRIVERS)))


def not_started(log: str, cuda_version: str) -> InputError:
    """`log` is what onnxruntime printed while it tried to load the provider."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", log).strip()
    reasons = re.findall(r"Failed to load library .* with error: (.*)", plain) or plain.splitlines()
    reason = reasons[0] if reasons else "it gave no reason"
    way_out = "" if "libcuda.so" in reason else f". Its libraries come with: {_INSTALL}"
    problem = f"onnxruntime did not start its CUDA provider ({reason}){way_out}"
    return InputError(problem + _about_the_driver(cuda_version))


def _about_the_driver(cuda_version: str) -> str:
    state = (
        "It also needs" if _has_driver() else "NVIDIA's driver was not found. It needs a GPU with"
    )
    return f"\n{state} {_needed_driver(cuda_version)}"


def _needed_driver(cuda_version: str) -> str:
    major = cuda_version.partition(".")[0]
    if major not in _OLDEST_DRIVERS:
        return f"a driver for CUDA {cuda_version}"
    return f"driver {_OLDEST_DRIVERS[major]} or later, for CUDA {major}"


def _has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if hasattr(ctypes, "WinDLL") else "libcuda.so.1")
    except OSError:
        return False
    return True
