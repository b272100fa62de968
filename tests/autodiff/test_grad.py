import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import SAMPLES, assert_same, normal, op_counts, open_session, parse
from helpers import run_in_process as run
from warm_python import python

import graphpass
from graphpass.autodiff.sweep import RULES

DATA = Path(__file__).parent.parent / "data"
CELL = SAMPLES / "lstm_cell.onnxtxt"
SMALL = "g (float[n,m] x, float[k,m] z) => (float[n,m] y) { s = Mul (x, z) y = Tanh (s) }"


def wave(shape, phase):
    return (0.3 * np.sin(np.arange(np.prod(shape)) * 1.7 + phase)).reshape(shape).astype(np.float32)


def run_half(half, known, with_library):
    session = open_session(half.output, half.library if with_library else None)
    results = session.run(None, {name: known[name] for name in half.inputs if name in known})
    return dict(zip(half.outputs, results, strict=True))


@pytest.mark.parametrize("file", ["lstm_cell.onnxtxt", "lstm.onnx", "transformer_block.onnx"])
def test_matches_torch(file):
    expected = np.load(DATA / "gradients" / f"{Path(file).stem}.npz")
    result = graphpass.grad(SAMPLES / file, list(expected), "out")
    assert result.checks and all(check.passed for check in result.checks)
    inputs = open_session(result.forward.output).get_inputs()
    feed = {
        v.name: wave([d if isinstance(d, int) else 3 for d in v.shape], n)
        for n, v in enumerate(inputs)
    }
    for with_library in (False, True):
        known = feed | run_half(result.forward, feed, with_library)
        outputs = [name for name in result.forward.outputs if name not in result.saved]
        known |= {f"{name}.grad": wave(known[name].shape, 9 + n) for n, name in enumerate(outputs)}
        gradients = run_half(result.backward, known, with_library)
        for name, want in expected.items():
            np.testing.assert_allclose(
                gradients[f"{name}.grad"].ravel()[::7], want, 1e-4, 1e-5, err_msg=name
            )


def test_an_lstm_cell_is_one_group_each_way():
    result = graphpass.grad(CELL, "*", "out", trust_dim_names=True, check=False)
    forward, backward = op_counts("out/forward.onnx"), op_counts("out/backward.onnx")
    assert forward == {"MatMul": 2, "group": 1} and len(result.subgraphs) == 1
    assert len(result.saved) == 5  # the four gates, and the squashed cell
    # Both biases have the same gradient.
    assert backward == {"group": 1, "Gemm": 4, "ReduceSum": 1, "Identity": 1}

    graphpass.grad(CELL, "*", "out", check=False)  # here any of three batches may be broadcast
    assert op_counts("out/forward.onnx")["group"] == op_counts("out/backward.onnx")["group"] == 1
    assert set(op_counts("out/backward.onnx")) <= {
        "group",
        "Gemm",
        "ReduceSum",
        "Reshape",
        "Identity",
    }


def test_an_unrolled_lstm_has_one_matmul_for_each_weight():
    graphpass.grad(SAMPLES / "lstm.onnx", "w_*", "out", check=False)
    counts = op_counts("out/backward.onnx")
    assert counts["Gemm"] + counts["MatMul"] == 31 + 2 and counts["group"] == 32
    assert [v.name for v in open_session("out/forward.onnx").get_overridable_initializers()] == [
        "w_ih",
        "w_hh",
    ]


def test_a_broadcast_that_only_some_runs_have():
    feeds = [
        {"x": normal(rows, 5), "z": normal(others, 5, seed=1)}
        for rows, others in [(3, 3), (3, 1), (1, 4)]
    ]
    model = parse(SMALL.replace("(float[n,m] y)", "(y)"))
    assert len(graphpass.grad(model, ["x", "z"], "out", inputs=feeds).checks) == 6


def test_the_command_and_its_passes():
    done = run("grad", SAMPLES / "mlp.onnx", "--wrt", "x", "w?", "-o", "a/b", "--json", "r.json")
    assert done.returncode == 0 and "3 gradients match finite differences" in done.out
    backward = json.loads(Path("r.json").read_text())["backward"]
    assert (
        backward["outputs"] == ["x.grad", "w1.grad", "w2.grad"]
        and "probabilities.grad" in backward["inputs"]
    )
    assert sorted(p.name for p in Path("a/b").iterdir()) == [
        ".graphpass.grad.json",
        "backward.onnx",
        "backward.so",
        "forward.onnx",
        "forward.so",
    ]

    onnx.save(parse(SMALL), "small.onnx")
    stages = run("dump", "small.onnx", "--wrt", "x", "--passes").out.split("# ---- after ")
    has_region = {stage.split()[0]: "graphpass.region" in stage for stage in stages}
    assert (
        has_region["cut-regions"]
        and has_region["differentiate"]
        and not has_region["inline-regions"]
    )


