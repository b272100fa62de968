"""Forward plus backward of lstm-unrolled on one thread, against unoptimized graphs and torch."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from measuring import print_header, print_row, zoo_parser

import graphpass
from graphpass.runtime.engine import Engine
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.runtime.timing import time_interleaved

UNOPTIMIZED = "cut-regions,differentiate"
HIDDEN = 256


def on_onnxruntime(result: graphpass.GradResult) -> Callable[[Feed], object]:
    engine = Engine()
    for number, half in enumerate((result.forward, result.backward)):
        engine.open(number, SessionSetup(half.output, tuple(filter(None, [half.library])), True, 1))
    needed = result.backward.inputs

    def step(feed: Feed) -> object:
        known = feed | engine.run(0, feed)
        known |= {f"{name}.grad": np.ones_like(known[name]) for name in ("y", "hn", "cn")}
        return engine.run(1, {name: known[name] for name in needed if name in known})

    return step


def on_torch() -> Callable[[Feed], object]:
    import torch

    torch.set_num_threads(1)
    cell = torch.nn.LSTMCell(HIDDEN, HIDDEN)

    def step(feed: Feed) -> object:
        x, h, c = (torch.from_numpy(feed[name]) for name in ("x", "h0", "c0"))
        history = []
        for row in x:
            h, c = cell(row, (h, c))
            history.append(h)
        results = (torch.stack(history), h, c)
        return torch.autograd.grad(
            results, list(cell.parameters()), [torch.ones_like(r) for r in results]
        )

    return step


def main() -> None:
    folder = zoo_parser(__doc__).parse_args().zoo / "lstm-unrolled"
    differentiate = partial(
        graphpass.grad, folder / "model.onnx", "cell.*", inputs=folder / "inputs_0.npz"
    )
    print_header("Batch", "graphpass, ms", "Unoptimized graphs", "torch eager")
    with tempfile.TemporaryDirectory() as scratch:
        optimized = differentiate(Path(scratch, "optimized"))
        plain = differentiate(Path(scratch, "plain"), passes=UNOPTIMIZED)
        steps = [on_onnxruntime(optimized), on_onnxruntime(plain), on_torch()]
        for number in (0, 1):
            feed = dict(np.load(folder / f"inputs_{number}.npz"))
            ours, *others = time_interleaved([partial(step, feed) for step in steps], 5)
            ratios = (f"{ours.speedup_over(other):.2f}x as long" for other in others)
            print_row(len(feed["h0"]), f"{ours.median * 1e3:.1f}", *ratios)


if __name__ == "__main__":
    main()
