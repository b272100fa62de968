"""An ONNX optimizer that generates fused CPU kernels and checks its own results.

The names here are the public interface. Everything in the submodules may change.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphpass.api.commands import (
        bench,
        check,
        dump,
        grad,
        optimize,
        optimize_folder,
        save_golden,
    )
    from graphpass.api.executor import Call, Executor
    from graphpass.api.plugins import Pass, PassContext
    from graphpass.api.session import session, session_options
    from graphpass.driver.bench import Benchmark
    from graphpass.driver.dump import Stage
    from graphpass.driver.grad import GradResult
    from graphpass.driver.optimize import OptimizeResult
    from graphpass.driver.optimize_folder import FolderResult
    from graphpass.errors import GraphpassError, InputError, InternalError
    from graphpass.verify.report import CheckReport, MismatchError, Verdict

__version__ = "0.2.0"

__all__ = [
    "Benchmark",
    "Call",
    "CheckReport",
    "Executor",
    "FolderResult",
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
    "optimize_folder",
    "save_golden",
    "session",
    "session_options",
]

# Importing onnx and onnxruntime takes a second, which `graphpass --help` must not.
_HOMES = {
    "api.commands": (
        "bench",
        "check",
        "dump",
        "grad",
        "optimize",
        "optimize_folder",
        "save_golden",
    ),
    "api.executor": ("Call", "Executor"),
    "api.plugins": ("Pass", "PassContext"),
    "api.session": ("session", "session_options"),
    "driver.optimize_folder": ("FolderResult",),
    "driver.bench": ("Benchmark",),
    "driver.dump": ("Stage",),
    "driver.grad": ("GradResult",),
    "driver.optimize": ("OptimizeResult",),
    "errors": ("GraphpassError", "InputError", "InternalError"),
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
