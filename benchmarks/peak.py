"""The multiply-adds that a core can do in a second, and those that a model needs."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

import graphpass
from graphpass.backends.cpu.toolchain import find_compiler, host_arch

PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


def peak_loop(folder: Path) -> tuple[Callable[[], float], float]:
    """A call that runs the core at its peak, and the multiply-adds that it does."""
    headers, source = (
        Path(graphpass.__file__).parent / "backends/cpu/csrc",
        Path(__file__).with_suffix(".c"),
    )
    flags = ["-O2", "-shared", "-fPIC", f"-I{headers}", *host_arch().flags]
    find_compiler().run([*flags, str(source), "-o", str(folder / "peak.so")])
    function = ctypes.CDLL(str(folder / "peak.so")).multiply_adds
    function.argtypes, function.restype = (ctypes.c_long, ctypes.c_float), ctypes.c_double
    return lambda: function(20_000, 0), function(20_000, 0)


def multiply_adds(path: Path, feed: Mapping[str, Any]) -> int:
    """Those of the float32 matmuls and convolutions of the main graph, in one run."""
    model = onnx.load(path)
    nodes = [node for node in model.graph.node if node.op_type in PRODUCTS]
    names = list({name: None for node in nodes for name in (*node.input[:2], node.output[0])})
    if not names:
        return 0
    for name in names:
        model.graph.node.append(onnx.helper.make_node("Shape", [name], [f"{name}.shape"]))
        model.graph.output.add(name=f"{name}.shape")
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = (
        ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
        4,
    )
    results = ort.InferenceSession(model.SerializeToString(), options).run(
        [f"{n}.shape" for n in names], feed
    )
    shapes = {name: shape.tolist() for name, shape in zip(names, results, strict=True)}
    total = 0
    for node in nodes:
        left, right, result = (shapes[name] for name in (*node.input[:2], node.output[0]))
        if node.op_type.startswith("Conv"):
            total += math.prod(result if node.op_type == "Conv" else left) * math.prod(right[1:])
        else:
            total += (
                math.prod(left) * result[1]
                if node.op_type == "Gemm"
                else math.prod(result) * left[-1]
            )
    return total
