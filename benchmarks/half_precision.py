"""The size and the error of models in float16, with every value rounded.

graphpass chooses on the first input set, and the error is that of the second. t5-small's encoder
is exported first, as its norms overflow. The exit status is 1 if a model is outside its budget.
"""

from __future__ import annotations

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import zoo
from measuring import print_header, print_row, zoo_parser

import graphpass

T5 = "t5-small-encoder"
MODELS = f"""{T5} smollm2-135m distilgpt2-legacy distilbert embedder whisper-tiny-encoder
    resnet-50 ppocr-det""".split()
BUDGET = 0.01


def measure(model: Path, folder: Path) -> bool:
    source, start = model / "model.onnx", time.perf_counter()
    result = graphpass.optimize(
        source, folder, precision=16, target="portable", inputs=model / "inputs_0.npz"
    )
    seconds = time.perf_counter() - start
    check = graphpass.check(source, result.output, inputs=model / "inputs_1.npz", max_error=BUDGET)
    rounded = [run for run in check.runs if run.every_value_rounded] or check.runs
    error = max(output.error or 0 for run in rounded for output in run.outputs)
    assert result.precision is not None
    bits = [layer.bits for layer in result.precision.layers]
    size = f"{result.bytes_after / result.bytes_before:.1%}"
    print_row(model.name, size, bits.count(16), bits.count(32), f"{error:.1e}", f"{seconds:.0f}")
    return check.passed


def main() -> int:
    arguments = zoo_parser(__doc__).parse_args()
    names, extra = arguments.names or MODELS, arguments.zoo / "float16"
    if T5 in names and not (extra / T5).exists():
        zoo.build(T5, partial(zoo.text_model, "T5EncoderModel", "google-t5/t5-small"), extra)
    print_header("Model", "Size", "Nodes in float16", "In float32", "Error", "Optimize, s")
    passed = []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            passed.append(measure((extra if name == T5 else arguments.zoo) / name, Path(scratch)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
