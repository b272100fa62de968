"""Speed against error, for graphpass at each precision and for the peers that people use for it.

graphpass chooses on the first input set, on which all are timed. Errors are those of the second.
The exit status is 1 if one of graphpass's is over twice its budget.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
from measuring import cpu_name, print_header, print_row, zoo_parser
from trials import Form
from unread import on_ctranslate2

import graphpass
from graphpass.formats.load import load_model
from graphpass.formats.save import save_model
from graphpass.runtime.setup import Feed
from graphpass.runtime.timing import time_interleaved
from graphpass.verify.compare.difference import error_of
from graphpass.verify.draws import fix_draws, random_names

MODELS = """minilm distilbert distilgpt2-legacy smollm2-135m whisper-tiny-encoder resnet-50
    ppocr-det piper detector convnext-tiny""".split()
BUDGETS = {16: 0.002, 8: 0.05}
Runner = Callable[[Feed], list[object]]


@dataclass
class Figures:
    speedup: float
    error: float
    without_library: float = np.nan
    two_threads: float = np.nan
    seconds: float = np.nan
    megabytes: float = np.nan


def runner(form: Form, threads: int = 1) -> Runner:
    return partial(form.open(threads).run, None)


def with_fixed_draws(source: Path, folder: Path) -> Path:
    """Random ops would differ from run to run, by more than any precision does."""
    model = load_model(source)
    if not (names := random_names(model)):
        return source
    fix_draws(model, names)
    return save_model(model, folder / "fixed.onnx")[-1]


def peers_for(source: Path, folder: Path) -> dict[str, Runner]:
    peers: dict[str, Runner] = {}
    for make in (partial(on_int8, source, folder), partial(on_openvino, source)):
        try:
            peers |= make()
        except Exception as error:  # A peer that fails on a model has no point in the plot.
            print(f"{make.func.__name__} fails: {str(error)[:100]}", file=sys.stderr)
    return peers


def on_int8(source: Path, folder: Path) -> dict[str, Runner]:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, folder / "int8.onnx")
    return {"onnxruntime, int8": runner(Form(folder / "int8.onnx"))}


def on_openvino(source: Path) -> dict[str, Runner]:
    """It computes in bfloat16 by default, on a CPU that has that."""
    import openvino

    settings = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    compiled = openvino.Core().compile_model(source, "CPU", settings)
    request, kind = (
        compiled.create_infer_request(),
        compiled.get_property("INFERENCE_PRECISION_HINT"),
    )
    return {f"OpenVINO, {kind.get_type_name()}": lambda feed: list(request.infer(feed).to_tuple())}


def embedder_in_ctranslate2(zoo: Path) -> dict[str, Runner]:
    """It gives the state of each token, whose mean is taken here."""
    encode = on_ctranslate2(zoo, 1, "int8")

    def embed(feed: Feed) -> list[object]:
        states, mask = np.array(encode(feed).last_hidden_state), feed["attention_mask"][..., None]
        sums = np.where(mask, states, 0).sum(axis=1)
        return [sums / np.linalg.norm(sums, axis=1, keepdims=True)]

    return {"CTranslate2, int8": embed}


def speedups(runners: dict[str, Runner], feed: Feed, seconds: float) -> dict[str, float]:
    timings = time_interleaved([partial(run, feed) for run in runners.values()], seconds, 3)
    return {name: t.speedup_over(timings[0]) for name, t in zip(runners, timings, strict=True)}


def measure(model: Path, folder: Path, arguments: argparse.Namespace) -> dict[str, Figures]:
    first, second = (dict(np.load(model / f"inputs_{n}.npz")) for n in (0, 1))
    source, forms, costs = with_fixed_draws(model / "model.onnx", folder), {}, {}
    for bits in (32, *BUDGETS):
        start = time.perf_counter()
        result = graphpass.optimize(
            source, folder / f"{bits}.onnx", precision=bits, inputs=first, check=False
        )
        name = f"graphpass, {bits}"
        forms[name] = Form(result.output, result.library)
        costs[name] = time.perf_counter() - start, result.bytes_after / 1e6

    runners = {"original": runner(Form(source))} | {n: runner(f) for n, f in forms.items()}
    runners |= peers_for(source, folder) if arguments.peers else {}
    if arguments.peers and model.name == "embedder":
        runners |= embedder_in_ctranslate2(arguments.zoo)
    expected = runners["original"](second)
    figures = {
        name: Figures(speedup, max(map(error_of, expected, runners[name](second))))
        for name, speedup in speedups(runners, first, arguments.seconds).items()
        if name != "original"
    }
    runners = {"original": runners["original"]}
    runners |= {name: runner(Form(form.model)) for name, form in forms.items()}
    without = speedups(runners, first, arguments.seconds)
    runners = {name: runner(form, 2) for name, form in ({"original": Form(source)} | forms).items()}
    threaded = speedups(runners, first, arguments.seconds)
    for name in forms:
        own = figures[name]
        own.without_library, own.two_threads = without[name], threaded[name]
        own.seconds, own.megabytes = costs[name]
    return figures


def plot(table: dict[str, dict[str, Figures]], path: Path) -> None:
    import matplotlib.pyplot as pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "graphpass"}
    figure, axes = pyplot.subplots(figsize=(7.5, 4.5), layout="constrained")
    names = dict.fromkeys(name for row in table.values() for name in row)
    for name, marker in zip(names, "osDx+", strict=False):
        points = [row[name] for row in table.values() if name in row]
        errors = np.clip([point.error for point in points], 1e-7, 1)
        axes.semilogx(errors, [point.speedup for point in points], marker, label=name)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xlabel(f"relative L2 error on the second input set\n{cpu_name()}")
    axes.set_ylabel("speed-up over the original, one thread")
    axes.legend(loc="upper left")
    figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = zoo_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each timing")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--plot", type=Path, help="an SVG file")
    arguments = parser.parse_args()
    titles = "Speed-up", "Error", "Without the library", "Two threads", "Optimize, s", "MB"
    print_header("Model", "Form", *titles)
    table = {}
    for model in arguments.names or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            table[model] = measure(arguments.zoo / model, Path(scratch), arguments)
        for name, own in table[model].items():
            cells = map(format, vars(own).values(), (".2f", ".1e", ".2f", ".2f", ".0f", ".0f"))
            print_row(model, name, *(cell.replace("nan", "") for cell in cells))
    for name in dict.fromkeys(name for row in table.values() for name in row):
        rows = [row[name] for row in table.values() if name in row]
        means = (
            f"{statistics.geometric_mean(getattr(row, key) for row in rows):.2f}".replace("nan", "")
            for key in ("speedup", "without_library", "two_threads")
        )
        worst = f"{max(row.error for row in rows):.1e}"
        print_row(f"Mean of {len(rows)}, and worst error", name, next(means), worst, *means, "", "")
    print(f"\n{cpu_name()}. onnxruntime {ort.__version__}.")
    if arguments.plot:
        plot(table, arguments.plot)
    errors = (
        (row[f"graphpass, {n}"].error, e) for row in table.values() for n, e in BUDGETS.items()
    )
    return 0 if all(error <= 2 * budget for error, budget in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
