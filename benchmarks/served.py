"""Build the third zoo: the requests that a service gets, and kinds of model that the others lack.

Usage: python benchmarks/served.py OUT_DIR [NAME...]

The folders are like those of zoo.py. Use a venv with requirements.txt.
"""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from deployed import SMOLLM2, export_cnn, quantized, transformers_cnn
from zoo import PROSE, SHORT_TEXTS, Axes, Builder, Feed, export, export_pretrained, hub_file, main

# --- text -----------------------------------------------------------------------------------


def padded_batch(repo: str, count: int, longest: int, seed: int, query: str | None = None) -> Feed:
    """Passages of log-normal lengths, right-padded to the longest, as a tokenizer batches them."""
    from transformers import AutoTokenizer

    words = (PROSE * 3).split()
    rng = np.random.default_rng(seed)
    lengths = np.clip(rng.lognormal(np.log(longest / 4), 0.5, count), 4, longest).astype(int)
    texts = [" ".join(words[7 * i : 7 * i + n]) for i, n in enumerate(lengths)]
    sides = ([query] * count, texts) if query else (texts,)
    tokens = AutoTokenizer.from_pretrained(repo)(
        *sides, padding=True, truncation=True, max_length=longest, return_tensors="np"
    )
    return {name: tokens[name].astype(np.int64) for name in ("input_ids", "attention_mask")}


def load(class_name: str, repo: str, **options: Any) -> Any:
    """With the attention that transformers picks by default."""
    import torch
    import transformers

    return getattr(transformers, class_name).from_pretrained(repo, dtype=torch.float32, **options)


def classifier(repo: str, query: str | None, path: Path, *, dynamo: bool) -> list[Feed]:
    """Only the first token's state reaches the output."""
    feeds = [padded_batch(repo, count, 256, count, query) for count in (16, 3)]
    axes = {name: {0: "batch", 1: "sequence"} for name in feeds[0]} | {"logits": {0: "batch"}}
    model = load("AutoModelForSequenceClassification", repo)
    return export_pretrained(model, feeds, "logits", axes, path, dynamo)


