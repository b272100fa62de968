"""Asks onnxruntime's profiler whether a library's kernels ran, in place of their bodies."""

import json
from pathlib import Path

import onnx
import onnxruntime as ort


def kernels_run(model, options, feed):
    """Tell whether every group of the model ran as one op."""
    options.enable_profiling = True
    session = ort.InferenceSession(model, options)
    options.enable_profiling = False
    session.run(None, feed)
    events = json.loads(Path(session.end_profiling()).read_text())
    ran = {event.get("args", {}).get("op_name") for event in events}
    groups = {function.name for function in onnx.load(model).functions}
    assert groups
    return groups <= ran
