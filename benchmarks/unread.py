"""Times what skipping unread work gains on served batches, against the original and CTranslate2.

Each model is optimized without the guard, and checked on the timed inputs. The exit status is 1
unless all of them match.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from measuring import cpu_name, print_header, print_row
from speed import Runner, on_onnxruntime

import graphpass
from graphpass.runtime.setup import Feed
from graphpass.runtime.timing import time_interleaved

_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_REQUEST = 24
"""The tokens of a single request."""


@dataclass(frozen=True)
class Work:
    model: str
    batch: str = "as served"
    inputs: str = "inputs_0.npz"
    flags: dict[str, Any] = field(default_factory=dict)

    def feed(self, zoo: Path) -> Feed:
        feed = dict(np.load(zoo / self.model / self.inputs))
        if self.batch == "one request":
            feed = {name: data[:1, :_REQUEST].copy() for name, data in feed.items()}
        if self.batch in ("one request", "no padding"):
            feed["attention_mask"][:] = 1
        return feed


_PADDED = {"ignore_padding": "attention_mask"}
WORKS = [
    Work("reranker"),
    Work("embedder"),
    Work("distilbert", inputs="../embedder/inputs_0.npz", flags=_PADDED),
    Work("smollm2-prompt"),
    Work("smollm2-decode", inputs="inputs_1.npz", flags={"slices": "logits[:, -1:]"}),
    *(
        Work(name, batch)
        for batch in ("no padding", "one request")
        for name in ("reranker", "embedder")
    ),
]


def on_ctranslate2(zoo: Path, threads: int, kind: str = "float32") -> Callable[[Feed], Any]:
    import ctranslate2

    if not (folder := zoo / "embedder" / "ctranslate2").exists():
        ctranslate2.converters.TransformersConverter(_EMBEDDER).convert(str(folder))
    encoder = ctranslate2.Encoder(str(folder), compute_type=kind, intra_threads=threads)

    def encode(feed: Feed) -> Any:
        rows = zip(feed["input_ids"], feed["attention_mask"], strict=True)
        return encoder.forward_batch([ids[mask != 0].tolist() for ids, mask in rows])

    return encode


def speedups(runners: list[Runner], feed: Feed, seconds: float) -> tuple[float, list[str]]:
    """Return the first runner's seconds, and the speed-ups of the others."""
    first, *others = time_interleaved([partial(each, feed) for each in runners], seconds, 9)
    return first.median, [f"{timing.speedup_over(first):.2f}" for timing in others]


def measure(work: Work, arguments: argparse.Namespace, scratch: Path) -> bool:
    source, feed = arguments.zoo / work.model / "model.onnx", work.feed(arguments.zoo)
    ours = graphpass.optimize(source, scratch / "a.onnx", check=False, **work.flags)
    whole = graphpass.optimize(
        source, scratch / "b.onnx", check=False, skip="move-slices,drop-padding"
    )
    assert ours.library and whole.library
    report = graphpass.check(source, ours.output, inputs=feed, **work.flags)

    def runners(threads: int) -> list[Runner]:
        assert ours.library
        optimized = on_onnxruntime(ours.output, (ours.library,), threads)
        return [on_onnxruntime(source, (), threads), optimized]

    others = [on_onnxruntime(ours.output, (), 1), on_onnxruntime(whole.output, (whole.library,), 1)]
    has_peer = arguments.peers and work == Work("embedder")
    peers = [[on_ctranslate2(arguments.zoo, threads)] if has_peer else [] for threads in (1, 2)]
    seconds, one = speedups([*runners(1), *others, *peers[0]], feed, arguments.seconds)
    _, two = speedups([*runners(2), *peers[1]], feed, arguments.seconds)
    flags = "".join(f", {name}" for name in work.flags)
    print_row(
        work.model,
        work.batch + flags,
        f"{seconds * 1e3:.4g}",
        *one[:3],
        two[0],
        report.verdict.value,
    )
    if has_peer:
        print_row("embedder in CTranslate2", work.batch, "", one[3], "", "", two[1], "")
    return report.verdict == graphpass.Verdict.MATCH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path, help="the folder that has the models of all three zoos")
    parser.add_argument("--seconds", type=float, default=8, help="for each timing of all forms")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    forms = "Speed-up", "Without the library", "Nothing skipped", "Two threads"
    print_header("Model", "Batch", "Original, ms", *forms, "Numerics")
    with tempfile.TemporaryDirectory() as scratch:
        matches = [measure(work, arguments, Path(scratch)) for work in WORKS]
    print(f"\n{cpu_name()}")
    return 0 if all(matches) else 1


if __name__ == "__main__":
    sys.exit(main())
