"""Add further sets of real inputs to some models of the zoos, for budgets.py.

Usage: python benchmarks/further_inputs.py ZOO

They land in ZOO/NAME/further. The texts are from Python's language reference, the photographs are
scikit-image's samples, and espeak-ng reads the speech.
"""

from __future__ import annotations

import io
import subprocess
import sys
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from zoo import Feed

SETS = 28
PHOTOGRAPHS = """astronaut.png chelsea.png coffee.png rocket.jpg motorcycle_left.png camera.png
    hubble_deep_field.jpg retina.jpg ihc.png grass.png coins.png brick.png page.png""".split()
WORDS = " ".join(topics.values()).split()


def passage(rng: np.random.Generator, most_words: int) -> str:
    words = rng.integers(5, most_words + 1)
    start = rng.integers(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def texts(repo: str, most: int, rng: np.random.Generator, *, has_query: bool = False) -> Feed:
    """Return a padded batch of up to `most` passages, of 5 to 120 words each."""
    from transformers import AutoTokenizer

    tokenizer, count = AutoTokenizer.from_pretrained(repo), rng.integers(1, most + 1)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    passages = [passage(rng, 120) for _ in range(count)]
    sides = ([passage(rng, 6)] * count, passages) if has_query else (passages,)
    tokens = tokenizer(*sides, padding=True, truncation=True, max_length=192, return_tensors="np")
    feed = {name: tokens[name].astype(np.int64) for name in ("input_ids", "attention_mask")}
    return feed | {"token_type_ids": np.zeros_like(feed["input_ids"])}


def photograph(rng: np.random.Generator) -> Feed:
    """Return a random square of one, normalized as for ImageNet."""
    import skimage
    from PIL import Image

    image = Image.open(Path(skimage.data_dir) / rng.choice(PHOTOGRAPHS)).convert("RGB")
    side = int(min(image.size) * rng.uniform(0.4, 1))
    left, top = (rng.integers(size - side + 1) for size in image.size)
    pixels = np.asarray(image.crop((left, top, left + side, top + side)).resize((224, 224))) / 255
    pixels = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return {"pixel_values": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)}


def speech(rng: np.random.Generator) -> Feed:
    from transformers import WhisperFeatureExtractor

    voice = ["-v", rng.choice(["en", "en-us", "en+f3"]), "-s", str(rng.integers(130, 200))]
    text = passage(rng, 60).encode()
    sound = subprocess.check_output(["espeak-ng", *voice, "--stdout"], input=text)
    with wave.open(io.BytesIO(sound)) as file:
        rate, samples = file.getframerate(), np.frombuffer(file.readframes(10**7), np.int16)
    clip = np.interp(np.arange(0, len(samples), rate / 16_000), range(len(samples)), samples)
    extract = WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    return dict(extract(clip / 2**15, sampling_rate=16_000, return_tensors="np"))


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SOURCES: dict[str, Callable[[np.random.Generator], Feed]] = {
    "minilm": partial(texts, MINILM, 4),
    "embedder": partial(texts, MINILM, 16),
    "reranker": partial(texts, "cross-encoder/ms-marco-MiniLM-L6-v2", 16, has_query=True),
    "distilbert": partial(texts, "distilbert/distilbert-base-uncased", 4),
    "smollm2-135m": partial(texts, "HuggingFaceTB/SmolLM2-135M-Instruct", 1),
    "resnet-50": photograph,
    "whisper-tiny-encoder": speech,
}


def main(zoo: Path) -> None:
    for name, source in SOURCES.items():
        (folder := zoo / name / "further").mkdir(exist_ok=True)
        inputs = np.load(zoo / name / "inputs_0.npz").files
        for number in range(SETS):
            feed = source(np.random.default_rng(number))
            np.savez(
                folder / f"{number:02}.npz", allow_pickle=False, **{k: feed[k] for k in inputs}
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
