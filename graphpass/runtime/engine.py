"""onnxruntime itself, in the calling process."""

from __future__ import annotations

import contextlib
import ctypes
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort

from graphpass.errors import InputError, LoadError, RunError
from graphpass.runtime import cuda, cuda_errors
from graphpass.runtime.bounds import bounded
from graphpass.runtime.setup import Feed, NodesByType, SessionSetup
from graphpass.runtime.timing import Timing, time_beside_other_jobs

InferenceSession: TypeAlias = ort.InferenceSession
SessionOptions: TypeAlias = ort.SessionOptions

_FATAL_ONLY = 4
_SAVED_WEIGHTS = "session.optimized_model_external_initializers_file_name"
_CPU = "CPUExecutionProvider"


def user_session(
    model: Path, options: SessionOptions, providers: Sequence[Any]
) -> InferenceSession:
    """A session with the caller's options and providers, by default on the CPU."""
    if names_cuda(providers):
        cuda.preload()
    return _open(str(model), options, providers or [_CPU])


def why_not_runnable(library: Path) -> str | None:
    """Say why the kernels of a library cannot run here, if they cannot."""
    try:
        loaded = ctypes.CDLL(str(library.absolute()))
    except OSError as error:
        cause = str(error).removeprefix(f"{library.absolute()}: ")
        return f"does not load on this system ({cause}). --platform builds for more"
    # A library of the first release cannot say.
    if getattr(loaded, "graphpass_runs_on_this_cpu", lambda: True)():
        return None
    return "has no kernels for this CPU. --arch or --platform builds for more"


def names_cuda(providers: Sequence[Any]) -> bool:
    """A provider is a name, or a pair of a name and its options."""
    return any((p if isinstance(p, str) else p[0]) == cuda.PROVIDER for p in providers)


class Engine:
    """Quiet sessions, known by number. Its methods are what the worker process serves."""

    def __init__(self) -> None:
        self._sessions: dict[int, InferenceSession] = {}

    def open(self, number: int, setup: SessionSetup) -> None:
        self._sessions[number] = _start(setup, _options(setup))

    def close(self, number: int) -> None:
        self._sessions.pop(number, None)

    def run(
        self, number: int, feed: Feed, seconds: float | None = None, memory: int | None = None
    ) -> dict[str, Any]:
        session = self._sessions[number]
        names = [output.name for output in session.get_outputs()]
        options = ort.RunOptions()
        with bounded(seconds, memory, stop=lambda: setattr(options, "terminate", True)):
            results = _run(session, feed, options)
        return dict(zip(names, map(_dense, results), strict=True))

    def time(
        self, numbers: Sequence[int], feed: Feed, seconds: float, min_rounds: int
    ) -> list[Timing]:
        sessions = [self._sessions[number] for number in numbers]
        on_gpu = any(map(cuda.runs, sessions))
        stays = on_gpu and all(cuda.can_stay_on_device(session, feed) for session in sessions)
        with _reporting(RunError, on_gpu):
            calls = [
                cuda.call_on_device(session, feed) if stays else partial(session.run, None, feed)
                for session in sessions
            ]
            threads = max(s.get_session_options().intra_op_num_threads for s in sessions)
            timings = time_beside_other_jobs(calls, seconds, min_rounds, threads, on_gpu)
        return [replace(timing, has_host_copies=on_gpu and not stays) for timing in timings]

    def placement(self, number: int) -> tuple[NodesByType, NodesByType]:
        return cuda.placement(self._sessions[number])

    def profile(
        self, setup: SessionSetup, feeds: Sequence[Feed], saved: Path | None
    ) -> list[dict[str, Any]]:
        with tempfile.TemporaryDirectory(prefix="graphpass-") as folder:
            options = _options(setup)
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            if saved is not None:
                options.optimized_model_filepath = str(saved)
                options.add_session_config_entry(_SAVED_WEIGHTS, f"{saved.name}.data")
            session = _start(setup, options)
            for feed in feeds:
                _run(session, feed)
            events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
        return [e for e in events if e.get("cat") == "Node" and e["name"].endswith("_kernel_time")]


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
    if not setup.threads:  # Only a timing names its threads, and nothing else gains from spinning.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _start(setup: SessionSetup, options: SessionOptions) -> InferenceSession:
    model = setup.model if isinstance(setup.model, bytes) else str(setup.model)
    register_libraries(setup.libraries, options)
    if setup.provider == "cpu":
        return _open(model, options, [_CPU])
    return cuda.start(setup, options, lambda provider: _open(model, options, [provider, _CPU]))


def register_libraries(libraries: Sequence[Path], options: SessionOptions) -> None:
    for library in libraries:
        try:
            options.register_custom_ops_library(str(library.absolute()))
        except Exception as error:  # The machine is at fault, so this must not read as a mismatch.
            raise InputError(
                f"onnxruntime cannot load the library {library.name}: {_brief(error)}. "
                "It has to be built for this system, in a folder that is not mounted noexec"
            ) from error


def _open(
    model: str | bytes, options: SessionOptions, providers: Sequence[Any]
) -> InferenceSession:
    with _reporting(LoadError, names_cuda(providers)):
        return ort.InferenceSession(model, options, providers=providers, enable_fallback=False)


def _run(session: InferenceSession, feed: Feed, options: Any = None) -> list[Any]:
    with _reporting(RunError, cuda.runs(session)):
        results: list[Any] = session.run(None, feed, options)
    return results


@contextlib.contextmanager
def _reporting(kind: type[RunError], on_gpu: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no narrower base class.
        of_gpu = cuda_errors.classify(_plain(error), ort.cuda_version) if on_gpu else None
        raise of_gpu or kind(_brief(error)) from error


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
    message = _plain(error)
    return message if len(message) <= 400 else f"{message[:150]} ... {message[-245:]}"


def _plain(error: Exception) -> str:
    """The message on one line, without its error code and its place in onnxruntime's source."""
    message = " ".join(str(error).split())
    if message.startswith("[ONNXRuntimeError]"):
        message = message.split(" : ", 3)[-1]
    message = re.sub(r"/\S+\.(?:h|cc):\d+ .*?\)(?: const)? (?:\[with .*?\] )?", "", message)
    message = message.replace("Non-zero status code returned while running", "in the")
    return message.replace(" Status Message:", ":")
