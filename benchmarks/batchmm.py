"""Measures where batchmm pays: python benchmarks/batchmm.py

Each figure is the speed with batching forced over the speed with the pass skipped, with the
library and without it.
"""

from __future__ import annotations

import itertools
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx

import graphpass

COUNTS, ROWS, WIDTHS = (2, 4, 16), (1, 16, 128), (64, 512)
FORCED = {"batchmm": {"min_side": 2, "min_tree": 2}}

# The n-th matmul of each form. Names with an x or a g are inputs, and those with a w are weights.
FORMS = {
    "shared left": "y# = MatMul (x, w#)",
    "shared right": "y# = MatMul (x#, w)",
    "selected rows": "t# = Constant <value_int = #> () r# = Gather (xs, t#) y# = MatMul (r#, w)",
    "sum": "y# = MatMul (x#, w#)",
    "sum over rows": "y# = MatMul (g#, x#)",
}


def build(form: str, count: int, width: int, rows: int) -> onnx.ModelProto:
    combine = "Add" if form.startswith("sum") else "Mul"
    nodes = [FORMS[form].replace("#", str(n)) for n in range(count)]
    nodes += [
        "z0 = Identity (y0)",
        *(f"z{n} = {combine} (z{n - 1}, y{n})" for n in range(1, count)),
    ]
    body = " ".join(nodes)
    shapes = {"x": [rows, width], "g": [width, rows], "xs": [count, rows, width]}
    inputs = dict(re.findall(r"\b((xs|x|g)\d*)\b", body))
    declared = ", ".join(f"float{shapes[kind]} {name}" for name, kind in inputs.items())
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> main ({declared}) => (z{count - 1}) {{ {body} }}'
    )
    random = np.random.default_rng(0)
    for name in dict.fromkeys(re.findall(r"\bw\d*\b", body)):
        data = random.standard_normal((width, width), np.float32) / width**0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    return model


def measure(model: onnx.ModelProto, folder: Path) -> str:
    apart = graphpass.optimize(model, folder / "apart.onnx", skip="batchmm", check=False)
    batched = graphpass.optimize(model, folder / "batched.onnx", options=FORCED, check=False)
    timed = graphpass.bench([apart.output, batched.output], seconds=0.2, by_op=False)
    before, after = (
        [t.median for t in timed if t.model == str(r.output)] for r in (batched, apart)
    )
    return f"{after[-1] / before[-1]:.2f}, {after[0] / before[0]:.2f}"


def main() -> None:
    print(f"| Form | Width | Matmuls | {' | '.join(f'{rows} rows' for rows in ROWS)} |")
    print("| --- " * (3 + len(ROWS)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for form, width, count in itertools.product(FORMS, WIDTHS, COUNTS):
            cells = " | ".join(measure(build(form, count, width, r), Path(folder)) for r in ROWS)
            print(f"| {form} | {width} | {count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
