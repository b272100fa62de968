"""Times optimized folders from end to end, through optimum and sentence-transformers.

    espeak-ng -w speech.wav "Any few sentences will do."
    python benchmarks/pipelines.py FOLDER speech.wav

It runs in the environment of requirements-optimum.txt, on one thread.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from measuring import cpu_name
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from scipy.io import wavfile
from scipy.signal import resample_poly
from sentence_transformers import SentenceTransformer
from transformers import AutoProcessor, pipeline

import graphpass
from graphpass.runtime.timing import time_interleaved

TEXTS = [
    f"The ferry leaves at {n}, {'unless it rains, ' * (n * n // 20)}as a rule." for n in range(32)
]
"""One batch, of 11 to about 200 tokens."""
_WHISPER_RATE = 16_000


def both_forms(folder: Path, mask: str | None = None) -> list[tuple[str, ort.SessionOptions]]:
    optimized = folder.with_name(f"{folder.name}-fast")
    if not optimized.exists():
        graphpass.optimize_folder(folder, optimized, ignore_padding=mask)
    with_kernels = graphpass.session_options(optimized, require_kernels=True)
    forms = [(str(folder), ort.SessionOptions()), (str(optimized), with_kernels)]
    for _, options in forms:
        options.intra_op_num_threads = 1
    return forms


def transcriber(folder: str, options: ort.SessionOptions, speech: Path) -> Callable[[], Any]:
    rate, samples = wavfile.read(speech)
    audio = resample_poly(samples / 2**15, _WHISPER_RATE, rate).astype(np.float32)
    processor = AutoProcessor.from_pretrained(folder)
    transcribe = pipeline(
        "automatic-speech-recognition",
        ORTModelForSpeechSeq2Seq.from_pretrained(folder, session_options=options),
        tokenizer=processor.tokenizer,
        feature_extractor=processor.feature_extractor,
    )
    return lambda: transcribe(audio)["text"]


def embedder(folder: str, options: ort.SessionOptions) -> Callable[[], Any]:
    model = SentenceTransformer(folder, backend="onnx", model_kwargs={"session_options": options})
    return lambda: model.encode(TEXTS)


def report(name: str, calls: list[Callable[[], Any]]) -> None:
    before, after = time_interleaved(calls, 10, 9)
    speedup = after.speedup_over(before)
    print(f"{name}: {before.median * 1e3:.0f} ms -> {after.median * 1e3:.0f} ms, {speedup:.2f}x")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the exports")
    parser.add_argument("speech", type=Path, help="a mono WAV file of 16 bits")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if not (whisper := arguments.folder / "whisper").exists():
        main_export("openai/whisper-tiny", whisper)
    if not (minilm := arguments.folder / "minilm").exists():
        name = "sentence-transformers/all-MiniLM-L6-v2"
        SentenceTransformer(name, backend="onnx", model_kwargs={"export": True}).save(str(minilm))

    print(cpu_name())
    calls = [transcriber(*form, arguments.speech) for form in both_forms(whisper)]
    texts = [call() for call in calls]
    print(*texts, sep="\n")
    report("whisper-tiny", calls)
    calls = [embedder(*form) for form in both_forms(minilm, "attention_mask")]
    difference = np.abs(calls[0]() - calls[1]()).max()
    report(f"MiniLM, which differs by {difference:.1e}", calls)
    return int(texts[0] != texts[1] or not difference < 1e-5)


if __name__ == "__main__":
    sys.exit(main())
