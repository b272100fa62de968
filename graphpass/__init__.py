"""An ONNX optimizer that generates fused CPU kernels and checks its own results.

The names here are the public interface. Everything in the submodules may change.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphpass.api.bench import Benchmark, bench
    from graphpass.api.check import check, save_golden
    from graphpass.api.dump import Stage, dump
    from graphpass.api.executor import Call, Executor
    from graphpass.api.grad import GradResult, grad
    from graphpass.api.optimize import OptimizeResult, optimize
    from graphpass.api.plugins import Pass, PassContext
    from graphpass.api.session import session
    from graphpass.errors import GraphpassError, InputError, InternalError
    from graphpass.verify.report import CheckReport, MismatchError, Verdict

__version__ = "0.1.0"

__all__ = [
    "Benchmark",
    "Call",
    "CheckReport",
    "Executor",
    "GradResult",
    "GraphpassError",
    "InputError",
    "InternalError",
    "MismatchError",
    "OptimizeResult",
    "Pass",
    "PassContext",
    "Stage",
    "Verdict",
    "bench",
    "check",
    "dump",
    "grad",
    "optimize",
    "save_golden",
    "session",
]

# Importing onnx and onnxruntime takes a second, which `graphpass --help` must not.
_HOMES = {
    "api.bench": ("Benchmark", "bench"),
    "api.check": ("check", "save_golden"),
    "api.dump": ("Stage", "dump"),
    "api.executor": ("Call", "Executor"),
    "api.grad": ("GradResult", "grad"),
    "api.optimize": ("OptimizeResult", "optimize"),
    "api.session": ("session",),
    "errors": ("GraphpassError", "InputError", "InternalError"),
    "api.plugins": ("Pass", "PassContext"),
    "verify.report": ("CheckReport", "MismatchError", "Verdict"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"graphpass.{module}"), name)
        raise AttributeError(f"module 'graphpass' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
