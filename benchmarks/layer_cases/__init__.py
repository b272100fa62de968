"""A seeded sweep over the layers and blocks of real networks, which benchmarks/layers.py times.

A generator draws sizes, builds a network, and returns the part of the case's name that tells them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from layer_cases import blocks, convolutions, deployed, sequences
from layer_cases.net import Net
from layer_cases.sizes import Draw

Generator: TypeAlias = Callable[[Net, Draw], str]

MAX_SECONDS = 0.03
"""No case is estimated to take longer than this for one run."""

KINDS: dict[str, tuple[Generator, int]] = {
    "dense": (convolutions.dense, 20),
    "1x1": (convolutions.one_by_one, 16),
    "depthwise": (convolutions.depthwise, 16),
    "grouped": (convolutions.grouped, 8),
    "dilated": (convolutions.dilated, 8),
    "strided": (convolutions.strided, 8),
    "stem": (convolutions.stem, 8),
    "head": (convolutions.head, 4),
    "transposed": (convolutions.transposed, 10),
    "1d": (convolutions.one_dimensional, 14),
    "fullwidth": (convolutions.full_width, 6),
    "attention": (sequences.attention, 14),
    "decoding": (sequences.decoding, 8),
    "matmul": (sequences.matmul, 22),
    "rows": (sequences.rows, 18),
    "mapnorm": (sequences.map_norm, 4),
    "gate": (sequences.gate, 12),
    "residual": (blocks.residual, 4),
    "bottleneck": (blocks.bottleneck, 4),
    "inverted": (blocks.inverted_residual, 6),
    "convnext": (blocks.convnext, 3),
    "denseblock": (blocks.dense_block, 3),
    "inception": (blocks.inception, 3),
    "unet": (blocks.unet, 3),
    "fpn": (blocks.fpn, 3),
    "csp": (blocks.csp, 4),
    "shufflenet": (blocks.shufflenet, 3),
    "dcgan": (blocks.dcgan, 3),
    "tcn": (blocks.tcn, 3),
    "textcnn": (blocks.textcnn, 3),
    "mlp": (blocks.mlp, 4),
    "transformer": (blocks.transformer, 5),
    "halves": (deployed.halves, 6),
    "blockwise": (deployed.blockwise, 10),
    "intmatmul": (deployed.integer_matmul, 8),
    "intconv": (deployed.integer_conv, 8),
    "rotary": (deployed.rotary, 4),
    "groupquery": (deployed.group_query, 6),
    "selfattention": (deployed.self_attention, 4),
    "multihead": (deployed.multi_head, 6),
    "skipnorm": (deployed.skip_norm, 4),
}
"""Each kind has its generator, and its number of cases in a sweep of the default size."""

DEFAULT_COUNT = sum(count for _, count in KINDS.values())


@dataclass(frozen=True)
class LayerCase:
    kind: str
    name: str
    net: Net


def sweep(seed: int = 0, count: int = DEFAULT_COUNT) -> list[LayerCase]:
    """Return the cases kind by kind. A longer sweep holds all those of a shorter one."""
    turns = sorted(
        (index / share, kind) for kind, (_, share) in KINDS.items() for index in range(count)
    )
    chosen = [kind for _, kind in turns[:count]]
    return [
        case for kind in KINDS for case in itertools.islice(_cases(kind, seed), chosen.count(kind))
    ]


def _cases(kind: str, seed: int) -> Iterator[LayerCase]:
    """Yield distinct cases, until a kind with few sizes has no more."""
    generate, _ = KINDS[kind]
    names: set[str] = set()
    for attempt in range(10_000):
        net, draw = Net(), Draw(f"{seed} {kind}", len(names), attempt)
        name = f"{kind}-{generate(net, draw)}-{draw.dims}"
        if net.seconds <= MAX_SECONDS and name not in names:
            names.add(name)
            yield LayerCase(kind, name, net)
