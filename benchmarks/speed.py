"""Speed-ups over the original under ORT_ENABLE_ALL. simplify.py makes the peers' outputs."""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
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
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.runtime.timing import Timing, time_interleaved

WITHOUT, WITH, VINO = "graphpass, no library", "graphpass", "OpenVINO"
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
    engine.open(0, SessionSetup(model, libraries, optimized=True, threads=threads))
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
        self.multiply_adds = multiply_adds(self.source, self.feeds[0])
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


def measure(contest: Contest) -> dict[str, float]:
    """One run of one model."""
    ours = contest.runners(threads=1)
    rivals = contest.rivals() if contest.arguments.rivals else {}
    timings = contest.time(ours | rivals, contest.feeds[0])
    figures = speedups(timings) | {"seconds": timings["original"].median}
    second = speedups(contest.time(ours, contest.feeds[1]))
    del ours, rivals
    threaded = speedups(contest.time(contest.runners(threads=2), contest.feeds[0]))
    for name in (WITH, WITHOUT):
        figures[f"{name}, second"], figures[f"{name}, threaded"] = second[name], threaded[name]
    print(contest.folder.name, {k: round(v, 4) for k, v in figures.items()}, file=sys.stderr)
    return figures


def print_speed(
    table: dict[str, dict[str, float]], runs: dict[str, list[dict[str, float]]], columns: list[str]
) -> None:
    print_header("Model", "Original, ms", *columns, "Range", "Share of peak", "Limit")
    for model, row in table.items():
        cells = (f"{row[name]:.2f}" if name in row else "failed" for name in columns)
        lowest, highest = (pick(run[WITH] for run in runs[model]) for pick in (min, max))
        # Integer products, and those in branches, are not counted.
        is_counted = row["limit"] < 10
        bounds = (
            (f"{row[WITH] / row['limit']:.0%}", f"{row['limit']:.2f}") if is_counted else ("", "")
        )
        spread = f"{lowest:.2f} to {highest:.2f}"
        print_row(model, f"{row['seconds'] * 1e3:.4g}", *cells, spread, *bounds)
    means = (
        statistics.geometric_mean([row[n] for row in table.values() if n in row] or [1])
        for n in columns
    )
    print_row("Geometric mean", "", *(f"{mean:.2f}" for mean in means), "", "", "")


def print_further(table: dict[str, dict[str, float]], contests: list[Contest]) -> None:
    titles = "Second input set", "Two threads", "Peak memory", "Cold optimize, s"
    print_header("With the library, and without", *titles)
    for contest in contests:
        row = table[contest.folder.name]
        pairs = (
            f"{row[f'{WITH}, {kind}']:.2f}, {row[f'{WITHOUT}, {kind}']:.2f}"
            for kind in ("second", "threaded")
        )
        print_row(
            contest.folder.name, *pairs, contest.memory_ratios(), f"{contest.cold.seconds:.0f}"
        )


def main() -> None:
    parser = zoo_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=1, help="for each form of a model")
    parser.add_argument("--rounds", type=int, default=5, help="at least")
    parser.add_argument("--runs", type=int, default=3, help="over all models; medians are shown")
    parser.add_argument("--check", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rivals", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--plot", type=Path, help="an SVG file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        loop, loop_work = peak_loop(Path(scratch))
    contests = [Contest(folder, arguments) for folder in model_folders(arguments)]
    # A busy neighbour can last for minutes, so a model's runs lie as far apart as they can.
    runs: dict[str, list[dict[str, float]]] = {contest.folder.name: [] for contest in contests}
    peak = 0.0
    for contest in contests * arguments.runs:
        runs[contest.folder.name].append(measure(contest))
        peak = max(peak, loop_work / time_interleaved([loop], 0.5)[0].median)
    table = {
        model: {key: statistics.median(run[key] for run in own) for key in own[0]}
        for model, own in runs.items()
    }
    for row, contest in zip(table.values(), contests, strict=True):
        row["limit"] = row["seconds"] * peak / max(contest.multiply_adds, 1)
    print_speed(table, runs, [*(*PEERS, VINO) * arguments.rivals, WITHOUT, WITH])
    print_further(table, contests)
    print(f"\nPeak: {2 * peak / 1e9:.0f} GFLOPS. onnxruntime {ort.__version__}.")
    if arguments.plot:
        plot(table, arguments.plot)


if __name__ == "__main__":
    main()
