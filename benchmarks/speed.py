"""Speed-ups over the original under ORT_ENABLE_ALL. simplify.py makes the peers' outputs."""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
from measuring import model_folders, print_header, print_row, run_python, zoo_parser
from peak import multiply_adds, peak_loop
from peers import PEERS

import graphpass
from graphpass.errors import RunError
from graphpass.runtime.engine import Engine
from graphpass.runtime.setup import Feed, Setup
from graphpass.runtime.timing import Timing, time_interleaved

WITHOUT, WITH, VINO = "graphpass, no library", "graphpass", "OpenVINO"
COLUMNS = (*PEERS, VINO, WITHOUT, WITH)
ONE_SESSION = """
import sys, numpy, onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = 1
for library in sys.argv[3:]:
    options.register_custom_ops_library(library)
session = ort.InferenceSession(sys.argv[1], options)
for _ in range(2):
    session.run(None, dict(numpy.load(sys.argv[2])))
"""
Runner = Callable[[Feed], object]


def on_onnxruntime(model: Path, libraries: tuple[Path, ...], threads: int) -> Runner:
    engine = Engine()
    engine.open(0, Setup(model, libraries, optimized=True, threads=threads))
    return partial(engine.run, 0)


def on_openvino(model: Path) -> Runner:
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": 1,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    infer: Runner = (
        openvino.Core().compile_model(model, "CPU", settings).create_infer_request().infer
    )
    return infer


class Contest:
    """One model, in every form."""

    def __init__(self, folder: Path, arguments: argparse.Namespace) -> None:
        self.folder, self.arguments, self.source = folder, arguments, folder / "model.onnx"
        self.feeds = [dict(np.load(folder / f"inputs_{n}.npz")) for n in (0, 1)]
        self.output, library = folder / "model.opt.onnx", folder / "model.opt.so"
        with tempfile.TemporaryDirectory() as cache:
            os.environ["GRAPHPASS_CACHE_DIR"] = cache
            flag = "--strict" if arguments.check else "--no-check"
            self.cold = run_python("-m", "graphpass", "optimize", "--no-config", flag, self.source)
            assert self.cold.succeeded
            if arguments.check:
                report = graphpass.check(self.source, self.output, inputs=self.feeds)
                assert report.verdict == graphpass.Verdict.MATCH, report.summary()
        self.libraries = (library.absolute(),) if library.exists() else ()

    def runners(self, threads: int) -> dict[str, Runner]:
        return {
            "original": on_onnxruntime(self.source, (), threads),
            WITHOUT: on_onnxruntime(self.output, (), threads),
            WITH: on_onnxruntime(self.output, self.libraries, threads),
        }

    def rivals(self) -> dict[str, Runner]:
        """Those that load the model and run it."""
        makers = {p: partial(on_onnxruntime, self.folder / f"{p}.onnx", (), 1) for p in PEERS}
        found = {}
        for name, make in (makers | {VINO: partial(on_openvino, self.source)}).items():
            with contextlib.suppress(RunError, RuntimeError):
                (runner := make())(self.feeds[0])
                found[name] = runner
        return found

    def time(self, runners: dict[str, Runner], feed: Feed) -> dict[str, Timing]:
        calls = [partial(runner, feed) for runner in runners.values()]
        timings = time_interleaved(
            calls, self.arguments.seconds * len(calls), self.arguments.rounds
        )
        return dict(zip(runners, timings, strict=True))

    def memory_ratios(self) -> str:
        def peak(model: Path, *libraries: Path) -> float:
            inputs = self.folder / "inputs_0.npz"
            return run_python("-c", ONE_SESSION, model, inputs, *libraries).peak_megabytes

        before = peak(self.source)
        return (
            f"{peak(self.output, *self.libraries) / before:.2f}, {peak(self.output) / before:.2f}"
        )


def speedups(timings: dict[str, Timing]) -> dict[str, float]:
    return {name: timing.speedup_over(timings["original"]) for name, timing in timings.items()}


def plot(table: dict[str, dict[str, float]], path: Path) -> None:
    import matplotlib.pyplot as pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "graphpass"}
    names = sorted(table, key=lambda name: table[name][WITH])
    rows = [table[name] for name in names]
    figure, axes = pyplot.subplots(figsize=(7.5, 4.5), layout="constrained")
    axes.barh(names, [row[WITH] - 1 for row in rows], left=1, height=0.5, label=WITH)
    axes.plot([row[WITHOUT] for row in rows], names, "o", color="navy", label=WITHOUT)
    axes.plot(
        [max(row.get(p, 0) for p in PEERS) for row in rows],
        names,
        "x",
        color="grey",
        label="best peer",
    )
    axes.plot([row.get(VINO, np.nan) for row in rows], names, "d", color="orange", label=VINO)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("speed-up over onnxruntime's own optimizer, one thread")
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = zoo_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each form of a model")
    parser.add_argument("--rounds", type=int, default=5, help="at least")
    parser.add_argument("--check", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--plot", type=Path, help="an SVG file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        loop, loop_work = peak_loop(Path(scratch))

    table, further = {}, []
    print_header("Model", "Original, ms", *COLUMNS, "Share of peak", "Limit")
    for folder in model_folders(arguments):
        contest = Contest(folder, arguments)
        ours = contest.runners(threads=1)
        timings = contest.time(ours | contest.rivals(), contest.feeds[0])
        row = table[folder.name] = speedups(timings)
        (peak,) = time_interleaved([loop], 0.5)
        least = multiply_adds(contest.source, contest.feeds[0]) / loop_work * peak.median
        cells = (f"{row[name]:.2f}" if name in row else "failed" for name in COLUMNS)
        original = timings["original"].median
        # Integer products, and those in branches, are not counted.
        is_counted = least > original / 10
        bounds = (
            (f"{least / original * row[WITH]:.0%}", f"{original / least:.2f}")
            if is_counted
            else ("", "")
        )
        print_row(folder.name, f"{original * 1e3:.4g}", *cells, *bounds)

        second = speedups(contest.time(ours, contest.feeds[1]))
        del ours
        threaded = speedups(contest.time(contest.runners(threads=2), contest.feeds[0]))
        pairs = (f"{figures[WITH]:.2f}, {figures[WITHOUT]:.2f}" for figures in (second, threaded))
        costs = contest.memory_ratios(), f"{contest.cold.seconds:.0f}"
        further.append((folder.name, *pairs, *costs))
    means = (
        statistics.geometric_mean([row[n] for row in table.values() if n in row] or [1])
        for n in COLUMNS
    )
    print_row("Geometric mean", "", *(f"{mean:.2f}" for mean in means), "", "")
    titles = "Second input set", "Two threads", "Peak memory", "Cold optimize, s"
    print_header("With the library, and without", *titles)
    for line in further:
        print_row(*line)
    print(f"\nPeak: {2 * loop_work / peak.median / 1e9:.0f} GFLOPS. onnxruntime {ort.__version__}.")
    if arguments.plot:
        plot(table, arguments.plot)


if __name__ == "__main__":
    main()
