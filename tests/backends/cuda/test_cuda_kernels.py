"""The kernels of the target cuda give what the original does on the CPU."""

import ctypes
import gc
import itertools
import os
from pathlib import Path

import cuda_host
import numpy as np
import pytest
from batches import assert_kernels_agree
from family_cases import cases_of
from helpers import assert_same, normal, open_session, parse
from kernel_cases import variants_run

from graphpass.kernels.formulas import FORMULAS

CHAIN = """
    g (float[a,b,c] x, float[d,e,f] y, float[g] z) => (sum, out) {
        sum = Add (x, y)
        squashed = Tanh (sum)
        out = Mul (squashed, z)
    }"""
SOFTMAX = """
    g (float[a,b,n] x, float[c,d,m] mask) => (y) { sum = Add (x, mask) y = Softmax (sum) }"""
ROW_LENGTHS = (1, 2, 3, 4, 8, 9, 24, 31, 64, 129, 256, 260, 700, 1028)
"""They give each number of threads up to a warp, and then several warps, some of them short."""
SPECIAL = np.array([0, -0.0, 1, -1, 0.5, 2.5, -3.5, 1e-30, 30, -90, np.inf, -np.inf, np.nan], "f")


@pytest.mark.parametrize("case", cases_of("cuda"), ids=lambda case: case.name)
def test_case(build, case):
    kernels = build(case.model())
    assert kernels.ops == {"fused": 1}
    kernels.agree(case.feed(), runs=case.variants)


def test_every_broadcast(build):
    kernels = build(parse(CHAIN))
    for full in [(2, 3, 36), (3, 19, 2), (0, 2, 4)]:
        shapes = list(itertools.product(*((1, size) for size in full)))
        for x, y, z in itertools.product(shapes, shapes, (1, full[2])):
            kernels.agree({"x": normal(*x), "y": normal(*y, seed=1), "z": normal(z)})
    for size, entry in [(68, "vector"), (67, "scalar")]:
        feed = {"x": normal(7, 31, size), "y": normal(7, 1, size), "z": normal(size)}
        kernels.agree(feed, callers=3, runs={entry})
    kernels.agree({"x": normal(0, 2, 4), "y": normal(0, 2, 4), "z": normal(4)}, runs=set())
    kernels.refuse({"x": normal(2, 3, 4), "y": normal(2, 3, 5), "z": normal(1)})


def test_what_is_too_large_for_32_bits_is_cut_or_goes_wide(build, monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ['CC']} -DGP_SMALL_ELEMENTS=100")
    model = parse("""g (float[a,b,n] x, float[c,d,m] mask, float[e,f,g] other) => (y, z) {
        sum = Add (x, mask) y = Softmax (sum) product = Mul (other, other) z = Tanh (product) }""")
    kernels = build(model)
    assert kernels.ops == {"fused": 2}
    for shape, runs in [((3, 37, 8), {"vector"}), ((2, 3, 104), {"vector", "wide"})]:
        x, mask = normal(*shape), normal(shape[0], 1, shape[2])
        kernels.agree({"x": x, "mask": mask, "other": x}, runs=runs)


def test_memory_that_the_caller_has_bound(build, on_host):
    kernels = build(parse(CHAIN))
    feed = {"x": normal(1, 300, 8), "y": normal(1, 1, 1), "z": normal(8)}
    with on_host.switched_on("misaligns"):
        kernels.agree(feed, runs={"scalar"})
    with on_host.switched_on("in_place"):  # The second sweep reads what the first overwrites.
        kernels.agree(feed | {"x": normal(1, 300, 1)}, runs={"vector"})


def test_split_and_concat_are_offsets(build):
    for axis in (0, 1):
        Path(folder := f"axis{axis}").mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            kernels = build(
                parse(f"""g (float[a,b] x, float[c] bias) => (out) {{
                    gates = Add (x, bias)
                    left, right = Split <axis = 1, num_outputs = 2> (gates)
                    gate = Sigmoid (right)
                    gated = Mul (left, gate)
                    opposite = Sub (right, left)
                    out = Concat <axis = {axis}> (gated, opposite)
                }}""")
            )
        assert kernels.ops == {"fused": 1}
        for rows, half in itertools.product((0, 1, 4), (1, 2, 4, 6, 17, 128)):
            for bias in (1, 2 * half):
                kernels.agree({"x": normal(rows, 2 * half), "bias": normal(bias)})
        kernels.agree({"x": normal(4, 3), "bias": normal(3)})  # a last piece of 1 is broadcast
        kernels.agree({"x": normal(5, 24), "bias": normal(24)}, runs={"vector"})
        kernels.refuse({"x": normal(4, 7), "bias": normal(7)})


