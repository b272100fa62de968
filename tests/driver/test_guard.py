"""The guard, by a clock that the tests set. The sessions and the libraries are real."""

import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import normal, parse
from helpers import run_in_process as run

import graphpass
from graphpass.driver import isolation, speed
from graphpass.runtime import profiles
from graphpass.runtime.setup import SessionSetup
from graphpass.runtime.timing import Timing

MODEL = parse(
    """g (float[n,64] x, float[n,64] z) => (y, v) {
        y = MatMul (x, w)  t = Tanh (z)  v = Neg (t) }""",
    w=normal(64, 64) / 8,
)


def feed(rows):
    return {"x": normal(rows, 64), "z": normal(rows, 64, seed=1)}


def kernels_that_run(model, libraries, inputs):
    ran = profiles.profile(SessionSetup(model, tuple(libraries), optimized=True), inputs, runs=1)
    return {name.partition("_")[0] for name in ran} & {"matmul", "fused"}


class Clock:
    """A function's body takes 1, and its kernel what `alone` or `within` say for these rows."""

    def __init__(self):
        self.alone = {}
        self.within = None
        self.original = 2
        self.noise = itertools.repeat(1)
        """This multiplies the time of the first runner in each timing."""
        self.setups = []

    def __call__(self, runners, inputs, seconds, min_rounds):
        times = [self._seconds(runner, inputs) for runner in runners]
        times[0] *= next(self.noise)
        return [Timing((time,) * min_rounds) for time in times]

    def _seconds(self, runner, inputs):
        setup = runner.setup
        self.setups.append(setup)
        runner.run(inputs)
        is_alone = isinstance(setup.model, bytes)
        model = onnx.load_from_string(setup.model) if is_alone else onnx.load(setup.model)
        costs = self.alone if is_alone or self.within is None else self.within
        library = b"".join(path.read_bytes() for path in setup.libraries)
        rows = max(len(array) for array in inputs.values() if array.ndim)
        total = 0
        for function in model.functions:
            cost = costs.get(function.name.partition("_")[0], 0.8)
            cost = cost[rows] if isinstance(cost, dict) else cost
            total += cost if function.name.encode() in library else 1
        return total or self.original


@pytest.fixture
def clock(monkeypatch):
    def equal_shares(setup, inputs):
        return dict.fromkeys(profiles.workloads(setup, inputs), 1.0)

    monkeypatch.setattr(isolation, "workloads", equal_shares)
    monkeypatch.setattr(speed, "time_in_turn", clock := Clock())
    return clock


def left_out(**options):
    result = graphpass.optimize(MODEL, "out.onnx", **{"inputs": feed(4), **options})
    return [kernel.variant for kernel in result.slow_kernels]


def test_a_slow_kernel_is_left_out_and_the_model_stays_the_same(clock, monkeypatch):
    graphpass.optimize(MODEL, "unguarded.onnx", check=False)
    clock.alone = {"fused": 3}
    checked, checker = [], graphpass.driver.output_check.Checker

    def spy(reference, candidate, library, progress):
        checked.append(library.read_bytes())
        return checker(reference, candidate, library, progress)

    monkeypatch.setattr("graphpass.driver.output_check.Checker", spy)
    result = graphpass.optimize(MODEL, "out.onnx", inputs=feed(4))
    (slow,) = result.slow_kernels
    assert (slow.variant, slow.slowdown) == ("pointwise", pytest.approx(3))
    assert slow.model_slowdown == pytest.approx(3.8 / 1.8)
    assert result.latency.with_library == pytest.approx(1.8) and not result.notes
    assert kernels_that_run(result.output, [result.library], feed(4)) == {"matmul"}
    assert Path("out.onnx").read_bytes() == Path("unguarded.onnx").read_bytes()
    assert result.check.passed and checked == [result.library.read_bytes()]
    assert any(run.library for run in graphpass.check(MODEL, result.output).runs)


def test_if_all_lose_the_library_is_empty_and_the_check_passes(clock):
    graphpass.optimize(MODEL, "out.onnx", check=False)
    onnx.save(MODEL, "model.onnx")
    clock.alone = {"fused": 3, "matmul": 2}
    done = run("optimize", "model.onnx", "-o", "out.onnx", "--json", "report.json")
    assert "left out 2 of 2" in done.out and "3.00x as long as its body" in done.out
    report = json.loads(Path("report.json").read_text())
    assert [kernel["variant"] for kernel in report["slow_kernels"]] == [
        "pointwise",
        "matmul/forwards",
    ]
    assert kernels_that_run(Path("out.onnx"), [Path(report["library"])], feed(4)) == set()
    assert run("check", "model.onnx", "out.onnx").returncode == 0


