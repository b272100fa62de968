import itertools
import re

import numpy as np
import pytest
from family_cases.recurrence import CELLS, GATES, cell_weights, unrolled
from helpers import normal, parse

RUNS = {"recurrence/tiled"}


def layer(kind, hidden, times, results="y", axis=0, cell=None, inputs="", extra="", **stored):
    """Each input has a batch of its own, and the number of steps in `x` is not known."""
    states = f"float[m,{hidden}] h" + (f", float[n,{hidden}] c" if kind == "lstm" else "")
    signature = f"float[s,t,{GATES[kind] * hidden}] x, {states}{inputs}"
    body = unrolled(cell or CELLS[kind], times, axis)
    text = f"g ({signature}) => ({results}) {{ {body} {extra} }}"
    return parse(text, **cell_weights(GATES[kind], hidden), **stored)


def feed(kind, hidden, steps, batch, h=None, c=None):
    arrays = {
        "x": normal(steps, batch, GATES[kind] * hidden),
        "h": normal(batch if h is None else h, hidden, seed=1),
    }
    if kind == "lstm":
        arrays["c"] = normal(batch if c is None else c, hidden, seed=2)
    return arrays


@pytest.mark.parametrize(("kind", "hidden"), [("lstm", 3), ("gru", 131), ("rnn", 530)])
def test_sizes(build, kind, hidden):
    kernels = build(layer(kind, hidden, range(5), "y, h4"))
    assert kernels.ops == {"recurrence": 1}
    for batch in (0, 1, 2, 7, 17, 49, 101):
        callers = 3 if batch == 17 else 1
        kernels.agree(feed(kind, hidden, 5, batch), callers, runs=RUNS if batch else set())


def test_broadcasts_refusals_and_shared_buffers(build):
    kernels = build(layer("lstm", 70, range(4), "y, h3, c3"))
    assert kernels.ops == {"recurrence": 1}
    for other in (0, 5):
        for x, h, c in itertools.product((1, other), repeat=3):
            kernels.agree(feed("lstm", 70, 6, x, h, c))
    kernels.refuse(feed("lstm", 70, 3, 2))
    kernels.refuse(feed("lstm", 70, 4, 2, h=3))
    kernels.refuse(feed("lstm", 70, 4, 2, c=3))
    for source, result, shift in itertools.product("xhc", ("y", "h3", "c3"), (0, 5)):
        kernels.agree_in_place(feed("lstm", 70, 4, 3), source, result, shift)
    poisoned = feed("lstm", 70, 4, 3)
    poisoned["x"][1, 1, 9], poisoned["c"][2, 69] = np.nan, np.inf
    kernels.agree(poisoned, runs=RUNS)


def test_backwards_with_the_batch_first_and_single_steps_read(build):
    kernels = build(layer("lstm", 20, range(4, 0, -1), "y, c3, h2", axis=1))
    assert kernels.ops == {"recurrence": 1, "Gather": 2}
    for batch in (0, 1, 3):
        kernels.agree(feed("lstm", 20, batch, 6, batch, batch))


def test_slices_peepholes_and_masks(build):
    bounds = {f"at{n}": np.array([n * 18], np.int64) for n in range(5)}
    slices = " ".join(
        f"s{gate}@ = Slice (sum@, at{n}, at{n + 1}, last)" for n, gate in enumerate("ifgo")
    )
    cell = f"""
        sum@ = Add (p@, x@) {slices} seen@ = Mul (c~, peephole) peeped@ = Add (si@, seen@)
        i@ = Sigmoid (peeped@) f@ = HardSigmoid (sf@) g@ = Tanh (sg@) o@ = Sigmoid (so@)
        kept@ = Mul (f@, c~) new@ = Mul (i@, g@) next@ = Add (kept@, new@) out@ = Mul (o@, next@)
        live@ = Gather (mask, t@) h@ = Where (live@, out@, h~) c@ = Where (live@, next@, c~)"""
    stored = bounds | {"last": np.array([-1], np.int64), "peephole": normal(18)}
    mask = ", bool[4,k,1] mask"
    kernels = build(layer("lstm", 18, range(4), "y, c3", cell=cell, inputs=mask, **stored))
    assert kernels.ops == {"recurrence": 1}
    kernels.agree(feed("lstm", 18, 4, 5) | {"mask": normal(4, 5, 1) > 0}, runs=RUNS)


def test_two_layers_whose_steps_are_interleaved(build):
    upper = re.sub(r"(\w+[@~])", r"upper_\1", CELLS["gru"])
    cell = f"""{CELLS["gru"]}
        upper_x@ = MatMul (h@, u) upper_p@ = MatMul (upper_h~, v) {upper}"""
    stored = {"u": normal(40, 120) / 6, "v": normal(40, 120, seed=1) / 6}
    start = ", float[k,40] upper_h"
    kernels = build(layer("gru", 40, range(4), "upper_h3", cell=cell, inputs=start, **stored))
    assert kernels.ops == {"recurrence": 2, "matmul": 1}
    arrays = feed("gru", 40, 4, 3) | {"upper_h": normal(3, 40, seed=3)}
    kernels.agree(arrays)
    assert kernels.variants_run() >= RUNS | {"matmul/forwards"}


def test_more_separate_inputs_than_a_group_may_have(build):
    steps = 300
    inputs = ", ".join(f"float[2,9] x{t}" for t in range(steps))
    body = " ".join(
        f"p{t} = MatMul (h{t}, w) s{t} = Add (p{t}, x{t}) h{t + 1} = Tanh (s{t})"
        for t in range(steps)
    )
    text = f"g (float[2,9] h0, {inputs}) => (h{steps}) {{ {body} }}"
    kernels = build(parse(text, w=normal(9, 9) / 6))
    assert kernels.ops["recurrence"] == 1 and "MatMul" not in kernels.ops
    arrays = {f"x{t}": normal(2, 9, seed=t) for t in range(steps)}
    kernels.agree(arrays | {"h0": normal(2, 9)}, runs=RUNS)
