"""A speed-up is right, or it is not given. No test here depends on how long anything takes."""

import itertools
import time

import numpy as np
import onnx
import pytest
from helpers import parse
from helpers import run_in_process as run

import graphpass
from graphpass.runtime import timing

TEXT = "g (float[SHAPE] x) => (y) { t = Tanh (x) y = Neg (t) }"


def test_one_thread_is_timed_by_its_own_clock(monkeypatch):
    own = [0.0]

    def working(seconds):
        return lambda: own.append(own.pop() + seconds)

    monkeypatch.setattr(timing, "_has_fine_thread_clock", lambda: True)
    monkeypatch.setattr(time, "thread_time", lambda: own[0])
    slow, fast = timing.time_beside_other_jobs([working(2**-8), working(2**-12)], 0, 3, 1, False)
    assert fast.speedup_over(slow) == 16 and not fast.is_disturbed


@pytest.mark.parametrize(("threads", "waits"), [(2, False), (1, True)])
def test_other_timings_need_free_cores(monkeypatch, threads, waits):
    monkeypatch.setattr(timing, "_LOAD_TEST_SECONDS", 0.001)
    for cores, is_disturbed in ((itertools.count(step=1000), False), (itertools.repeat(0), True)):
        monkeypatch.setattr(time, "process_time", cores.__next__)
        (result,) = timing.time_beside_other_jobs([list], 0, 1, threads, waits)
        assert result.is_disturbed == is_disturbed


def test_a_disturbed_speedup_is_not_printed(monkeypatch):
    def disturbed(runners, *arguments):
        return [timing.Timing((0.001 * n,) * 3, True) for n, _ in enumerate(runners, 1)]

    monkeypatch.setattr("graphpass.driver.speed.time_in_turn", disturbed)
    monkeypatch.setattr("graphpass.driver.bench.time_sessions", disturbed)
    onnx.save(parse(TEXT.replace("SHAPE", "4")), "m.onnx")
    for command in (["optimize", "m.onnx"], ["bench", "m.onnx", "m.opt.onnx"]):
        done = run(*command)
        assert timing.BUSY in done.err and "0x" not in done.out and "guard" not in done.out


def test_a_model_whose_values_set_its_cost_is_not_timed_on_long_inputs():
    model = parse(
        """g (float[1,s] x) => (y) { a = Abs (x) t = ReduceSum <keepdims = 0> (a)
        frames = Range (zero, t, one) y = Tanh (frames) }""",
        zero=np.float32(0),
        one=np.float32(1),
    )
    latency = graphpass.optimize(model, "out.onnx").latency
    assert (latency.shapes, latency.large.shapes) == ({"x": (1, 8)}, {"x": (1, 32)})


def test_dynamic_dims_are_timed_small_and_large():
    latency = graphpass.optimize(parse(TEXT.replace("SHAPE", "b,s,8")), "out.onnx").latency
    assert (latency.shapes, latency.large.shapes) == ({"x": (1, 32, 8)}, {"x": (4, 384, 8)})
    assert graphpass.optimize(parse(TEXT.replace("SHAPE", "8")), "out.onnx").latency.large is None
