"""Whether the budget of `--precision` holds on inputs that the search has not seen.

further_inputs.py makes the sets. The search gets the first few, or the zoo's own first set, and the
last 20 judge it. A set counts by its worst item. The exit status is 1 if over 5% of a model's sets
are outside the budget, or one is over 1.5 times it.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import cpu_name, print_header, print_row, zoo_parser
from trials import Form

import graphpass
from graphpass.verify.compare.budget import Budget
from graphpass.verify.compare.usage import budget_used

JUDGED = 20


def measure(model: Path, arguments: argparse.Namespace, folder: Path) -> bool:
    bits, given = arguments.precision, arguments.given
    sets, source = sorted(model.glob("further/*.npz")), model / "model.onnx"
    inputs = sets[:given] or [model / "inputs_0.npz"]
    result = graphpass.optimize(
        source, folder, precision=bits, max_error=arguments.max_error, inputs=inputs, check=False
    )
    report = result.precision
    assert report is not None
    ((name, allowed),) = report.max_error.items()
    sessions = [form.open(2) for form in (Form(source), Form(result.output, result.library))]
    shares = []
    for path in sets[-JUDGED:]:
        want, got = (session.run([name], dict(np.load(path)))[0] for session in sessions)
        shares.append(budget_used(Budget({None: allowed}), name, want, got, batch=0))
    lowest = sum(layer.share or 0 for layer in report.layers if layer.bits == bits)
    inside = sum(share <= 1 for share in shares)
    figures = (f"{n:.0%}" for n in (lowest, report.forecast or 0, np.median(shares), max(shares)))
    print_row(model.name, *figures, f"{inside} of {len(shares)}")
    return inside >= 0.95 * len(shares) and max(shares) <= 1.5


def main() -> int:
    parser = zoo_parser(__doc__)
    parser.add_argument("--precision", type=int, default=8)
    parser.add_argument("--max-error", type=float)
    parser.add_argument("--given", type=int, default=8, help="0 gives the zoo's own first set")
    arguments = parser.parse_args()
    names = arguments.names or sorted(path.parent.name for path in arguments.zoo.glob("*/further"))
    titles = "Forecast", "Median set", "Worst set", "Inside the budget"
    print_header("Model", f"Multiply-adds in {arguments.precision} bits", *titles)
    held = []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            held.append(measure(arguments.zoo / name, arguments, Path(scratch)))
    print(f"\n{cpu_name()}")
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