def test_a_folders_library_is_not_stale_for_a_model_whose_kernels_all_lose(clock):
    Path("in").mkdir()
    onnx.save(MODEL, "in/a.onnx")
    onnx.save(parse("g (float[n,64] z) => (v) { t = Tanh (z) v = Neg (t) }"), "in/b.onnx")
    clock.alone = {"fused": 3}
    result = graphpass.optimize_folder("in", "out")
    assert [model.library for model in result.models.values()] == [result.library] * 2
    assert kernels_that_run(Path("out/b.onnx"), [result.library], {"z": normal(4, 64)}) == set()
    graphpass.session_options("out", require_kernels=True)
    assert graphpass.check("in", "out", require_kernels=True).passed


def test_a_kernel_that_wins_among_its_neighbours_stays(clock):
    clock.alone, clock.within = {"fused": 3}, {"fused": 0.9}
    assert left_out() == []


def test_kernels_that_lose_only_together_all_go(clock):
    clock.within = {"fused": 1.2, "matmul": 1.2}
    result = graphpass.optimize(MODEL, "out.onnx", inputs=feed(4))
    assert [kernel.slowdown for kernel in result.slow_kernels] == [None, None]
    assert kernels_that_run(result.output, [result.library], feed(4)) == set()


@pytest.mark.parametrize(
    ("costs", "expected"),
    [({4: 1.4, 9: 0.8}, []), ({4: 9, 9: 0.8}, ["pointwise"]), ({4: 1, 9: 1.4}, ["pointwise"])],
)
def test_a_win_on_one_set_outweighs_a_small_loss_on_another(clock, costs, expected):
    clock.alone = {"fused": costs}
    assert left_out(inputs=[feed(4), feed(9)]) == expected


def test_a_loss_has_to_repeat(clock):
    clock.noise = itertools.cycle([5, 5, 1])
    assert left_out() == []


def test_noise_in_the_typical_round_alone_is_no_loss():
    quiet, disturbed = Timing((1, 1, 1)), Timing((3, 1, 3))
    assert speed.steady_slowdown(disturbed, quiet) == 1
    assert speed.steady_slowdown(Timing((2, 9, 2)), quiet) == 2


def test_a_kernel_in_a_branch_is_timed(clock):
    model = parse("""g (float[n,64] x, bool c) => (float[n,64] y) { y = If (c) <
        then_branch = a () => (float[n,64] u) { t = Tanh (x) u = Neg (t) },
        else_branch = b () => (float[n,64] v) { v = Abs (x) }> }""")
    clock.alone = {"fused": 3}
    result = graphpass.optimize(model, "out.onnx", inputs={"x": normal(4, 64), "c": np.array(True)})
    assert [kernel.slowdown for kernel in result.slow_kernels] == [pytest.approx(3)]


@pytest.mark.parametrize("switch", ["check", "measure"])
def test_it_can_be_turned_off(clock, switch):
    clock.alone = {"fused": 3}
    assert left_out(**{switch: False}) == [] and clock.setups == []
    assert kernels_that_run(Path("out.onnx"), [Path("out.so")], feed(4)) == {"matmul", "fused"}


def test_generated_inputs_are_of_a_typical_size(clock):
    model = parse("g (float[1,3,h,w] x) => (y) { t = Tanh (x) y = Neg (t) }")
    assert min(graphpass.optimize(model, "out.onnx").latency.shapes["x"][2:]) >= 32


def test_of_many_sets_the_first_the_smallest_and_the_largest_count(clock):
    clock.original = 1
    sets = [feed(rows) for rows in (5, 4, 9, 3, 1, 7, 6, 2)]
    result = graphpass.optimize(MODEL, "out.onnx", inputs=sets)
    numbers = [int(label.split()[-1]) for label in result.latency.slower_on]
    assert [len(sets[number - 1]["x"]) for number in numbers] == [5, 1, 3, 6, 9]


def test_a_slower_result_says_so(clock):
    onnx.save(MODEL, "model.onnx")
    clock.original = 1
    done = run("optimize", "model.onnx")
    message = " ".join(done.err.split())
    assert done.returncode == 0 and "SLOWER than the original: it takes 1.60x as long" in message
    assert all(way_out in message for way_out in ("--tune", "--target portable", "--inputs"))


def test_threads_reach_every_timing(clock):
    onnx.save(MODEL, "model.onnx")
    Path("graphpass.toml").write_text("threads = 2")
    assert "2 threads" in run("optimize", "model.onnx").out
    clock.setups.clear()
    assert "3 threads" in run("optimize", "model.onnx", "--tune", "--threads", 3).out
    assert {s.threads for s in clock.setups} == {3}
    assert any(getattr(s.model, "name", "") == "tuned.onnx" for s in clock.setups)
    with pytest.raises(graphpass.InputError, match="threads has to be at least 1"):
        graphpass.optimize(MODEL, "out.onnx", threads=0, check=False)
