"""Times each case of the kernel families: python benchmarks/families.py [FAMILY...]

Each speed-up is over the original under ORT_ENABLE_ALL, with the three timed in turn.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from family_cases import Case, cases_of
from measuring import print_header, print_row

import graphpass
from graphpass.backends.cpu.families.table import FAMILIES


def measure(case: Case, threads: int, seconds: float) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        model, output = case.model(), Path(folder, "case.onnx")
        graphpass.optimize(model, output, options=case.options, inputs=case.feed(), measure=False)
        original, bodies, kernels = graphpass.bench(
            [model, output],
            inputs=case.feed(),
            threads=threads,
            seconds=seconds,
            by_op=False,
            trust_library=True,
        )
    return [f"{original.median * 1e6:.1f}", f"{kernels.speedup:.2f}", f"{bodies.speedup:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="default: every family")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(FAMILIES):
        parser.error(f"there is no family {min(unknown)!r}. Choose from: {', '.join(FAMILIES)}")
    print_header("Variants", "Case", "Original, us", "With the library", "Without it")
    for family in arguments.families or FAMILIES:
        for case in cases_of(family):
            figures = measure(case, arguments.threads, arguments.seconds)
            print_row(", ".join(sorted(case.variants)), case.name, *figures)


if __name__ == "__main__":
    main()
