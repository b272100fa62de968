"""Optimizing a small model without the check, and running it in this process."""

from __future__ import annotations

import ctypes
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

import graphpass
from graphpass.backends.cpu.toolchain import find_compiler
from graphpass.runtime.setup import Feed
from graphpass.runtime.timing import Timing, time_interleaved

MAX_ERROR = 1e-4
"""An output may differ from the original's by this share of its largest value."""
_MIN_ROUNDS = 5


@dataclass(frozen=True)
class Form:
    """One way to run a model."""

    model: Path | bytes
    library: Path | None = None

    def open(self, threads: int) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        # Idle workers that spin would steal time from the session that is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if self.library:
            options.register_custom_ops_library(str(self.library))
        return ort.InferenceSession(self.model, options, providers=["CPUExecutionProvider"])

    def variants_run(self) -> list[str]:
        """Return those since the last call. It takes `trace_variants`, and an open session."""
        if self.library is None:
            return []
        take = ctypes.CDLL(str(self.library)).graphpass_take_trace
        take.restype = ctypes.c_char_p
        return sorted({name.decode() for name in iter(take, None)})


def trace_variants() -> None:
    """Build libraries that record which variants run, for a few nanoseconds each time."""
    os.environ["CC"] = shlex.join([*find_compiler().command, "-DGP_TRACING"])


def optimized(
    model: onnx.ModelProto, output: Path, options: Mapping[str, Mapping[str, Any]] | None = None
) -> Form:
    """Each call needs an output of its own, since a process loads a library once for each path."""
    result = graphpass.optimize(model, output, options=options, check=False)
    return Form(result.output, result.library)


def error_of(results: Sequence[Any], expected: Sequence[Any]) -> float:
    """Return the largest difference as a share of its output's largest value, or Inf."""
    errors = []
    for result, reference in zip(results, expected, strict=True):
        if result.shape != reference.shape or not np.isfinite(result).all():
            return np.inf
        errors.append(
            np.abs(result - reference).max(initial=0) / np.abs(reference).max(initial=1e-30)
        )
    return float(max(errors))


def time_sessions(
    sessions: Sequence[ort.InferenceSession], feed: Feed, seconds: float
) -> list[Timing]:
    calls = [partial(session.run, None, feed) for session in sessions]
    return time_interleaved(calls, seconds, _MIN_ROUNDS)
