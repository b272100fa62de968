"""Checks and times the target cuda on a GPU: python benchmarks/gpu.py [ZOO [NAME...]]

The kernels need only NVIDIA's driver and graphpass's extra `cuda`. Where onnxruntime has its CUDA
provider, they are timed there too, and so are the models of a zoo. The exit status is 1 unless
every result agrees with the CPU's.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from family_cases import Case
from family_cases.cuda import CASES, TIMED
from gpu_device import Device
from measuring import cpu_name, print_header, print_row
from trials import MAX_ERROR, Form, error_of
from zoo import ZOO

import graphpass
from graphpass.driver.providers import require_provider
from graphpass.driver.settings import Settings
from graphpass.graph.scope import GROUP_DOMAIN
from graphpass.runtime.setup import Feed

MAX_ERRORS = {"float32": MAX_ERROR, "float16": 2e-3}
_LARGE_BYTES = 2**27
Trial = tuple[Case, str]
"""It is a case with its element type."""


def op_by_op(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make each node a group of its own."""
    for number, node in enumerate(model.graph.node):
        name, inputs = f"op{number}", list(dict.fromkeys(node.input))
        model.functions.append(
            onnx.helper.make_function(
                GROUP_DOMAIN, name, inputs, node.output, [node], model.opset_import
            )
        )
        node.CopyFrom(onnx.helper.make_node(name, inputs, node.output, domain=GROUP_DOMAIN))
    model.opset_import.add(domain=GROUP_DOMAIN, version=1)
    return model


def build(arch: str, scratch: Path, trial: Trial) -> tuple[Form, Form]:
    """Return a case fused, and op by op."""
    (case, dtype), folder = trial, Path(tempfile.mkdtemp(dir=scratch))
    optimize = partial(graphpass.optimize, target="cuda", arch=[arch, "baseline"], check=False)
    fused = optimize(case.model(dtype), folder / "fused.onnx")
    apart = optimize(op_by_op(case.model(dtype)), folder / "apart.onnx", passes="lower")
    return Form(fused.output, fused.library), Form(apart.output, apart.library)


def check_cases(device: Device, built: Sequence[tuple[Trial, tuple[Form, Form]]]) -> Iterator[bool]:
    print_header("Case", "Type", "Error")
    for (case, dtype), (fused, _) in built:
        feed = case.feed(dtype)
        wide = {name: data.astype(np.float32) for name, data in feed.items()}
        expected = Form(case.model().SerializeToString()).open(0).run(None, wide)
        error = error_of(device.open(fused).run(None, feed), expected)
        print_row(case.name, dtype, f"{error:.1e}")
        yield error <= MAX_ERRORS[dtype]


