"""onnxruntime itself, in the calling process."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort

from graphpass.errors import InputError, LoadError, RunError
from graphpass.runtime.bounds import Bounds, bounded
from graphpass.runtime.profiles import Event, Workload, by_op_type, by_workload
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.runtime.timing import Timing, time_interleaved

InferenceSession: TypeAlias = ort.InferenceSession
SessionOptions: TypeAlias = ort.SessionOptions

_FATAL_ONLY = 4
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_NO_CUDA = (
    "onnxruntime did not start its CUDA provider. It needs an NVIDIA GPU with its driver, and: "
    "pip uninstall onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'"
)


def user_session(
    model: Path, library: Path | None, options: SessionOptions | None
) -> InferenceSession:
    """A CPU session with the caller's options, or onnxruntime's defaults."""
    return _open(str(model), [library] if library else [], options or ort.SessionOptions(), [_CPU])


class Engine:
    """Quiet sessions, known by number. Its methods are what the worker process serves."""

    def __init__(self) -> None:
        self._sessions: dict[int, InferenceSession] = {}

    def open(self, number: int, setup: SessionSetup) -> None:
        self._sessions[number] = _start(setup, _options(setup))

    def close(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._sessions.pop(number, None)

    def run(self, number: int, feed: Feed, bounds: Bounds | None = None) -> dict[str, Any]:
        session = self._sessions[number]
        names = [output.name for output in session.get_outputs()]
        options = ort.RunOptions()
        with bounded(bounds, stop=lambda: setattr(options, "terminate", True)):
            results = _run(session, feed, options)
        return dict(zip(names, map(_dense, results), strict=True))

    def time(
        self, numbers: Sequence[int], feed: Feed, seconds: float, min_rounds: int
    ) -> list[Timing]:
        sessions = [self._sessions[number] for number in numbers]
        calls = [lambda session=session: _run(session, feed) for session in sessions]
        return time_interleaved(calls, seconds, min_rounds)

    def profile(self, setup: SessionSetup, feed: Feed, runs: int) -> dict[str, tuple[int, float]]:
        return by_op_type(_profiled(setup, feed, runs), runs)

    def workloads(self, setup: SessionSetup, feed: Feed, runs: int) -> dict[Workload, float]:
        return by_workload(_profiled(setup, feed, runs), runs)


def _profiled(setup: SessionSetup, feed: Feed, runs: int) -> list[Event]:
    with tempfile.TemporaryDirectory(prefix="graphpass-") as folder:
        options = _options(setup)
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = _start(setup, options)
        for _ in range(runs):
            _run(session, feed)
        events: list[Event] = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
    return events


def _options(setup: SessionSetup) -> SessionOptions:
    options = ort.SessionOptions()
    levels = ort.GraphOptimizationLevel
    options.graph_optimization_level = (
        levels.ORT_ENABLE_ALL if setup.optimized else levels.ORT_DISABLE_ALL
    )
    options.intra_op_num_threads = setup.threads
    options.log_severity_level = _FATAL_ONLY
    # Idle workers that spin would steal time from the session that is measured next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _start(setup: SessionSetup, options: SessionOptions) -> InferenceSession:
    model = setup.model if isinstance(setup.model, bytes) else str(setup.model)
    if setup.provider == "cpu":
        return _open(model, setup.libraries, options, [_CPU])
    if _CUDA not in ort.get_available_providers():
        raise InputError(_NO_CUDA)
    ort.preload_dlls()  # finds the CUDA and cuDNN libraries that pip installed
    cuda = (_CUDA, {"use_tf32": str(int(setup.tf32))})
    try:
        session = _open(model, setup.libraries, options, [cuda, _CPU])
    except RunError as error:
        if "CUDA failure" in str(error):
            raise InputError(f"{_NO_CUDA} ({error})") from error
        raise
    # Where the provider fails to load, onnxruntime only warns, and runs on the CPU.
    if _CUDA not in session.get_providers():
        raise InputError(_NO_CUDA)
    return session


def _open(
    model: str | bytes, libraries: Sequence[Path], options: SessionOptions, providers: list[Any]
) -> InferenceSession:
    for library in libraries:
        try:
            options.register_custom_ops_library(str(library.absolute()))
        except Exception as error:  # The machine is at fault, so this must not read as a mismatch.
            raise InputError(
                f"onnxruntime cannot load the library {library.name}: {_brief(error)}. "
                "It has to be built for this system, in a folder that is not mounted noexec"
            ) from error
    try:
        return ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
    except Exception as error:  # onnxruntime's errors share no narrower base class.
        raise LoadError(_brief(error)) from error


def _run(session: InferenceSession, feed: Feed, options: Any = None) -> list[Any]:
    try:
        results: list[Any] = session.run(None, feed, options)
    except Exception as error:  # onnxruntime's errors share no narrower base class
        raise RunError(_brief(error)) from error
    return results


def _dense(result: Any) -> Any:
    """A sparse result as an array, which can leave this process. Other results stay."""
    if not hasattr(result, "dense_shape"):
        return result
    values = result.values()
    dense = np.zeros(result.dense_shape(), values.dtype)
    indices = result.get_coo_data().indices()
    if indices.size == values.size:
        dense.flat[indices.ravel()] = values
    else:
        dense[tuple(indices.reshape(values.size, -1).T)] = values
    return dense


def _brief(error: Exception) -> str:
    """The message on one line, without its error code and its place in onnxruntime's source."""
    message = " ".join(str(error).split())
    if message.startswith("[ONNXRuntimeError]"):
        message = message.split(" : ", 3)[-1]
    message = re.sub(r"/\S+\.(?:h|cc):\d+ .*?\)(?: const)? (?:\[with .*?\] )?", "", message)
    message = message.replace("Non-zero status code returned while running", "in the")
    message = message.replace(" Status Message:", ":")
    return message if len(message) <= 400 else f"{message[:150]} ... {message[-245:]}"
