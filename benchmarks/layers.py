"""Times a seeded sweep over the layers and sizes of real networks.

Each case is optimized without the check, compared with the original on the timed input, and timed
in turn with the original under ORT_ENABLE_ALL. The exit status is 1 if a case is wrong or fails.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import onnxruntime as ort
from layer_cases import DEFAULT_COUNT, KINDS, LayerCase, sweep
from measuring import cpu_name, print_header, print_row
from trials import MAX_ERROR, Form, error_of, optimized, time_sessions, trace_variants

NOT_SLOWER = 0.97
_SECOND_LOOK = 5
"""A case that looks slower is timed again for this many times as long."""
_WORST_SHOWN = 12


@dataclass(frozen=True)
class Result:
    name: str
    kind: str
    variants: list[str]
    original_seconds: float
    with_library: float
    without_library: float
    error: float


def measure(case: LayerCase, folder: Path, threads: int, seconds: float) -> Result:
    model, feed = case.net.model(), case.net.feed()
    ours = optimized(model, folder / f"{case.name}.onnx")
    forms = [Form(model.SerializeToString()), Form(ours.model)]
    if ours.library:
        forms.append(ours)
    for duration in (seconds, _SECOND_LOOK * seconds):
        # Where a session's buffers happen to lie affects its speed, so a second look has new ones.
        sessions = [form.open(threads) for form in forms]
        original, *others = time_sessions(sessions, feed, duration)
        speedups = [timing.speedup_over(original) for timing in others]
        if min(speedups) >= NOT_SLOWER:
            break
    expected, *results = (session.run(None, feed) for session in sessions)
    return Result(
        name=case.name,
        kind=case.kind,
        variants=ours.variants_run(),
        original_seconds=original.median,
        with_library=speedups[-1],
        without_library=speedups[0],
        error=max(error_of(result, expected) for result in results),
    )


def print_cases_header(title: str) -> None:
    print_header(title, "Variants", "Original, us", "With the library", "Without it")


def print_case(result: Result) -> None:
    figures = f"{result.with_library:.2f}", f"{result.without_library:.2f}"
    variants = " ".join(result.variants) or "none"
    print_row(result.name, variants, f"{result.original_seconds * 1e6:.1f}", *figures)


def _statistics(speedups: Sequence[float]) -> tuple[str, str, str]:
    share = sum(speedup >= NOT_SLOWER for speedup in speedups) / len(speedups)
    return f"{statistics.geometric_mean(speedups):.2f}", f"{share:.1%}", f"{min(speedups):.2f}"


def print_summary(results: Sequence[Result]) -> None:
    titles = f"At {NOT_SLOWER} or better", "Minimum"
    print_header("Kind", "Cases", "Mean with the library", *titles, "Mean without it", *titles)
    groups = {kind: [result for result in results if result.kind == kind] for kind in KINDS}
    for kind, group in (groups | {"All": list(results)}).items():
        if group:
            with_library = _statistics([result.with_library for result in group])
            without_library = _statistics([result.without_library for result in group])
            print_row(kind, len(group), *with_library, *without_library)
    print_cases_header("Worst with the library")
    for result in sorted(results, key=lambda result: result.with_library)[:_WORST_SHOWN]:
        print_case(result)
    print_cases_header("Worst without it")
    for result in sorted(results, key=lambda result: result.without_library)[:_WORST_SHOWN]:
        print_case(result)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="REGEX", help="only names that match one")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=DEFAULT_COUNT, help="before the filter")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each case")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    parser.add_argument("--keep", type=Path, help="a folder for the models and their libraries")
    parser.add_argument("--list", action="store_true", help="only print the names")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    pattern = re.compile("|".join(arguments.patterns))
    cases = [case for case in sweep(arguments.seed, arguments.count) if pattern.search(case.name)]
    if not cases:
        sys.exit("No case has such a name. --list prints them.")
    if arguments.list:
        print(*(case.name for case in cases), sep="\n")
        return 0

    trace_variants()
    results, failures = [], {}
    print_cases_header("Case")
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (arguments.keep or Path(scratch)).absolute()
            if arguments.keep:
                folder.mkdir(parents=True, exist_ok=True)
                original = case.net.model().SerializeToString()
                (folder / f"{case.name}.original.onnx").write_bytes(original)
            try:
                result = measure(case, folder, arguments.threads, arguments.seconds)
            except Exception as error:  # One broken case must not cost the figures of the others.
                failures[case.name] = f"{type(error).__name__}: {error}"
            else:
                results.append(result)
                print_case(result)
                if result.error > MAX_ERROR:
                    failures[case.name] = f"wrong by {result.error:.1e} of the largest value"
        if case.name in failures:
            print_row(case.name, "FAILED", "", "", "")

    setting = {
        "cpu": cpu_name(),
        "onnxruntime": ort.__version__,
        "threads": arguments.threads,
        "seed": arguments.seed,
    }
    if results:
        print_summary(results)
        print(f"\nThe largest error is {max(result.error for result in results):.1e}.")
    print(", ".join(f"{key}: {value}" for key, value in setting.items()))
    for name, reason in failures.items():
        print(f"FAILED {name}: {reason}")
    if arguments.json:
        report = setting | {"cases": [asdict(result) for result in results], "failures": failures}
        arguments.json.write_text(json.dumps(report, indent=1))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
