"""What many tests share. Results come straight from onnxruntime, not through graphpass's check."""

import contextlib
import io
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
from graphpass.cli.main import run
from warm_python import python

import graphpass

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "samples"
TOLERANCES = {"float16": (1e-2, 1e-3), "float32": (1e-4, 1e-5), "float64": (1e-7, 1e-9)}


def parse(text, opset=20, **weights):
    contrib = ', "com.microsoft": 1' if "com.microsoft." in text else ""
    header = f'<ir_version: 10, opset_import: ["": {opset}{contrib}]>'
    header = "" if text.lstrip().startswith("<") else header
    model = onnx.parser.parse_model(header + text)
    for name, data in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data), name))
    return model


def normal(*shape, seed=None):
    random = np.random.default_rng(shape if seed is None else seed)
    return random.standard_normal(shape).astype(np.float32)


def open_session(model, library=None, threads=1):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # for AddressSanitizer
    # Idle threads that spin would take the core from other tests.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if library:
        options.register_custom_ops_library(str(Path(library).absolute()))
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _is_plainly_close(got, want, rtol, atol):
    """This is quicker than numpy's assertion, and leaves infinities and NaNs to it."""
    if got.shape != want.shape or got.dtype != want.dtype:
        return False
    with np.errstate(all="ignore"):
        return (abs(got - want) < atol + rtol * abs(want)).all()


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, list):
        for got_item, want_item in zip(got, want, strict=True):
            assert_same(got_item, want_item)
    elif isinstance(want, np.ndarray) and want.dtype.name in TOLERANCES:
        if not _is_plainly_close(got, want, *(tolerances := TOLERANCES[want.dtype.name])):
            np.testing.assert_allclose(got, want, *tolerances, strict=True)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def optimize_and_compare(model, feeds, threads=1, **options):
    """Optimize without the check, and hold both ways of running against the original."""
    result = graphpass.optimize(model, "out.onnx", check=False, **options)
    original = open_session(model)
    for library in {None, result.library}:
        optimized = open_session("out.onnx", library, threads)
        for feed in feeds:
            assert_same(optimized.run(None, feed), original.run(None, feed))
    return result


def op_counts(path="out.onnx"):
    nodes = onnx.load(path).graph.node
    return Counter(
        "group" if node.domain.startswith("graphpass") else node.op_type for node in nodes
    )


def run_cli(*arguments, stdin=b"", env=None):
    """Python reads its own variables only as it starts, so an `env` takes a new interpreter."""
    command = [sys.executable if env else python(), "-m", "graphpass", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, env=env)
    done.out, done.err = done.stdout.decode(errors="replace"), done.stderr.decode()
    return done


def run_in_process(*arguments):
    """Like `run_cli`, for a test whose subject is not the process."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        returncode = run([str(argument) for argument in arguments])
    out, err = (stream.buffer.getvalue().decode(errors="replace") for stream in (out, err))
    return SimpleNamespace(returncode=returncode, out=out, err=err)
