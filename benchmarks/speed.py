"""Speed-ups over the original under ORT_ENABLE_ALL. simplify.py makes the peers' outputs.

Each optimized model is first compared with its original on both input sets. The exit status is 1
unless all of them match.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime as ort
from deployed import DEPLOYED
from measuring import cpu_name, model_folders, print_header, print_row, run_python, zoo_parser
from peak import multiply_adds, peak_loop
from peers import PEERS
from served import SERVED
from zoo import ZOO

import graphpass
from graphpass.runtime.engine import Engine
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.runtime.timing import Timing, time_interleaved

ZOOS = {"the first zoo": ZOO, "the second zoo": DEPLOYED, "the third zoo": SERVED}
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
ONE_OPENVINO_RUN = """
import sys, numpy, openvino
openvino.Core().compile_model(sys.argv[1], "CPU")(dict(numpy.load(sys.argv[2])))
"""
Runner = Callable[[Feed], object]
Table = dict[str, dict[str, float]]
"""It holds each model's figures by their names."""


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
        library.unlink(missing_ok=True)
        self.optimize_seconds = self._optimize()
        self.libraries = (library.absolute(),) if library.exists() else ()
        report = graphpass.check(self.source, self.output, inputs=self.feeds, trust_library=True)
        self.verdict = report.verdict
        if self.verdict != graphpass.Verdict.MATCH:
            print(f"{folder.name}: {report.summary()}", file=sys.stderr)
        self.multiply_adds = multiply_adds(self.source, self.feeds[0]) if arguments.peak else 0
        self.rivals = self._working_rivals() if arguments.rivals else {}

    def _optimize(self) -> float:
        flag = "--strict" if self.arguments.check else "--no-check"
        with tempfile.TemporaryDirectory() as empty:
            cache = {"GRAPHPASS_CACHE_DIR": empty} if self.arguments.cold else {}
            with mock.patch.dict(os.environ, cache):
                cost = run_python("-m", "graphpass", "optimize", "--no-config", flag, self.source)
        if not cost.succeeded:
            sys.exit(f"`graphpass optimize {flag} {self.source}` failed")
        return cost.seconds

    def _working_rivals(self) -> dict[str, Callable[[], Runner]]:
        """Each is tried in a process of its own, since it may crash on the model."""
        inputs = self.folder / "inputs_0.npz"
        found: dict[str, Callable[[], Runner]] = {}
        for peer in PEERS:
            model = self.folder / f"{peer}.onnx"
            if run_python("-c", ONE_SESSION, model, inputs).succeeded:
                found[peer] = partial(on_onnxruntime, model, (), 1)
        if run_python("-c", ONE_OPENVINO_RUN, self.source, inputs).succeeded:
            found[VINO] = partial(on_openvino, self.source)
        return found

    def runners(self, threads: int) -> dict[str, Runner]:
        return {
            "original": on_onnxruntime(self.source, (), threads),
            WITHOUT: on_onnxruntime(self.output, (), threads),
            WITH: on_onnxruntime(self.output, self.libraries, threads),
        }

    def time(self, runners: dict[str, Runner], feed: Feed) -> dict[str, Timing]:
        calls = [partial(runner, feed) for runner in runners.values()]
        timings = time_interleaved(
            calls, self.arguments.seconds * len(calls), self.arguments.rounds
        )
        return dict(zip(runners, timings, strict=True))

    def memory_ratios(self) -> list[str]:
        def peak(model: Path, *libraries: Path) -> float:
            inputs = self.folder / "inputs_0.npz"
            return run_python("-c", ONE_SESSION, model, inputs, *libraries).peak_megabytes

        before = peak(self.source)
        return [f"{peak(self.output, *own) / before:.2f}" for own in (self.libraries, ())]


def speedups(timings: dict[str, Timing]) -> dict[str, float]:
    return {name: timing.speedup_over(timings["original"]) for name, timing in timings.items()}


def zoo_number(model: str) -> int:
    return next((n for n, zoo in enumerate(ZOOS.values()) if model in zoo), len(ZOOS))


def zoo_means(table: Table) -> Table:
    """Return the geometric means of each zoo, and of all. A rival that failed counts as 1."""

    def means(models: Iterable[str]) -> dict[str, float]:
        rows = [table[model] for model in models]
        keys = {key for row in rows for key in row}
        return {key: statistics.geometric_mean(row.get(key, 1) for row in rows) for key in keys}

    groups = {title: models for title, zoo in ZOOS.items() if (models := table.keys() & zoo)}
    if set(table) not in groups.values():
        groups["all"] = set(table)
    return {f"Mean of {title} ({len(models)})": means(models) for title, models in groups.items()}


def plot(table: Table, path: Path) -> None:
    import matplotlib.pyplot as pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "graphpass"}
    means = zoo_means(table)
    models = sorted(table, key=lambda name: (zoo_number(name), -table[name][WITH]))
    names = [*models, *means]
    rows = [(table | means)[name] for name in names]
    figure, axes = pyplot.subplots(figsize=(7.5, 1.2 + 0.27 * len(names)), layout="constrained")
    axes.barh(names, [row[WITH] - 1 for row in rows], left=1, height=0.5, label=WITH)
    axes.plot([row[WITHOUT] for row in rows], names, "o", color="navy", label=WITHOUT)
    best_peers = [max((row[p] for p in PEERS if p in row), default=np.nan) for row in rows]
    if not np.isnan(best_peers).all():
        axes.plot(best_peers, names, "x", color="grey", label="best peer")
    if any(VINO in row for row in rows):
        axes.plot([row.get(VINO, np.nan) for row in rows], names, "d", color="orange", label=VINO)
    axes.axvline(1, color="black", linewidth=0.8)
    for boundary in {sum(zoo_number(name) <= n for name in table) for n in range(len(ZOOS))} - {0}:
        axes.axhline(boundary - 0.5, color="lightgrey", linewidth=0.8)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_xlabel(f"speed-up over onnxruntime's own optimizer, one thread\n{cpu_name()}")
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})