def test_a_backward_graph_is_differentiated_in_turn():
    first = graphpass.grad(parse(SMALL.replace("[k,", "[n,")), "*", "first", trust_dim_names=True)
    feed = {name: normal(3, 4, seed=n) for n, name in enumerate(first.backward.inputs)}
    second = graphpass.grad(first.backward.output, "*", "second", inputs=feed)
    assert "y.grad.grad" in second.backward.outputs and len(second.checks) == len(feed)


@pytest.mark.parametrize(
    ("wrt", "message"),
    [
        ("x", "Hardmax (the node 'h'), which has no rule"),
        ("i", "not of a float type"),
        ("zz", "Did you mean 'z'?"),
    ],
)
def test_errors(wrt, message):
    text = """g (float[3] x, float[3] z, int64[2] i) => (y) {
        h = Hardmax (x) s = Mul (h, z) y = Gather (s, i) }"""
    onnx.save(parse(text), "model.onnx")
    done = run("grad", "model.onnx", "--wrt", wrt, "-o", "out")
    assert done.returncode == 2 and message in done.err and not Path("out").exists()
    assert run("grad", "model.onnx", "--wrt", "z", "-o", "out").returncode == 0


@pytest.mark.parametrize("factor", [1.02, -1, 0])
def test_a_wrong_gradient_is_never_written(monkeypatch, factor):
    right = RULES["Tanh"]
    monkeypatch.setitem(RULES, "Tanh", lambda s, i: right(s, i) * factor)
    onnx.save(parse(SMALL), "model.onnx")
    done = run("grad", "model.onnx", "--wrt", "x", "-o", "out")
    assert done.returncode == 1 and "gradient of 'x'" in done.err and not Path("out").exists()


UNTYPED = b"""graph(%x : Tensor, %z : Tensor):
  %s : Tensor = aten::mul(%x, %z)
  %y : Tensor = aten::tanh(%s)
  return (%y)"""


def assert_right(executor, x, requires_grad=()):
    call = executor.run({"x": x, "z": x + 1}, requires_grad=requires_grad)
    assert_same(call["y"], np.tanh(x * (x + 1)))
    if requires_grad:
        assert_same(call.backward({"y": x})["x"], x * (1 - call["y"] ** 2) * (x + 1))
    return call.plan


@pytest.mark.parametrize("order", [[(), "x"], ["x", ()]])
def test_a_plan_for_each_spec_and_not_for_each_size(order):
    executor = graphpass.Executor(UNTYPED)
    plans = [assert_right(executor, normal(rows, 3), wanted) for rows in (2, 7) for wanted in order]
    assert plans[:2] == plans[2:] == list(executor.plans) and plans[0] is not plans[1]
    assert all(plan.subgraphs == () for plan in plans)
    assert_right(executor, normal(2, 3, 4), "x")
    assert assert_right(executor, normal(2, 3).astype("d"), "x").spec.arguments[0] == (
        "x",
        "float64",
        2,
    )
    assert len(executor.plans) == 4


def test_the_cache_is_bounded_and_safe_from_several_threads():
    executor = graphpass.Executor(UNTYPED, max_plans=2)
    with ThreadPoolExecutor(6) as pool:
        plans = set(pool.map(lambda n: assert_right(executor, normal(n, 3), "x"), range(1, 25)))
    assert len(plans) == 1
    for rank in (1, 3):
        assert_right(executor, normal(*[2] * rank))
    assert [plan.spec.arguments[0][2] for plan in executor.plans] == [1, 3]


def test_weights_are_constants_unless_given_and_the_backward_waits():
    executor, x = graphpass.Executor(SAMPLES / "mlp.onnx"), normal(4, 64)
    stored = executor.run({"x": x}, requires_grad="b2")
    assert stored.plan.subgraphs and stored.plan.backward is None
    assert stored.backward({})["b2"].tolist() == [0] * 10 and len(stored.plan.backward.plans) == 1
    given = executor.run({"x": x, "w2": np.zeros((10, 128), "f"), "b2": np.zeros(10, "f")})
    assert_same(given["probabilities"], np.full((4, 10), 0.1, "f"))
    for wrong in (
        lambda: given.backward({}),
        lambda: stored.backward({"probabilities": x}),
        lambda: executor.run({"y": x}),
    ):
        with pytest.raises(graphpass.InputError):
            wrong()


def test_the_training_sample_learns():
    done = subprocess.run([python(), SAMPLES / "train_lstm.py"], capture_output=True, text=True)
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines()]
    assert losses[-1] < losses[0] / 10, done.stderr


@pytest.mark.downloads
def test_the_saliency_sample():
    command = [sys.executable, SAMPLES / "saliency.py", "The cat sat on it", "A small kitten"]
    rows = [line.split() for line in subprocess.check_output(command, text=True).splitlines()[1:]]
    assert max(rows, key=lambda row: float(row[1]))[0] == "cat"
