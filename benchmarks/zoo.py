"""Build the first zoo: real ONNX models with realistic inputs. deployed.py and served.py add more.

Usage: python benchmarks/zoo.py OUT_DIR [NAME...]

Each model lands in OUT_DIR/NAME/ as model.onnx (weights embedded), inputs_0.npz and
inputs_1.npz. The two input sets differ in shape wherever the model has dynamic dimensions.
Needs numpy, onnx, huggingface_hub, tokenizers and pillow; the exported models also need
torch, transformers and onnxscript.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]
# A builder writes the model to the given path and returns its input sets.
Builder = Callable[[Path], list[Feed]]
# Input or output name -> axis -> symbolic dimension name.
Axes = Mapping[str, Mapping[int, str]]

PROSE = (
    "The ferry left the harbour a little after six, when the fog had thinned enough to show "
    "the breakwater. Most passengers stayed below with their coffee, but a surveyor and her "
    "son stood at the rail and counted cormorants. By noon the island was in sight, low and "
    "green, with a single road climbing from the jetty to the weather station. "
) * 4
SHORT_TEXTS = (
    "How do I reset my password?",
    "The invoice for March was sent to the wrong address, and we were charged twice for it.",
    "Great battery life, although the screen is hard to read in direct sunlight.",
)
PHONEMES = (
    "ðə fˈɛɹi lˈɛft ðə hˈɑːɹbɚ ɐ lˈɪɾəl ˈæftɚ sˈɪks.",
    "ɡˈʊd mˈɔːɹnɪŋ.",
)


# --- inputs ---------------------------------------------------------------------------------


def hub_file(repo: str, filename: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repo, filename))


def text_feeds(repo: str) -> list[Feed]:
    """One 128-token passage, then a right-padded batch of three short texts."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(hub_file(repo, "tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.enable_truncation(128)
    feeds = []
    for texts in ((PROSE,), SHORT_TEXTS):
        rows = [tokenizer.encode(text).ids for text in texts]
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        mask = np.zeros_like(ids)
        for i, row in enumerate(rows):
            ids[i, : len(row)] = row
            mask[i, : len(row)] = 1
        feeds.append({"input_ids": ids, "attention_mask": mask})
    return feeds


