"""Exports with a batch of 1: a wrong epsilon is traced to its layer, and the batch is set free."""

from __future__ import annotations

import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
import transformers
from measuring import print_header, print_row

import graphpass

ROWS, LENGTH = 5, 24
NORMS = (torch.nn.LayerNorm, torch.nn.BatchNorm2d)
PLANTED = 6
"""So many norms, spread over the model, get a wrong epsilon in turn."""

Inputs = dict[str, torch.Tensor]


def questions() -> tuple[torch.nn.Module, Inputs, float]:
    name = "distilbert/distilbert-base-cased-distilled-squad"
    texts = ["Where does it go wrong?" + " And why?" * row for row in range(ROWS)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(texts, padding="max_length", max_length=LENGTH, return_tensors="pt")
    inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    return transformers.AutoModelForQuestionAnswering.from_pretrained(name), inputs, 1e-3


def pictures() -> tuple[torch.nn.Module, Inputs, float]:
    module = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return module, {"pixel_values": torch.randn(ROWS, 3, 224, 224)}, 1.0


def export(module: torch.nn.Module, inputs: Inputs, path: Path, dynamo: bool) -> Path:
    options = {"dynamo": dynamo, "verbose": False, "external_data": False}
    torch.onnx.export(module, tuple(inputs.values()), path, input_names=list(inputs), **options)
    return path


def is_traced(model: Path, capture: Path, norm: str) -> bool:
    """One exporter folds a BatchNorm into its convolution, and the report then names both."""
    failure = graphpass.check(model, expected=capture).failure
    start = failure.divergence if failure else None
    return start is not None and (start.layer == norm or repr(norm) in (start.or_earlier or ""))


def error_of_rows(fixed: Path, inputs: Inputs) -> tuple[float, float]:
    """Return the seconds to optimize it with a free batch, and how far its rows are from before."""
    feed = {name: tensor.numpy() for name, tensor in inputs.items()}
    shapes = {name: ["batch", *array.shape[1:]] for name, array in feed.items()}
    start = time.perf_counter()
    result = graphpass.optimize(fixed, shapes=shapes, strict=True)
    seconds, original = time.perf_counter() - start, ort.InferenceSession(fixed)
    rows = ({name: array[[row]] for name, array in feed.items()} for row in range(ROWS))
    want = np.concatenate([original.run(None, row)[0] for row in rows])
    got = graphpass.session(result.output).run(None, feed)[0]
    return seconds, float(np.abs(got - want).max() / np.abs(want).max())


def main() -> None:
    torch.manual_seed(0)
    print_header("Model", "Exporter", "As it is", "Traced", "Seconds", "Error of a batch of 5")
    for build in (questions, pictures):
        module, inputs, epsilon = build()
        first = {name: tensor[:1] for name, tensor in inputs.items()}
        norms = [name for name, inner in module.named_modules() if isinstance(inner, NORMS)]
        with tempfile.TemporaryDirectory() as folder:
            path, capture = Path(folder, "model.onnx"), Path(folder, "capture.npz")
            with graphpass.capture(module.eval(), capture), torch.no_grad():
                module(**first)
            for dynamo in (False, True):
                traced = 0
                for index in np.linspace(0, len(norms) - 1, PLANTED, dtype=int):
                    wrong = copy.deepcopy(module)
                    wrong.get_submodule(norms[index]).eps = epsilon
                    traced += is_traced(export(wrong, first, path, dynamo), capture, norms[index])
                right = graphpass.check(export(module, first, path, dynamo), expected=capture)
                seconds, error = error_of_rows(path, inputs)
                exporter = "dynamo" if dynamo else "TorchScript"
                figures = f"{traced} of {PLANTED}", f"{seconds:.0f}", f"{error:.1e}"
                print_row(type(module).__name__, exporter, right.verdict, *figures)


if __name__ == "__main__":
    main()