def measure(contest: Contest) -> dict[str, float]:
    """One run of one model."""
    ours = contest.runners(threads=1)
    rivals = {name: make() for name, make in contest.rivals.items()}
    timings = contest.time(ours | rivals, contest.feeds[0])
    figures = speedups(timings) | {"seconds": timings["original"].median}
    if contest.arguments.further:
        second = speedups(contest.time(ours, contest.feeds[1]))
        del ours, rivals
        threaded = speedups(contest.time(contest.runners(threads=2), contest.feeds[0]))
        for name in (WITH, WITHOUT):
            figures[f"{name}, second"], figures[f"{name}, threaded"] = second[name], threaded[name]
    print(contest.folder.name, {k: round(v, 4) for k, v in figures.items()}, file=sys.stderr)
    return figures


def print_speed(table: Table, runs: dict[str, list[dict[str, float]]], columns: list[str]) -> None:
    print_header("Model", "Original, ms", *columns, "Range", "Share of peak", "Limit")
    for model, row in table.items():
        cells = (f"{row[name]:.2f}" if name in row else "failed" for name in columns)
        lowest, highest = (pick(run[WITH] for run in runs[model]) for pick in (min, max))
        bounds = ("", "")
        # Integer products, and those in branches, are not counted.
        if row.get("limit", np.inf) < 10:
            bounds = f"{row[WITH] / row['limit']:.0%}", f"{row['limit']:.2f}"
        spread = f"{lowest:.2f} to {highest:.2f}"
        print_row(model, f"{row['seconds'] * 1e3:.4g}", *cells, spread, *bounds)
    for title, row in zoo_means(table).items():
        cells = (f"{row[name]:.2f}" if name in row else "failed" for name in columns)
        print_row(title, "", *cells, "", "", "")


def print_further(table: Table, contests: list[Contest], arguments: argparse.Namespace) -> None:
    def pairs(row: dict[str, float]) -> list[str]:
        if not arguments.further:
            return [""] * 4
        return [
            f"{row[f'{form}, {kind}']:.2f}"
            for kind in ("second", "threaded")
            for form in (WITH, WITHOUT)
        ]

    optimizing = "Cold optimize, s" if arguments.cold else "Optimize, s"
    kinds = "Second input set", "Two threads", "Peak memory"
    titles = (title for kind in kinds for title in (kind, "Without the library"))
    print_header("Model", *titles, optimizing, "Numerics")
    for contest in contests:
        name, seconds = contest.folder.name, f"{contest.optimize_seconds:.0f}"
        memory = contest.memory_ratios() if arguments.memory else ["", ""]
        print_row(name, *pairs(table[name]), *memory, seconds, contest.verdict.value)
    if arguments.further:
        for title, row in zoo_means(table).items():
            print_row(title, *pairs(row), "", "", "", "")


def parse_arguments() -> argparse.Namespace:
    parser = zoo_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=1, help="for each form of a model")
    parser.add_argument("--rounds", type=int, default=5, help="at least")
    parser.add_argument("--runs", type=int, default=3, help="over all models; medians are shown")
    parser.add_argument("--plot", type=Path, help="an SVG file")
    switches = {
        "check": "optimize with its check and its guard",
        "rivals": "time the peers' outputs and OpenVINO",
        "further": "time the second input set, and two threads",
        "peak": "compare with the core's peak",
        "memory": "measure each session's peak memory",
        "cold": "optimize with an empty cache of builds",
    }
    for name, meaning in switches.items():
        action = argparse.BooleanOptionalAction
        parser.add_argument(f"--{name}", action=action, default=True, help=meaning)
    parser.add_argument("--quick", action="store_true", help="one run, with every switch off")
    if parser.parse_args().quick:
        parser.set_defaults(runs=1, **dict.fromkeys(switches, False))
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    folders = sorted(model_folders(arguments), key=lambda folder: zoo_number(folder.name))
    contests = [Contest(folder, arguments) for folder in folders]
    if arguments.peak:
        with tempfile.TemporaryDirectory() as scratch:
            loop, loop_work = peak_loop(Path(scratch))
    # A busy neighbour can last for minutes, so a model's runs lie as far apart as they can.
    runs: dict[str, list[dict[str, float]]] = {contest.folder.name: [] for contest in contests}
    peak = 0.0
    for contest in contests * arguments.runs:
        runs[contest.folder.name].append(measure(contest))
        if arguments.peak:
            peak = max(peak, loop_work / time_interleaved([loop], 0.5)[0].median)
    table = {
        model: {key: statistics.median(run[key] for run in own) for key in own[0]}
        for model, own in runs.items()
    }
    for row, contest in zip(table.values(), contests, strict=True):
        if contest.multiply_adds:
            row["limit"] = row["seconds"] * peak / contest.multiply_adds
    print_speed(table, runs, [*(*PEERS, VINO) * arguments.rivals, WITHOUT, WITH])
    print_further(table, contests, arguments)
    print(f"\n{cpu_name()}. onnxruntime {ort.__version__}.")
    if arguments.peak:
        print(f"Peak: {2 * peak / 1e9:.0f} GFLOPS.")
    if arguments.plot:
        plot(table, arguments.plot)
    return 0 if all(contest.verdict == graphpass.Verdict.MATCH for contest in contests) else 1


if __name__ == "__main__":
    sys.exit(main())
