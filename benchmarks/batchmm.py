"""Measures where batchmm pays: python benchmarks/batchmm.py

Each figure is the speed with batching forced over the speed with the pass skipped, with the
library and without it.
"""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

import graphpass

COUNTS, ROWS, WIDTHS = (2, 4, 16), (1, 16, 128), (64, 512)
FORCED = {"batchmm": {"min_side": 2, "min_tree": 2}}

# For member n: its inputs, its nodes, and its weight.
FORMS: dict[str, Callable[[int], tuple[str, str, str]]] = {
    "shared left": lambda n: ("x", f"y{n} = MatMul (x, w{n})", f"w{n}"),
    "shared right": lambda n: (f"x{n}", f"y{n} = MatMul (x{n}, w)", "w"),
    "selected rows": lambda n: (
        "steps",
        f"t{n} = Constant <value_int = {n}> () x{n} = Gather (steps, t{n}) y{n} = MatMul (x{n}, w)",
        "w",
    ),
    "sum": lambda n: (f"x{n}", f"y{n} = MatMul (x{n}, w{n})", f"w{n}"),
}


def build(form: str, count: int, width: int) -> onnx.ModelProto:
    inputs, nodes, weights = zip(*map(FORMS[form], range(count)), strict=True)
    leading = f"{count}," * (form == "selected rows")
    declared = ", ".join(f"float[{leading}rows,{width}] {name}" for name in dict.fromkeys(inputs))
    combine = "Add" if form == "sum" else "Mul"
    chain = " ".join(
        f"z{n} = {combine} ({'z' if n > 1 else 'y'}{n - 1}, y{n})" for n in range(1, count)
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> g ({declared}) => (z{count - 1}) '
        f"{{ {' '.join(nodes)} {chain} }}"
    )
    random = np.random.default_rng(0)
    for name in dict.fromkeys(weights):
        data = random.standard_normal((width, width), np.float32) / width**0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    return model


def measure(form: str, count: int, width: int, folder: Path) -> list[str]:
    model = build(form, count, width)
    apart = graphpass.optimize(model, folder / "apart.onnx", skip="batchmm", check=False)
    batched = graphpass.optimize(model, folder / "batched.onnx", options=FORCED, check=False)
    cells = []
    for rows in ROWS:
        paths = [apart.output, batched.output]
        shape = (*[count] * (form == "selected rows"), rows, width)
        feed = {value.name: np.ones(shape, np.float32) for value in model.graph.input}
        timed = graphpass.bench(paths, inputs=feed, seconds=0.25, by_op=False)
        before, before_with, after, after_with = (result.speedup for result in timed)
        cells.append(f"{after_with / before_with:.2f}, {after / before:.2f}")
    return cells


def main() -> None:
    print(f"| Form | Width | Matmuls | {' | '.join(f'{rows} rows' for rows in ROWS)} |")
    print("| --- " * (3 + len(ROWS)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for form, width, count in itertools.product(FORMS, WIDTHS, COUNTS):
            cells = " | ".join(measure(form, count, width, Path(folder)))
            print(f"| {form} | {width} | {count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
