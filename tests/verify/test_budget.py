"""Gates for models that differ on purpose."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import normal, parse
from helpers import run_in_process as run

import graphpass
from graphpass.verify.compare.budget import Budget
from graphpass.verify.compare.difference import compare, error_of
from graphpass.verify.compare.tolerance import Tolerance

FEED = {"x": normal(6, 10)}


def scaled(gain, shift=0.0):
    text = """g (float[n,10] x) => (y) {
        a = Tanh (x) b = Mul (a, gain) c = Add (b, shift) y = Neg (c) }"""
    return parse(text, gain=np.float32(gain), shift=np.float32(shift))


def judge(expected, actual, **bounds):
    budget = Budget(**{name: {None: bound} for name, bound in bounds.items()})
    return compare("y", np.float32(expected), np.float32(actual), Tolerance(budget=budget))


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf, np.nan])
@pytest.mark.parametrize("masked", [1, 50])
def test_masks_hide_no_error(mask, masked):
    want, got = ([1, 2, 3 * gain, *[mask] * masked] for gain in (1, 1.5))
    found = judge(want, got, max_error=0.1)
    assert found.verdict == "mismatch" and found.error == pytest.approx(1.5 / 14**0.5)
    assert judge(want, got, min_cosine=0.99).verdict == "mismatch"
    assert judge(want, got, max_error=0.5).verdict == "match"
    assert judge(want, [1, 2, 3, *[0] * masked], max_error=0.5).verdict == "mismatch"


@pytest.mark.parametrize("gate", [{"max_error": 10}, {"min_cosine": 0}, {"top_k": 2}])
def test_no_budget_allows_a_nan_or_another_shape(gate):
    assert judge([1, 2], [1, np.nan], **gate).verdict == "mismatch"
    assert judge([1, np.inf], [1, 3e38], **gate).verdict == "mismatch"
    assert judge([1, 2], [[1, 2]], **gate).verdict == "mismatch"


def test_errors_of_zeros_huge_numbers_and_integers():
    assert error_of(np.zeros(3), np.zeros(3)) == 0 and error_of(np.zeros(3), np.ones(3)) == np.inf
    assert error_of(np.full(4, 1e300), np.full(4, 1.5e300)) == pytest.approx(0.5)
    assert error_of(np.array([1000, 1, 2, 3]), np.array([1001, 1, 2, 3])) == 0.25


def test_top_k():
    want = [[0, 5, 4, -np.inf], [-1, -2, -3, -np.inf]]
    got = [[0, 4, 5, -np.inf], [-1, -2, -3, -np.inf]]
    assert "in 1 rows" in judge(want, got, top_k=1).problem
    assert judge(want, got, top_k=2).verdict == "match"
    assert judge([1, 2, 3], [0, 0, 0], top_k=2).verdict == "mismatch"
    assert judge([3, 3, 1], [2, 3, 1], top_k=1).verdict == "match"


@pytest.mark.parametrize(
    ("gate", "passes"),
    [
        ({}, False),
        ({"max_error": 0.02}, True),
        ({"max_error": 0.005}, False),
        ({"min_cosine": 0.9999}, True),
        ({"top_k": 1}, True),
        ({"top_k": 1, "max_error": {"y": 0.005}}, False),
        ({"max_error": 0.02, "atol": 1e-4}, False),
    ],
)
def test_gates_on_models_from_any_tool(gate, passes):
    assert graphpass.check(scaled(1), scaled(1.01), inputs=FEED, **gate).passed == passes


def test_a_budget_with_generated_inputs_and_with_golden_outputs():
    assert graphpass.check(scaled(1), scaled(1.01), max_error=0.02).passed
    graphpass.save_golden(scaled(1), "golden.npz", inputs=FEED)
    assert graphpass.check(scaled(1.01), golden="golden.npz", max_error=0.02).passed
    with pytest.raises(graphpass.InputError, match="needs a second model"):
        graphpass.check(scaled(1.01), golden="golden.npz", layers=True)


def test_layers_come_worst_first_in_every_report():
    onnx.save(scaled(1), "a.onnx")
    onnx.save(scaled(1.01, 0.1), "b.onnx")
    flags = "--layers --max-error 0.01 --json r.json --markdown r.md --junit r.xml"
    done = run("check", "a.onnx", "b.onnx", *flags.split())
    layers = json.loads(Path("r.json").read_text())["layers"]
    assert done.returncode == 1 and [layer["value"] for layer in layers] == ["c", "b", "a", "y"]
    assert layers[1]["growth"] == pytest.approx(0.01, rel=1e-3)
    assert "| `c` | `Add` |" in Path("r.md").read_text()
    assert "budget: 0.01" in Path("r.xml").read_text()


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ('{"version": 1, "precision": 8, "max_error": {"y": 0.02}}', "--max-error 0.02"),
        ('{"version": 1, "max_error": {"y": 0.02, "a b": 1}}', "y=0.02 --max-error 'a b=1'"),
        ('{"version": 2}', None),
        ("[", None),
    ],
)
def test_a_recorded_budget_is_only_quoted(record, flags):
    candidate = scaled(1.01)
    candidate.metadata_props.add(key="graphpass.budget", value=record)
    report = graphpass.check(scaled(1), candidate, inputs=FEED)
    assert report.verdict == "mismatch" and not report.bounds
    assert [note.endswith(flags) for note in report.notes] == [True] * bool(flags)
    report = graphpass.check(scaled(1), candidate, inputs=FEED, max_error=0.02)
    assert report.passed and report.bounds == ("--max-error 0.02",) and not report.notes


def multiplying(factors):
    return parse(f"g (float{list(factors.shape)} x) => (y) {{ y = Mul (x, k) }}", k=factors)


@pytest.mark.parametrize("shape", [(256, 64), (16, 16, 8), (256, 64, 1, 1)])
def test_the_cosine_holds_for_each_row(shape):
    right, wrong = np.ones(shape, "f"), np.ones(shape, "f")
    wrong.reshape(256, -1)[100] = -1
    gate = {"inputs": {"x": normal(*shape)}, "min_cosine": 0.98}
    assert graphpass.check(multiplying(right), multiplying(3 * right), **gate).passed
    assert graphpass.check(multiplying(right), multiplying(wrong), **gate).verdict == "mismatch"


@pytest.mark.parametrize(
    ("dtype", "columns", "gate"),
    [("f", 1, "top_k"), ("f", 1, "min_cosine"), ("f", 3, "top_k"), ("i", 3, "max_error")],
)
def test_a_gate_that_compares_nothing_is_refused(dtype, columns, gate):
    element = {"f": "float", "i": "int32"}[dtype]
    model = parse(f"g ({element}[n,{columns}] x) => (y) {{ y = Neg (x) }}")
    with pytest.raises(graphpass.InputError, match="compares nothing in the output 'y'"):
        graphpass.check(model, model, **{gate: columns})


@pytest.mark.parametrize("gate", [{"top_k": 0}, {"top_k": 1.5}, {"min_cosine": 2}])
def test_bad_gates(gate):
    with pytest.raises(graphpass.InputError):
        graphpass.check(scaled(1), scaled(1), **gate)
