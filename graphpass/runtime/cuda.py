"""Sessions on onnxruntime's CUDA provider, which falls back to the CPU with only a warning."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime as ort

from graphpass.runtime import cuda_errors
from graphpass.runtime.setup import Feed, NodesByType, SessionSetup

PROVIDER = "CUDAExecutionProvider"


def start(
    setup: SessionSetup,
    options: ort.SessionOptions,
    open_with: Callable[[Any], ort.InferenceSession],
) -> ort.InferenceSession:
    """`open_with` takes the provider with its options."""
    if PROVIDER not in ort.get_available_providers():
        raise cuda_errors.not_installed()
    preload()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    provider = PROVIDER, {"use_tf32": str(int(setup.tf32)), "device_id": str(setup.device)}
    session = open_with(provider)
    if not runs(session):
        raise cuda_errors.not_started(_log_of(lambda: open_with(provider)), ort.cuda_version)
    return session


@functools.cache
def preload() -> None:
    """Find the libraries that pip installed. If some are missing, the provider tells which."""
    with contextlib.redirect_stdout(io.StringIO()):
        ort.preload_dlls()


def runs(session: ort.InferenceSession) -> bool:
    return PROVIDER in session.get_providers()


def placement(session: ort.InferenceSession) -> tuple[NodesByType, NodesByType]:
    """Return the nodes on the GPU, and those on the CPU."""
    gpu: dict[str, list[str]] = defaultdict(list)
    cpu: dict[str, list[str]] = defaultdict(list)
    for part in session.get_provider_graph_assignment_info():
        for node in part.get_nodes():
            (gpu if part.ep_name == PROVIDER else cpu)[node.op_type].append(node.name)
    return {t: tuple(gpu[t]) for t in sorted(gpu)}, {t: tuple(cpu[t]) for t in sorted(cpu)}


def can_stay_on_device(session: ort.InferenceSession, feed: Feed) -> bool:
    """Only tensors of numbers can be bound there."""
    types = [output.type for output in session.get_outputs()]
    return all(name.startswith("tensor") and "string" not in name for name in types) and all(
        isinstance(data, np.ndarray) and data.dtype.kind in "biuf" for data in feed.values()
    )


def call_on_device(session: ort.InferenceSession, feed: Feed) -> Callable[[], None]:
    """Copy the inputs to the GPU now. Each call leaves its outputs there, and waits for them."""
    device = int(session.get_provider_options()[PROVIDER]["device_id"])
    outputs, binding = [output.name for output in session.get_outputs()], session.io_binding()
    for name, data in feed.items():
        binding.bind_cpu_input(name, data)
    binding.synchronize_inputs()

    def call() -> None:
        for name in outputs:  # A bound result would fix the shape of the next one.
            binding.bind_output(name, "cuda", device)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    return call


def _log_of(action: Callable[[], object]) -> str:
    """onnxruntime writes its log to the stream itself, past Python."""
    sys.stderr.flush()
    with tempfile.TemporaryFile("w+", errors="replace") as log, os.fdopen(os.dup(2)) as saved:
        os.dup2(log.fileno(), 2)
        try:
            action()
        finally:
            os.dup2(saved.fileno(), 2)
        log.seek(0)
        return log.read()