def embedder(repo: str, path: Path, *, dynamo: bool) -> list[Feed]:
    """The mean over the unmasked tokens, at unit length."""
    import torch

    class Embedder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = load("AutoModel", repo)

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            ids, mask = inputs
            states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
            weights = mask[..., None].float()
            mean = (states * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
            return torch.nn.functional.normalize(mean, dim=1)

    feeds = [padded_batch(repo, count, 256, count) for count in (16, 3)]
    axes = {name: {0: "batch", 1: "sequence"} for name in feeds[0]} | {"pooled": {0: "batch"}}
    export(Embedder(), feeds[1], ["pooled"], axes, path, dynamo=dynamo)
    return feeds


def next_token(repo: str, length: int, path: Path, *, dynamo: bool) -> list[Feed]:
    """A long prompt, of whose logits only the last position's are kept."""
    import torch
    from tokenizers import Tokenizer

    class NextToken(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = load("AutoModelForCausalLM", repo, attn_implementation="eager")

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            ids, mask = inputs
            return self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, -1]

    ids = np.array(Tokenizer.from_file(str(hub_file(repo, "tokenizer.json"))).encode(PROSE * 4).ids)
    batches = (ids[None, :length], ids[:80].reshape(2, 40))
    feeds = [{"input_ids": batch, "attention_mask": np.ones_like(batch)} for batch in batches]
    axes = {name: {0: "batch", 1: "sequence"} for name in feeds[0]} | {"logits": {0: "batch"}}
    export(NextToken(), feeds[1], ["logits"], axes, path, dynamo=dynamo)
    return feeds


# --- kinds that the other zoos lack, with seeded random weights -----------------------------


def seeded(module: Any, feeds: list[Feed], axes: Axes, path: Path) -> list[Feed]:
    export(module, feeds[1], ["output"], axes, path, dynamo=False)
    return feeds


def tagger(width: int, steps: int, path: Path) -> list[Feed]:
    """Two bidirectional layers of ONNX's own LSTM op."""
    import torch
    from torch import nn

    class Tagger(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.rnn = nn.LSTM(80, width, 2, batch_first=True, bidirectional=True)
            self.out = nn.Linear(2 * width, 96)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.out(self.rnn(x)[0]).log_softmax(-1)

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    feeds = [
        {"frames": rng.standard_normal((b, t, 80), "f")} for b, t in ((1, steps), (8, steps // 3))
    ]
    axes = {name: {0: "batch", 1: "time"} for name in ("frames", "output")}
    return seeded(Tagger(), feeds, axes, path)


def denoiser(width: int, size: int, path: Path) -> list[Feed]:
    """The blocks of a diffusion model: GroupNorm, SiLU, 3x3 convolutions and an attention."""
    import torch
    from torch import Tensor, nn

    def layer(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)]

    class Residual(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            self.body = nn.Sequential(*layer(inputs, outputs), *layer(outputs, outputs))
            self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

        def forward(self, x: Tensor) -> Tensor:
            return self.skip(x) + self.body(x)

    class Attend(nn.Module):
        def __init__(self, channels: int) -> None:
            super().__init__()
            self.norm, self.qkv = nn.GroupNorm(32, channels), nn.Linear(channels, 3 * channels)

        def forward(self, x: Tensor) -> Tensor:
            q, k, v = self.qkv(self.norm(x).flatten(2).transpose(1, 2)).chunk(3, -1)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v)
            return x + mixed.transpose(1, 2).reshape(x.shape)

    torch.manual_seed(0)
    wide = 2 * width
    net = nn.Sequential(
        *(nn.Conv2d(3, wide, 4, 4), Residual(wide, wide), Attend(wide), Residual(wide, wide)),
        *(nn.Upsample(scale_factor=2.0), Residual(wide, width), Residual(width, width)),
        *(*layer(width, 12), nn.PixelShuffle(2)),
    )
    return export_cnn(net, size, path)


def recommender(fields: int, width: int, path: Path) -> list[Feed]:
    """Embedding tables, their pairwise products, and a small MLP, on a batch of candidates."""
    import torch
    from torch import Tensor, nn

    class Recommender(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tables = nn.ModuleList(nn.Embedding(5000, width) for _ in range(fields))
            self.bottom = nn.Sequential(
                nn.Linear(13, 128), nn.ReLU(), nn.Linear(128, width), nn.ReLU()
            )
            self.pairs = torch.tril_indices(fields + 1, fields + 1, -1)
            self.top = nn.Sequential(
                *(nn.Linear(width + self.pairs.shape[1], 256), nn.ReLU()),
                *(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 1), nn.Sigmoid()),
            )

        def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
            dense = self.bottom(dense)
            rows = torch.stack([dense, *(0.3 * t(ids[:, i]) for i, t in enumerate(self.tables))], 1)
            products = (rows @ rows.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
            return self.top(torch.cat([dense, products], 1))

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    feeds: list[Feed] = [
        {"dense": rng.standard_normal((n, 13), "f"), "ids": rng.integers(0, 5000, (n, fields))}
        for n in (256, 4)
    ]
    return seeded(
        Recommender(), feeds, {name: {0: "batch"} for name in ("dense", "ids", "output")}, path
    )


def conformer(width: int, depth: int, path: Path) -> list[Feed]:
    """A speech encoder: half-step MLPs, attention, and a gated depthwise convolution."""
    import torch
    from torch import Tensor, nn

    def mlp() -> nn.Module:
        return nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
        )

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first, self.second = mlp(), mlp()
            self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.conv = nn.Sequential(
                *(nn.Conv1d(width, 2 * width, 1), nn.GLU(1)),
                nn.Conv1d(width, width, 31, padding=15, groups=width),
                *(nn.BatchNorm1d(width), nn.SiLU(), nn.Conv1d(width, width, 1)),
            )

        def forward(self, x: Tensor) -> Tensor:
            x = x + 0.5 * self.first(x)
            heads = self.qkv(self.norms[0](x)).reshape(x.shape[0], x.shape[1], 3, 4, width // 4)
            mixed = nn.functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
            x = x + self.out(mixed.transpose(1, 2).flatten(2))
            x = x + self.conv(self.norms[1](x).transpose(1, 2)).transpose(1, 2)
            return self.norms[2](x + 0.5 * self.second(x))

    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(80, width), *(Block() for _ in range(depth)), nn.Linear(width, 128)
    )
    rng = np.random.default_rng(0)
    feeds = [{"frames": rng.standard_normal((b, t, 80), "f")} for b, t in ((1, 250), (2, 32))]
    return seeded(
        net, feeds, {name: {0: "batch", 1: "time"} for name in ("frames", "output")}, path
    )


resnet18 = partial(
    transformers_cnn,
    "ResNet",
    224,
    layer_type="basic",
    depths=[2] * 4,
    hidden_sizes=[64, 128, 256, 512],
)

SERVED: dict[str, Builder] = {
    "reranker": partial(
        classifier, "cross-encoder/ms-marco-MiniLM-L6-v2", SHORT_TEXTS[0], dynamo=False
    ),
    "embedder": partial(embedder, "sentence-transformers/all-MiniLM-L6-v2", dynamo=True),
    "smollm2-prompt": partial(next_token, SMOLLM2, 768, dynamo=False),
    "swin-tiny": partial(transformers_cnn, "Swin", 224),
    "segformer": partial(transformers_cnn, "Segformer", 256),
    "bilstm": partial(tagger, 256, 120),
    "denoiser": partial(denoiser, 64, 128),
    "recommender": partial(recommender, 26, 32),
    "conformer": partial(conformer, 176, 4),
    "resnet-18-qdq": partial(quantized, resnet18, True),
}

if __name__ == "__main__":
    sys.exit(main(SERVED))
