"""Opening and running onnxruntime sessions."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import onnxruntime as ort

from graphpass.errors import GraphpassError

InferenceSession: TypeAlias = ort.InferenceSession
SessionOptions: TypeAlias = ort.SessionOptions
Feed = Mapping[str, Any]

_FATAL_ONLY = 4


class RunError(GraphpassError):
    """onnxruntime refused a model or its inputs."""


def user_session(
    model: Path, library: Path | None, options: SessionOptions | None
) -> InferenceSession:
    """A CPU session with the caller's options, or onnxruntime's defaults."""
    return _open(str(model), library, options or ort.SessionOptions())


class Session:
    """A quiet CPU session whose failures are `RunError`s."""

    def __init__(
        self,
        model: Path | bytes,
        library: Path | None = None,
        *,
        optimized: bool = False,
        threads: int = 0,
    ) -> None:
        options = ort.SessionOptions()
        levels = ort.GraphOptimizationLevel
        options.graph_optimization_level = (
            levels.ORT_ENABLE_ALL if optimized else levels.ORT_DISABLE_ALL
        )
        options.intra_op_num_threads = threads
        options.log_severity_level = _FATAL_ONLY
        # Idle workers that spin would steal time from the session that is measured next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = _open(model if isinstance(model, bytes) else str(model), library, options)
        self._names: list[str] = [output.name for output in self._session.get_outputs()]

    def run(self, feed: Feed) -> dict[str, Any]:
        try:
            return dict(zip(self._names, self._session.run(None, dict(feed)), strict=True))
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise RunError(_brief(error)) from error


def _open(model: str | bytes, library: Path | None, options: SessionOptions) -> InferenceSession:
    try:
        if library is not None:
            options.register_custom_ops_library(str(library.absolute()))
        return ort.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # onnxruntime's errors share no narrower base class
        raise RunError(_brief(error)) from error


def _brief(error: Exception) -> str:
    """The message on one line, without the "[ONNXRuntimeError] : 1 : FAIL :" in front."""
    message = " ".join(str(error).split())
    if message.startswith("[ONNXRuntimeError]"):
        message = message.split(" : ", 3)[-1]
    return message if len(message) <= 400 else f"{message[:150]} ... {message[-245:]}"