def check_huge(device: Device, scratch: Path) -> bool:
    """More than 2^32 elements are cut into several launches, or take 64-bit indices."""
    print_header("Case", "Elements", "Agrees")
    agreements = []
    for left, right in [((2**16 + 1, 1), (1, 2**16)), ((130, 1, 128, 1, 16), (1, 128, 1, 128, 1))]:
        case = Case("", set(), "s = Add (x, z) y = Less (s, z)", {"x": left, "z": right})
        feed, (fused, _) = case.feed(), build(device.arch, scratch, (case, "float32"))
        (result,) = device.open(fused).run(None, feed)
        rows = [0, len(result) // 2, -1]
        expected = feed["x"][rows] + feed["z"] < feed["z"]
        agreements.append(np.array_equal(result[rows].view(np.uint8), expected))
        print_row(f"{len(left)} axes", f"{result.size:,}", agreements[-1])
    return all(agreements)


def time_cases(
    device: Device, built: Sequence[tuple[Trial, tuple[Form, Form]]], has_provider: bool
) -> Iterator[bool]:
    bandwidth = device.copy_bandwidth()
    print(f"\nA copy on the device reads and writes {bandwidth / 1e12:.2f} TB/s.")
    columns = ["Op by op, us", "Fused, us", "Speed-up", "Share of a copy's bandwidth"]
    print_header("Case", "Type", *columns, *["Speed-up in onnxruntime"] * has_provider)
    for (case, dtype), forms in built:
        feed = case.feed(dtype)
        (results, fused), (expected, apart) = device.time(forms, feed)
        moved = sum(array.nbytes for array in (*feed.values(), *results))
        share = f"{moved / fused / bandwidth:.0%}" if moved > _LARGE_BYTES else ""
        cells = [f"{apart * 1e6:.1f}", f"{fused * 1e6:.1f}", f"{apart / fused:.2f}", share]
        if has_provider:
            *_, ours = bench(device, [case.model(dtype), forms[0].model], feed, seconds=0.2)
            cells.append(f"{ours.speedup:.2f}")
        print_row(case.name, dtype, *cells)
        # Op by op, float16 rounds after each.
        yield (
            error_of([results[0].ravel()[-(2**20) :]], [expected[0].ravel()[-(2**20) :]])
            <= 5 * MAX_ERRORS[dtype]
        )


def bench(
    device: Device,
    models: Sequence[onnx.ModelProto | Path | bytes],
    inputs: Feed | Path,
    seconds: float,
) -> list[graphpass.Benchmark]:
    return graphpass.bench(
        models, inputs=inputs, seconds=seconds, provider="cuda", device=device.number
    )


def check_model(arch: str, number: int, folder: Path) -> graphpass.CheckReport:
    source, output = folder / "model.onnx", folder / "model.cuda.onnx"
    graphpass.optimize(source, output, target="cuda", arch=arch, check=False)
    inputs = sorted(folder.glob("inputs_*.npz"))
    return graphpass.check(source, output, inputs=inputs, provider="cuda", device=number)


def run_zoo(device: Device, folders: Sequence[Path], pool: ProcessPoolExecutor) -> Iterator[bool]:
    reports = list(pool.map(partial(check_model, device.arch, device.number), folders))
    print_header("Model", "Verdict", "Original, ms", "With the library", "Without it")
    for folder, report in zip(folders, reports, strict=True):
        models = [folder / "model.onnx", folder / "model.cuda.onnx"]
        original, bodies, *kernels = bench(device, models, folder / "inputs_0.npz", seconds=1.5)
        speedups = (f"{timing.speedup:.2f}" for timing in ([bodies, *kernels][-1], bodies))
        print_row(folder.name, report.verdict, f"{original.median * 1e3:.2f}", *speedups)
        if not report.passed:
            print(f"{folder.name}: {report.summary()}", file=sys.stderr)
        yield report.passed


def provider_works(number: int) -> bool:
    try:
        require_provider(Settings(provider="cuda", device=number))
    except graphpass.InputError as error:
        print(f"Nothing runs on onnxruntime's CUDA provider, because {error}")
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path, nargs="?", help="the folder that zoo.py wrote")
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: the first zoo")
    parser.add_argument("--device", type=int, default=0)
    arguments = parser.parse_args()
    # A process that has started CUDA cannot be forked.
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool,
    ):
        try:
            device = Device(arguments.device, Path(scratch))
        except RuntimeError as error:
            parser.error(str(error))
        print(f"{device.name} ({device.arch}), {cpu_name()}")
        has_provider = provider_works(device.number)
        trials = [(case, dtype) for case in (*CASES, *TIMED) for dtype in MAX_ERRORS]
        forms = pool.map(partial(build, device.arch, Path(scratch)), trials)
        built, checked = list(zip(trials, forms, strict=True)), len(CASES) * len(MAX_ERRORS)
        passed = [*check_cases(device, built[:checked]), check_huge(device, Path(scratch))]
        passed += time_cases(device, built[checked:], has_provider)
        if has_provider and arguments.zoo:
            passed += run_zoo(device, [arguments.zoo / n for n in arguments.names or ZOO], pool)
    print(f"\n{sum(passed)} of {len(passed)} agree.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