def test_rows_of_every_length(build):
    kernels = build(parse(SOFTMAX))
    for length, rows in itertools.product(ROW_LENGTHS, (1, 5)):
        for mask in [(2, 1, length), (1, rows, 1)]:
            runs = {"scalar" if length % 4 else "vector"}
            kernels.agree({"x": normal(2, rows, length), "mask": normal(*mask)}, runs=runs)
    for length, entry in [(4096, "vector"), (4095, "scalar"), (4100, "long"), (4097, "wide")]:
        kernels.agree({"x": normal(1, 2, length), "mask": normal(1, 1, length)}, runs={entry})
    for special in (-np.inf, np.nan, -3e38):
        mask = normal(2, 1, 300)
        mask[0, 0, 5:] = mask[1] = special
        kernels.agree({"x": normal(2, 3, 300), "mask": mask})
    kernels.agree({"x": normal(2, 0, 4), "mask": normal(2, 1, 4)}, runs=set())


def test_a_constant_row_gives_zeros_and_a_large_mean_costs_no_accuracy(build):
    text = """g (float[a,3,n] x, float[b,c,m] skip) => (sum, y)
        <float[3] ones = {1, 1, 1}, float[3] zeros = {0, 0, 0}> {
            sum = Add (x, skip) y = InstanceNormalization <epsilon = 1e-12> (sum, ones, zeros) }"""
    kernels = build(parse(text))
    levels = np.array([3.3, -0.1, 1e4 / 3, 1e-20, 7e30, 0], "f").reshape(2, 3, 1)
    for length in (23, 768, 5000, 5003):
        for x, bound in [(np.repeat(levels, length, -1), 0), (normal(2, 3, length) + 1000, 4e-5)]:
            centred = x - x.mean(-1, np.float64, keepdims=True)
            exact = centred / np.sqrt(np.mean(centred**2, -1, keepdims=True) + 1e-12)
            _, y = kernels.session.run(None, {"x": x, "skip": np.zeros((1, 1, 1), "f")})
            np.testing.assert_allclose(y, exact, bound, bound)
    assert kernels.variants_run() == {"scalar", "vector", "long", "wide"}


def test_every_formula_on_special_numbers(build):
    logical = {"And": "(p, q)", "Or": "(p, q)", "Xor": "(p, q)", "Not": "(p)", "Where": "(p, a, b)"}
    binary = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul PRelu Pow"
    arguments = dict.fromkeys(FORMULAS.keys() - {"Cast"}, "(a)") | logical
    arguments |= dict.fromkeys([*binary.split(), "Sub", "Sum"], "(a, b)")
    body = " ".join(f"{op}_ = {op} {arguments[op]}" for op in sorted(arguments))
    results = ", ".join(f"{op}_" for op in sorted(arguments))
    text = f"g (float[n] a, float[n] b, bool[n] p, bool[n] q) => ({results}) {{ {body} }}"
    kernels = build(parse(text, opset=24), passes="fuse{single_ops},insert-expands,lower")
    assert set(kernels.ops) == {"fused"}
    a, b = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    feed = {"a": a, "b": b, "p": a > 0, "q": b > 0}
    # The CPU's kernels are held to onnxruntime elsewhere, which is itself off at infinities.
    assert_same(kernels.session.run(None, feed), kernels.on_cpu.run(None, feed))
    assert kernels.variants_run() == {"scalar", "pointwise"}


def test_integers_and_masks(build):
    model = parse("""
        g (float[n] x, int64[n] count, int32[n] step, uint8[n] level, bool[n] hidden) => (y, big, k)
        {
            wide = Cast <to = 7> (step) product = Mul (count, wide) k = Abs (product)
            offset = Cast <to = 1> (k) gain = Cast <to = 1> (level)
            sum = Add (x, offset) y = Where (hidden, gain, sum) big = Greater (y, x)
        }""")
    kernels = build(model)
    assert kernels.ops == {"fused": 1}
    for size, entry in [(1000, "vector"), (1001, "scalar")]:
        numbers = (normal(size) * 100).astype(np.int32)
        feed = {"x": normal(size), "count": numbers.astype(np.int64) << 33, "step": numbers[::-1]}
        kernels.agree(feed | {"level": numbers.astype("B"), "hidden": numbers > 0}, runs={entry})


