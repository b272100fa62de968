"""Times the cases that each threshold decides, with the threshold at half, as it is, and doubled.

The figures are speed-ups over the threshold as it is. So it sits well where neither mean is clearly
over 1, and two means of exactly 1 say that these cases do not depend on it on this machine.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import re
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
from family_cases import cases_of
from layer_cases import sweep
from measuring import cpu_name, print_header, print_row
from trials import MAX_ERROR, Form, error_of, optimized, time_sessions

from graphpass.backends.cpu import build
from graphpass.backends.cpu.families.table import FAMILIES
from graphpass.runtime.setup import Feed

FACTORS = (0.5, 2.0)


@dataclass(frozen=True)
class Threshold:
    home: str
    """It is a file of `csrc`, or a module of graphpass."""
    name: str
    cases: str
    """This regular expression matches names in the sweep, and family cases as `FAMILY: NAME`."""
    threads: int = 1

    @property
    def is_in_c(self) -> bool:
        return self.home.endswith((".c", ".h"))


_CONVS = "^(1d|tcn|head|textcnn)-|^intconv[-:]"
_WINOGRAD = "^(1d|tcn)-"
_DENSE = "^(dense|1x1|strided|dilated|stem)-"
_TILED = r"^dense-.*-k3x3|^(residual|unet)-"
_CHAINS = "^(inverted|bottleneck|convnext|csp|fpn|unet)-"
_MATMULS = "^(matmul|mlp|transformer)-"
_LOOPS = "^(gate|rows|mapnorm)-"

THRESHOLDS = (
    Threshold("attention/spans.h", "GP_QUERY_BLOCK", "^attention-"),
    Threshold("attention/packed.h", "GP_PACKED_KEYS", r"^attention-.*-k\d{3}"),
    Threshold("attention/streamed.h", "GP_MAX_STREAMED_QUERIES", r"^attention-.*-q\d\d?-"),
    Threshold("attention/streamed.h", "GP_STREAMED_KEYS", r"^decoding-.*-k\d{4}"),
    Threshold("blockwise/gemv.h", "GP_MAX_GEMV_ROWS", "^blockwise[-:]"),
    Threshold("blockwise/gemv.h", "GP_GEMV_AHEAD", "^blockwise[-:]"),
    Threshold("conv/plan.h", "GP_TINY_POSITIONS", r"^(1d|transposed)-\d+x\d+x\d\d?-"),
    Threshold("conv/plan.h", "GP_MIN_BOX_POSITIONS", _CONVS),
    Threshold("conv/plan.h", "GP_MAX_BOX_POSITIONS", _CONVS),
    Threshold("conv/plan.h", "GP_SLAB_FLOATS", _CONVS),
    Threshold("conv/plan.h", "GP_BLOCK_FLOATS", _CONVS),
    Threshold("conv/plan.h", "GP_SLICE_DEPTH", _CONVS),
    Threshold("conv/plan.h", "GP_SLICE_SLAB_ROWS", _CONVS),
    Threshold("product/product.h", "GP_TASK_PRODUCTS", _MATMULS, threads=2),
    Threshold("groupquery/groupquery.c", "GP_TASK_FLOATS", "^groupquery[-:]", threads=2),
    Threshold("loops/epilogue.h", "GP_CACHED_FLOATS", "^matmul-.*residual|^(tcn|transformer)-"),
    Threshold("loops/across.h", "GP_SHORT_ROW", "^rows-"),
    Threshold("loops/across.h", "GP_SHORT_UNCACHED_ROW", "^rows-"),
    Threshold("loops/across.h", "GP_CACHED_ELEMENTS", "^rows-"),
    Threshold("loops/walk.h", "GP_STAGE_VECTORS", _LOOPS),
    Threshold("loops/sweep.c", "GP_SHORT_AXIS", _LOOPS),
    Threshold("loops/sweep.c", "GP_MIN_HOISTED_SAVING", "^gate-"),
    Threshold("loops/sweep.c", "GP_TASK_COST", _LOOPS, threads=2),
    Threshold("matmul/blocks.h", "GP_BLOCK_ROWS", _MATMULS),
    Threshold("matmul/blocks.h", "GP_BLOCK_COLUMNS", _MATMULS),
    Threshold("matmul/blocks.h", "GP_SLICE_DEPTH", _MATMULS),
    Threshold("matmul/blocks.h", "GP_PREFETCHED_FLOATS", _MATMULS),
    Threshold("product/integer.h", "GP_LINES_AHEAD", "^intmatmul[-:]"),
    Threshold("matmul/blocks.h", "GP_MAX_STREAMED_ROWS", "^halves-|^blockwise[-:]"),
    Threshold("recurrence/recurrence.c", "GP_TILE_ROWS", "^recurrence: "),
    Threshold("recurrence/recurrence.c", "GP_TILE_COLUMNS", "^recurrence: "),
    Threshold("recurrence/recurrence.c", "GP_TILE_DEPTH", "^recurrence: "),
    Threshold("recurrence/recurrence.c", "GP_MEMBER_PRODUCTS", "^recurrence: ", threads=2),
    Threshold("region/chain.h", "GP_BAND_FLOATS", _CHAINS),
    Threshold("region/chain.h", "GP_CACHED_IMAGE", _CHAINS),
    Threshold("region/chain.h", "GP_CHAIN_WEIGHTS", _CHAINS),
    Threshold("region/depthwise.c", "GP_DEPTHWISE_FLOATS", "^(depthwise|inverted)-"),
    Threshold("region/direct.h", "GP_DIRECT_ROWS", _DENSE),
    Threshold("region/direct.h", "GP_DIRECT_DEPTH", _DENSE),
    Threshold("region/direct.h", "GP_BLOCK_FLOATS", "^(stem|strided)-"),
    Threshold("region/direct.h", "GP_SHORT_RUN", _DENSE),
    Threshold("region/direct.h", "GP_CACHED_BLOCK", "^(grouped|bottleneck)-"),
    Threshold("region/layer.h", "GP_LEAST_PIXELS", _CHAINS),
    Threshold("region/layer.h", "GP_LEAST_PIXELS_UNCACHED", _CHAINS),
    Threshold("region/layer.h", "GP_CACHED_WEIGHTS", _CHAINS),
    Threshold("region/moves.c", "GP_MOVED_PIXELS", "^(1x1|depthwise)-"),
    Threshold("region/winograd.h", "GP_WINOGRAD_DEPTH", _TILED),
    Threshold("region/winograd.h", "GP_KEPT_TRANSFORMS", _TILED),
    Threshold("region/winograd.h", "GP_TILES_IF_KEPT", _TILED),
    Threshold("region/winograd.h", "GP_TILES_IF_NOT_KEPT", _TILED),
    Threshold("region/winograd.h", "GP_PATCH_COST", _TILED),
    Threshold("region/winograd.h", "GP_TILE_COST", _TILED),
    Threshold("region/winograd.h", "GP_WEIGHTS_COST", _TILED),
    Threshold("rotary/rotary.c", "GP_TASK_FLOATS", "^rotary[-:]", threads=2),
    Threshold("simd/prefetch.h", "GP_MAX_LINES_AT_ONCE", _MATMULS),
    Threshold("simd/tuning.h", "GP_MIN_WINOGRAD_POSITIONS", _WINOGRAD),
    Threshold("backends.cpu.emit", "_COSTLY_PRIMITIVE_COST", _LOOPS, threads=2),
    Threshold("backends.cpu.families.conv", "_CONVS_PER_LAYOUT_CHANGE", "^(grouped|head)-"),
    Threshold("backends.cpu.families.conv", "_MIN_PANEL_FILTERS", "^(grouped|head)-"),
    Threshold("backends.cpu.families.conv", "_MIN_WINOGRAD_CHANNELS", _WINOGRAD),
    Threshold("backends.cpu.families.conv", "_MIN_SAVED_PRODUCTS", _WINOGRAD),
    Threshold("backends.cpu.families.conv_costs", "_MIN_PRODUCTS_PER_COPY", "^transposed-"),
    Threshold("backends.cpu.families.conv_costs", "_TURN_COST", _DENSE),
    Threshold("backends.cpu.families.conv_costs", "_ROW_COST", _DENSE),
    Threshold("backends.cpu.families.conv_costs", "_LEAST_REGION_FILTERS", _DENSE),
    Threshold("backends.cpu.families.conv_costs", "_UNKNOWN_SIDE", _DENSE),
    Threshold("backends.cpu.families.region.layers", "MIN_FILTERS", "^(grouped|head)-"),
    Threshold("backends.cpu.families.windows", "_MIN_SUBNORMAL_SHARE", "^conv: subnormal"),
    Threshold("backends.cpu.families.matmul", "_CACHED_WEIGHTS", "^matmul: two recurrent"),
    Threshold("passes.linear.batchmm.policy", "_LONE_ROWS", "^transformer-"),
    Threshold("passes.linear.batchmm.policy", "_FEW_ROWS", "^transformer-"),
    Threshold("passes.linear.batchmm.policy", "_LARGE_MATRIX", "^transformer-"),
)


@dataclass(frozen=True)
class Trial:
    """A case of the sweep, or of a family."""

    name: str
    model: Callable[[], onnx.ModelProto]
    feed: Callable[[], Feed]
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def all_trials(seed: int) -> list[Trial]:
    trials = [Trial(case.name, case.net.model, case.net.feed) for case in sweep(seed)]
    for family in FAMILIES:
        trials += [
            Trial(f"{family}: {c.name}", c.model, c.feed, c.options) for c in cases_of(family)
        ]
    return trials


def decided_by(threshold: Threshold, trials: list[Trial], count: int) -> list[Trial]:
    """Return up to `count` of the threshold's cases, taken evenly from all of them."""
    matching = [trial for trial in trials if re.search(threshold.cases, trial.name)]
    count = min(count, len(matching))
    return [matching[index * len(matching) // count] for index in range(count)]


@contextlib.contextmanager
def scaled(threshold: Threshold, factor: float) -> Iterator[None]:
    """Within it, graphpass works with the threshold scaled. Its files stay as they are."""
    if not threshold.is_in_c:
        module = importlib.import_module(f"graphpass.{threshold.home}")
        value = _scaled_value(getattr(module, threshold.name), factor)
        with mock.patch.object(module, threshold.name, value):
            yield
        return
    with tempfile.TemporaryDirectory() as scratch:
        sources = shutil.copytree(build._CSRC, Path(scratch, "csrc"))
        file = sources / threshold.home
        file.write_text(scaled_source(file.read_text(), threshold.name, factor))
        with mock.patch.object(build, "_CSRC", sources):
            yield


def scaled_source(source: str, name: str, factor: float) -> str:
    """Scale an enum constant, in each of its definitions for the instruction sets."""
    numerator, denominator = factor.as_integer_ratio()
    result, count = re.subn(
        rf"\b{name} = ([^,}}\n]+?)(?=\s*(?:[,}}\n]|/\*))",
        rf"{name} = (\1) * {numerator} / {denominator}",
        source,
    )
    if not count:
        raise LookupError(f"there is no enum constant {name}")
    return result


def _scaled_value(value: Any, factor: float) -> Any:
    if isinstance(value, dict):
        return {key: _scaled_value(item, factor) for key, item in value.items()}
    return type(value)(value * factor)


def _contents(form: Form) -> list[bytes]:
    return [path.read_bytes() for path in (form.model, form.library) if isinstance(path, Path)]


def measure(threshold: Threshold, trial: Trial, seconds: float) -> list[float]:
    """Return the speed-up at each factor. It is exactly 1 where that changes no file."""
    model, feed = trial.model(), trial.feed()
    expected = Form(model.SerializeToString()).open(threshold.threads).run(None, feed)
    with tempfile.TemporaryDirectory() as scratch:
        forms = {1.0: optimized(model, Path(scratch, "as-is.onnx"), trial.options)}
        for index, factor in enumerate(FACTORS):
            with scaled(threshold, factor):
                form = optimized(model, Path(scratch, f"scaled-{index}.onnx"), trial.options)
            if _contents(form) != _contents(forms[1.0]):
                forms[factor] = form
        sessions = {factor: form.open(threshold.threads) for factor, form in forms.items()}
        for factor, session in sessions.items():
            if error_of(session.run(None, feed), expected) > MAX_ERROR:
                raise ArithmeticError(f"the results are wrong at {factor} times the threshold")
        if len(sessions) == 1:
            return [1.0] * len(FACTORS)
        timings = dict(zip(forms, time_sessions([*sessions.values()], feed, seconds), strict=True))
    return [timings.get(factor, timings[1.0]).speedup_over(timings[1.0]) for factor in FACTORS]


def report(threshold: Threshold, trials: list[Trial], seconds: float) -> None:
    print_header(f"{threshold.name} in {threshold.home}", "At half", "Doubled")
    rows = []
    for trial in trials:
        try:
            rows.append(measure(threshold, trial, seconds))
        except Exception as error:  # Not every threshold can take every value.
            print_row(trial.name, "failed", error)
        else:
            print_row(trial.name, *(f"{speedup:.2f}" for speedup in rows[-1]))
    means = (statistics.geometric_mean(column) for column in zip(*rows, strict=True))
    print_row("Geometric mean", *(f"{mean:.3f}" for mean in means))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="REGEX", help="of a name or of its file")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep")
    parser.add_argument("--count", type=int, default=8, help="the most cases for each threshold")
    parser.add_argument("--seconds", type=float, default=0.6, help="for each case")
    arguments = parser.parse_args()
    pattern = re.compile("|".join(arguments.patterns))
    chosen = [row for row in THRESHOLDS if pattern.search(row.name) or pattern.search(row.home)]
    if not chosen:
        parser.error("no threshold has such a name")
    trials = all_trials(arguments.seed)
    for threshold in chosen:
        report(threshold, decided_by(threshold, trials, arguments.count), arguments.seconds)
    print(f"\n{cpu_name()}")


if __name__ == "__main__":
    main()
