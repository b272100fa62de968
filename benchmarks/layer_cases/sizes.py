"""The sizes that networks have, and how often."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import TypeVar

from layer_cases.net import Net, Shape, Value

T = TypeVar("T")

LENGTHS = (1, 4, 16, 31, 50, 100, 128, 250, 512, 1000, 1500, 3000, 8000, 16000)
TOKENS = (1, 1, 2, 4, 8, 16, 32, 49, 64, 77, 128, 128, 197, 256, 384, 512, 1024, 1500, 2048, 4096)
WIDTHS = (32, 64, 96, 128, 192, 256, 312, 384, 512, 576, 768, 1024, 1280, 2048)

_GOLDEN_RATIO = (1 + 5**0.5) / 2
_SMALL_SIDES = (1, 2, 3, 4, 7, 7, 8, 10, 13, 14, 14, 16, 19, 20, 28, 28, 32, 38, 40)
_SIDES = (*_SMALL_SIDES, 56, 56, 64, 75, 80, 112, 128, 160, 224, 320, 640)
_BATCHES = (1,) * 10 + (2, 2, 3, 4, 4, 8, 8, 16, 32, 64)
_ROUND_CHANNELS = (8, 16, 24, 32, 40, 48, 64, 80, 96, 128, 144, 160, 192, 256, 320, 384, 512, 576)
_WIDE_CHANNELS = (672, 768, 960, 1024, 1280, 2048)
_ODD_CHANNELS = (5, 7, 13, 17, 19, 21, 37, 58, 67, 85, 91, 116, 131, 255, 257, 425)
_ACTIVATIONS = ("relu",) * 6 + ("silu", "linear") * 3 + ("relu6", "hardswish", "leaky", "gelu") * 2
_RARE_ACTIVATIONS = ("prelu", "sigmoid", "tanh", "mish", "elu")


class Draw:
    """The random choices of one attempt at a case, which has this index among those of its kind."""

    def __init__(self, seed: str, index: int, attempt: int) -> None:
        self._random = random.Random(f"{seed} {attempt}")
        # Steps of the golden ratio fill a range evenly, however many of them there are.
        spread = (random.Random(seed).random() + index * _GOLDEN_RATIO) % 1
        self._place = {1: 0.999, 2: 0.0}.get(index, spread)
        self.dims = self.of("static", "static", "dynbatch", "dynamic", "dynamic")
        """Which dims are dynamic: none, the batch, or the batch and the sizes."""

    def of(self, *choices: T) -> T:
        # Of all its methods, Python promises only for `random` that it never changes.
        return choices[int(self._random.random() * len(choices))]

    def along(self, *sizes: int) -> int:
        """The cases of a kind cover these ascending sizes evenly, and reach both of their ends."""
        return sizes[int(self._place * len(sizes))]

    def one_in(self, count: int) -> bool:
        return self._random.random() * count < 1

    def batch(self) -> int:
        return self.of(*_BATCHES)

    def activation(self) -> str:
        return self.of(*_RARE_ACTIVATIONS) if self.one_in(10) else self.of(*_ACTIVATIONS)

    def map(self, least: int = 1) -> tuple[int, int]:
        """Most maps are square. The others have the shape of a photo or of a line of text."""
        height = self.along(*(side for side in _SIDES if side >= least))
        width = self.of(*[height] * 6, height * 4 // 3, height * 4)
        return height, min(640, width)

    def channels(self, side: int) -> int:
        """Networks get wider as their maps get smaller."""
        if self.one_in(5):
            choices: Sequence[int] = _ODD_CHANNELS
        else:
            choices = _ROUND_CHANNELS + _WIDE_CHANNELS
        least, most = min(32, 512 // side), 14336 // side
        return self.of(*(count for count in choices if least <= count <= most))

    def dynamic(self, *names: str | None) -> list[str | None]:
        """Return those of these names of dims that are dynamic in this case."""
        if self.dims == "dynamic":
            return list(names)
        return [name if (name, self.dims) == ("batch", "dynbatch") else None for name in names]

    def image(self, net: Net, channels: int, sizes: Shape) -> Value:
        names = ("height", "width") if len(sizes) == 2 else ("length",)
        return net.input((self.batch(), channels, *sizes), self.dynamic("batch", None, *names))

    def tokens(self, net: Net, count: int, width: int) -> Value:
        return net.input((self.batch(), count, width), self.dynamic("batch", "tokens"))


def spell(shape: Shape) -> str:
    return "x".join(map(str, shape))