def test_float16_is_computed_in_float32(build):
    model = parse("""
        g (float16[a,n] x, float[a,n] wide) => (y, z) {
            square = Mul (x, x) narrow = Cast <to = 10> (wide) sum = Add (square, narrow)
            y = Softmax (sum) z = Sqrt (y)
        }""")
    kernels = build(model)
    assert kernels.ops == {"fused": 1}
    for length, entry in [(520, "vector"), (524, "scalar"), (8200, "long")]:
        x = normal(3, length).astype("e")
        feed = {"x": x, "wide": normal(3, length, seed=1) * 4}
        weights = np.exp(x.astype("d") ** 2 + feed["wide"].astype("e"))
        exact = weights / weights.sum(-1, keepdims=True)
        for session, runs in [(kernels.session, {entry}), (kernels.on_cpu, {"rows"})]:
            for result, expected in zip(session.run(None, feed), [exact, exact**0.5], strict=True):
                np.testing.assert_allclose(result, expected, 2**-11 + 1e-5, 2**-25 + 1e-9)
            assert kernels.variants_run() == runs


def test_every_float16_converts_exactly(build):
    text = "g (float16[n] h, float[m] x) => (w, y) { w = Cast <to = 1> (h) y = Cast <to = 10> (x) }"
    kernels = build(parse(text), passes="fuse{single_ops},insert-expands,lower")
    assert kernels.ops == {"fused": 2}
    halves = np.arange(2**16, dtype=np.uint16).view("e")
    # These are the ties between neighbours, and the floats on either side of each.
    finite = np.append(np.arange(0x7C00, dtype=np.uint16).view("e").astype("f"), np.float32(65536))
    ties = (finite[:-1] + finite[1:]) / 2
    x = np.concatenate([ties, np.nextafter(ties, 0), -np.nextafter(ties, 1e9), SPECIAL * 1e9])
    with np.errstate(over="ignore"):
        expected = [halves.astype("f"), x.astype("e")]
    for session in (kernels.session, kernels.on_cpu):
        for result, wanted in zip(session.run(None, {"h": halves, "x": x}), expected, strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)
            assert (np.signbit(result) == np.signbit(wanted))[wanted == 0].all()


@pytest.mark.parametrize("first", range(0, int(os.environ.get("GRAPHPASS_CUDA_GRAPHS", 50)), 50))
def test_random_graphs(on_host, first):
    library = assert_kernels_agree(range(first, first + 50), "cuda", on_host.to)
    assert {"vector", "scalar"} <= variants_run(library) <= {"vector", "scalar", "wide"}


needs_the_stand_in = pytest.mark.skipif(cuda_host.ON_GPU, reason="it is about the stand-in")


@needs_the_stand_in
def test_a_closed_session_leaves_nothing_on_the_device(build, on_host):
    counters = [
        ctypes.c_int.in_dll(cuda_host.driver(), f"host_{n}") for n in ("modules", "allocations")
    ]
    gc.collect()
    before = [counter.value for counter in counters]
    kernels = build(parse(CHAIN))
    with on_host.switched_on("in_place"):
        kernels.agree({"x": normal(1, 3, 8), "y": normal(1, 1, 1), "z": normal(8)})
    assert counters[0].value == before[0] + 1
    del kernels
    gc.collect()
    assert [counter.value for counter in counters] == before


@needs_the_stand_in
@pytest.mark.parametrize(
    ("in_its_place", "finding"),
    [("(void)0", "Not equal"), ("if (threadIdx.x) host_barrier()", "host_run_block")],
)
def test_the_host_run_shows_a_wrong_barrier(build, monkeypatch, in_its_place, finding):
    def with_fault(sources, architectures):
        fault = f"#undef __syncthreads\n#define __syncthreads() {in_its_place}\n"
        return cuda_host.compile_all([fault + source for source in sources], architectures)

    monkeypatch.setattr(cuda_host.nvrtc, "compile_all", with_fault)
    with pytest.raises(Exception, match=finding):
        build(parse(SOFTMAX)).agree({"x": normal(1, 4, 768), "mask": normal(1, 1, 768)})


@needs_the_stand_in
def test_a_gpu_without_code_is_an_error_when_the_session_opens(build, on_host, monkeypatch):
    monkeypatch.setattr(cuda_host.nvrtc, "compile_all", lambda sources, names: [[b"sm_1"]])
    with pytest.raises(Exception, match=r"CUDA failure 209: .* while loading a kernel"):
        build(parse(CHAIN))
    feed = {"x": normal(1, 3, 8), "y": normal(1, 1, 1), "z": normal(8)}
    on_cpu = open_session("out.onnx", "out.so")
    assert_same(on_cpu.run(None, feed), open_session(parse(CHAIN)).run(None, feed))