def page_images(batch: int, height: int, width: int) -> np.ndarray:
    """Dark printed text on light paper, NCHW float32 in [-1, 1]."""
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.load_default(size=28)
    pages = []
    for index in range(batch):
        page = Image.new("RGB", (width, height), (245, 240, 228))
        draw = ImageDraw.Draw(page)
        for line, top in enumerate(range(8, height - 32, 56)):
            start = 37 * (line + 3 * index)
            draw.text((8, top), PROSE[start : start + width // 15], (20, 24, 60), font)
        pages.append(np.asarray(page, np.float32).transpose(2, 0, 1) / 127.5 - 1)
    return np.ascontiguousarray(np.stack(pages))


def voiced_audio(samples: int, pitch: float = 140.0) -> np.ndarray:
    """A vowel-like harmonic signal with a little noise, at 16 kHz."""
    t = np.arange(samples) / 16_000
    tone = sum(np.sin(2 * np.pi * pitch * k * t) / k for k in range(1, 20))
    envelope = 0.6 + 0.4 * np.sin(2 * np.pi * 4 * t)
    noise = np.random.default_rng(0).normal(0, 0.01, samples)
    return (0.15 * tone * envelope + noise).astype(np.float32)


# --- published ONNX files -------------------------------------------------------------------


def minilm(filename: str, path: Path) -> list[Feed]:
    repo = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(hub_file(repo, filename), path)
    return [{**f, "token_type_ids": np.zeros_like(f["input_ids"])} for f in text_feeds(repo)]


def piper(path: Path) -> list[Feed]:
    repo, stem = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium"
    shutil.copyfile(hub_file(repo, f"{stem}.onnx"), path)
    config = json.loads(hub_file(repo, f"{stem}.onnx.json").read_text(encoding="utf-8"))
    table = config["phoneme_id_map"]
    feeds: list[Feed] = []
    for phonemes in PHONEMES:
        ids = [table[symbol][0] for symbol in "_".join(f"^{phonemes}$")]
        feeds.append(
            {
                "input": np.array([ids], np.int64),
                "input_lengths": np.array([len(ids)], np.int64),
                # Zero noise scales silence the two RandomNormalLike nodes: repeatable output.
                "scales": np.array([0.0, 1.0, 0.0], np.float32),
            }
        )
    return feeds


def kokoro(path: Path) -> list[Feed]:
    repo = "onnx-community/Kokoro-82M-v1.0-ONNX"
    shutil.copyfile(hub_file(repo, "onnx/model.onnx"), path)
    tokenizer = json.loads(hub_file(repo, "tokenizer.json").read_text(encoding="utf-8"))
    vocab = tokenizer["model"]["vocab"]
    # A synthetic style vector stands in for a voice file.
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return [
        {
            "input_ids": np.array([[0, *(vocab[s] for s in phonemes if s in vocab), 0]], np.int64),
            "style": style,
            "speed": np.ones(1, np.float32),
        }
        for phonemes in PHONEMES
    ]


def copy_from_wheel(requirement: str, member: str, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "-d", folder]
        subprocess.run([*command, "--only-binary=:all:", requirement], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            path.write_bytes(wheel.read(member))


def silero_vad(path: Path) -> list[Feed]:
    copy_from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx", path)
    # The two sample rates take different branches of the top-level If.
    return [
        {
            "input": voiced_audio(batch * window).reshape(batch, window),
            "state": np.zeros((2, batch, 128), np.float32),
            "sr": np.array(rate, np.int64),
        }
        for batch, window, rate in ((1, 576, 16_000), (3, 288, 8_000))
    ]


def ppocr(kind: str, shapes: Sequence[tuple[int, int, int]], path: Path) -> list[Feed]:
    copy_from_wheel("rapidocr==3.10.0", f"rapidocr/models/PP-OCRv6_{kind}_small.onnx", path)
    return [{"x": page_images(*shape)} for shape in shapes]


# --- torch exports --------------------------------------------------------------------------


def export(
    module: Any, feed: Feed, outputs: Sequence[str], axes: Axes, path: Path, *, dynamo: bool
) -> None:
    """Export `module`, whose forward takes the feed's arrays as `*inputs`."""
    import torch

    options: dict[str, Any]
    if dynamo:
        shapes = tuple(dict(axes.get(name, {})) for name in feed)
        options = {"dynamic_shapes": (shapes,), "external_data": False}
    else:
        options = {"dynamic_axes": {k: dict(v) for k, v in axes.items()}, "opset_version": 17}
    with torch.no_grad():
        torch.onnx.export(
            module.eval(),
            tuple(torch.from_numpy(array) for array in feed.values()),
            str(path),
            input_names=list(feed),
            output_names=list(outputs),
            dynamo=dynamo,
            verbose=False,
            **options,
        )


def export_pretrained(
    model: Any, feeds: list[Feed], output: str, axes: Axes, path: Path, dynamo: bool, **fixed: Any
) -> list[Feed]:
    """Export one output of a transformers model, traced on the batched second input set."""
    import torch

    names = list(feeds[1])

    class OneOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(names, inputs, strict=True)), **fixed)[output]

    export(OneOutput(), feeds[1], [output], axes, path, dynamo=dynamo)
    return feeds


def pretrained(class_name: str, repo: str) -> Any:
    import torch
    import transformers

    loader = getattr(transformers, class_name)
    return loader.from_pretrained(repo, attn_implementation="eager", dtype=torch.float32)


def text_model(class_name: str, repo: str, path: Path, *, dynamo: bool = True) -> list[Feed]:
    causal = class_name.endswith("CausalLM")
    output = "logits" if causal else "last_hidden_state"
    axes = {name: {0: "batch", 1: "sequence"} for name in ("input_ids", "attention_mask", output)}
    fixed = {"use_cache": False} if causal else {}
    model = pretrained(class_name, repo)
    return export_pretrained(model, text_feeds(repo), output, axes, path, dynamo, **fixed)


def vision_model(
    class_name: str, repo: str, output: str, path: Path, *, dynamo: bool = True
) -> list[Feed]:
    feeds = [{"pixel_values": page_images(batch, 224, 224)} for batch in (1, 2)]
    axes = {"pixel_values": {0: "batch"}, output: {0: "batch"}}
    return export_pretrained(pretrained(class_name, repo), feeds, output, axes, path, dynamo)


def whisper_encoder(path: Path) -> list[Feed]:
    from transformers import WhisperFeatureExtractor

    repo, output = "openai/whisper-tiny", "last_hidden_state"
    extract = WhisperFeatureExtractor.from_pretrained(repo)
    feeds = []
    for pitches in ((140.0,), (110.0, 220.0)):
        clips = [voiced_audio(160_000, pitch) for pitch in pitches]
        features = extract(clips, sampling_rate=16_000, return_tensors="np")["input_features"]
        feeds.append({"input_features": features.astype(np.float32)})
    axes = {"input_features": {0: "batch"}, output: {0: "batch"}}
    encoder = pretrained("WhisperModel", repo).encoder
    return export_pretrained(encoder, feeds, output, axes, path, True)


def unrolled_lstm(path: Path, steps: int = 32, hidden: int = 256) -> list[Feed]:
    import torch
    from torch import Tensor, nn

    class Unrolled(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.cell = nn.LSTMCell(hidden, hidden)

        def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            x, h, c = inputs
            history = []
            for step in range(steps):
                h, c = self.cell(x[step], (h, c))
                history.append(h)
            return torch.stack(history), h, c

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    feeds = [
        {
            "x": rng.normal(0, 1, (steps, batch, hidden)).astype(np.float32),
            "h0": rng.normal(0, 0.1, (batch, hidden)).astype(np.float32),
            "c0": rng.normal(0, 0.1, (batch, hidden)).astype(np.float32),
        }
        for batch in (1, 16)
    ]
    axes = {"x": {1: "batch"}, "h0": {0: "batch"}, "c0": {0: "batch"}}
    export(Unrolled(), feeds[1], ["y", "hn", "cn"], axes, path, dynamo=True)
    return feeds


_distilbert = partial(text_model, "AutoModel", "distilbert/distilbert-base-uncased")
_distilgpt2 = partial(text_model, "AutoModelForCausalLM", "distilbert/distilgpt2")

ZOO: dict[str, Builder] = {
    "minilm": partial(minilm, "onnx/model.onnx"),
    "minilm-int8": partial(minilm, "onnx/model_quantized.onnx"),
    "piper": piper,
    "kokoro": kokoro,
    "silero-vad": silero_vad,
    "ppocr-det": partial(ppocr, "det", [(1, 640, 640), (1, 320, 480)]),
    "lstm-unrolled": unrolled_lstm,
    "distilbert": _distilbert,
    "distilgpt2-legacy": partial(_distilgpt2, dynamo=False),
    "whisper-tiny-encoder": whisper_encoder,
    "resnet-50": partial(
        vision_model, "AutoModelForImageClassification", "microsoft/resnet-50", "logits"
    ),
    "smollm2-135m": partial(
        text_model, "AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"
    ),
}


def build(name: str, builder: Builder, out_dir: Path) -> None:
    """Build one entry; its folder appears only once it is complete."""
    out_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out_dir, prefix=".building-") as scratch:
        staged = Path(scratch) / name
        staged.mkdir()
        for index, feed in enumerate(builder(staged / "model.onnx")):
            np.savez(staged / f"inputs_{index}.npz", allow_pickle=False, **feed)
        shutil.rmtree(out_dir / name, ignore_errors=True)
        staged.rename(out_dir / name)


def main(zoo: Mapping[str, Builder]) -> int:
    parser = argparse.ArgumentParser(description="Build a zoo of real ONNX models.")
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--keep", action="store_true", help="skip the models that are there")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default all: {', '.join(zoo)}")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in zoo]:
        parser.error(f"unknown model: {', '.join(unknown)}")
    failures = 0
    for name in args.names or zoo:
        if args.keep and (args.out_dir / name).exists():
            continue
        start = time.perf_counter()
        try:
            build(name, zoo[name], args.out_dir)
        except Exception:
            failures += 1
            traceback.print_exc()
            print(f"{name}: FAILED", flush=True)
        else:
            print(f"{name}: built in {time.perf_counter() - start:.0f} s", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(ZOO))
