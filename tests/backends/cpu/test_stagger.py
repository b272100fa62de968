"""Barriers spread the unpacking over the rounds of onnxruntime's optimizer, and leave no trace."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from helpers import normal, optimize_and_compare, parse

import graphpass
from graphpass.backends.cpu.ort import stagger

LAYERS = "a = MatMul (x, w0) b = MatMul (a, w1) c = MatMul (b, w2) d = MatMul (c, w3)"
PLAIN = f"g (float[n,128] x, bool flag) => (float[n,m] d) {{ {LAYERS} }}"
BRANCHED = f"""g (float[n,128] x, bool flag) => (float[n,m] y) {{ y = If (flag) <
    then_branch = yes () => (float[n,m] d) {{ {LAYERS} }},
    else_branch = no () => (float[n,m] e) {{ e = Abs (x) }}> }}"""
SIZES = [128, 160, 144, 176, 150]
WEIGHTS = {f"w{n}": normal(*SIZES[n : n + 2]) / 12 for n in range(4)}
FEED = {"x": normal(3, 128), "flag": np.array(True)}


@pytest.fixture
def small_rounds(monkeypatch):
    monkeypatch.setattr(stagger, "_MIN_ROUND_BYTES", 1)


def barriers():
    functions = onnx.load("out.onnx").functions
    return sum(node.op_type == "Dropout" for function in functions for node in function.node)


def ops_after_loading():
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = "loaded.onnx", 1
    ort.InferenceSession("out.onnx", options)
    graph = onnx.load("loaded.onnx").graph
    branches = [attribute.g for node in graph.node for attribute in node.attribute]
    return Counter(node.op_type for each in (graph, *branches) for node in each.node)


@pytest.mark.parametrize(
    ("text", "opset", "others"),
    [(PLAIN, 12, {}), (PLAIN, 23, {}), (BRANCHED, 20, {"If": 1, "Abs": 1})],
    ids=["old", "new", "branch"],
)
def test_folding_takes_eight_rounds_and_leaves_the_plain_ops(
    text, opset, others, small_rounds, capfd
):
    optimize_and_compare(parse(text, opset, **WEIGHTS), [FEED])
    onnx.checker.check_model(onnx.load("out.onnx"))
    assert barriers() and ops_after_loading() == {"MatMul": 4, **others}
    assert capfd.readouterr().err.count("ConstantFolding modified: 1") == 8


def test_the_check_passes_and_the_result_optimizes_again(small_rounds):
    model = parse(PLAIN, **WEIGHTS)
    assert graphpass.optimize(model, "once.onnx").check.passed
    first, second = (
        graphpass.optimize(given, "out.onnx", check=False) for given in (model, "once.onnx")
    )
    assert first.ops_after == second.ops_after


def test_small_weights_get_no_barriers():
    graphpass.optimize(parse(PLAIN, **WEIGHTS), "out.onnx", check=False, library=False)
    assert not barriers()


def test_an_old_opset_gets_no_barriers(small_rounds):
    graphpass.optimize(parse(PLAIN, 9, **WEIGHTS), "out.onnx", check=False, library=False)
    assert not barriers() and ops_after_loading() == {"MatMul": 4}
