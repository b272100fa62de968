"""The sizes and styles of value that a check tries, in order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from graphpass.verify.inputs.sizes import Sizing
from graphpass.verify.inputs.values import Spread, Style


@dataclass(frozen=True)
class CasePlan:
    """What one case should look like."""

    sizing: Sizing
    style: Style

    def small_sizings(self) -> Iterator[Sizing]:
        """The planned sizing, and then others that cost as little."""
        sizing, same = self.sizing, replace(self.sizing, distinct=False)
        yield from (sizing, same, replace(same, batch=1))
        if sizing.spatial == 1:
            yield replace(same, spatial=32)
        else:
            yield from (replace(same, batch=n, length=n, spatial=n) for n in (2, 3, 4, 8))
            # Weights that are inputs have rows for several gates: 4 and 3 times the columns.
            yield from (replace(same, batch=b, length=n, spatial=32) for b, n in ((16, 4), (15, 5)))

    def large_sizings(self) -> Iterator[Sizing]:
        if self.sizing.spatial == 1:
            return
        for length, spatial in _LARGER:
            sizing = replace(self.sizing, length=length, spatial=spatial)
            same = replace(sizing, distinct=False)
            yield from (sizing, same, replace(same, batch=1))


# Multiples of 32 survive the strides of image models, and audio models want a window's length.
_LARGER = [(64, 256), (512, 224), (256, 512), (576, 640), (288, 384), (16000, 1024)]

_PLAIN = [
    CasePlan(Sizing(1, 32, 192, distinct=False), Style(0)),
    CasePlan(Sizing(2, 13, 64), Style(1)),
    CasePlan(Sizing(1, 1, 1, distinct=False), Style(2)),
]
_DECODING = [
    CasePlan(Sizing(1, 1, 64, past=32), Style(0)),
    CasePlan(Sizing(2, 13, 64, past=0), Style(1)),
    CasePlan(Sizing(2, 5, 32, past=7), Style(2)),
]
_SIZINGS = [Sizing(3, 17, 10), Sizing(5, 4, 7), Sizing(17, 3, 5), Sizing(2, 131, 18)]

LAST_RESORTS = [Style(0, Spread.ZEROS), Style(0, Spread.ONES)]
"""Tried where a model runs at no size. Before them come the first styles of `searching`."""


def basic(has_cache: bool, has_branches: bool) -> list[CasePlan]:
    """A typical case, an awkward one and the smallest.

    A decoder gets one token on a filled cache, a prompt on an empty one, and several on a filled.
    """
    plans = _DECODING if has_cache else _PLAIN
    if not has_branches:
        return plans
    return [
        *plans,
        CasePlan(plans[0].sizing, Style(1, sign=1)),
        CasePlan(plans[1].sizing, Style(0, sign=-1)),
    ]


def exploring(has_thresholds: bool, scales: list[float], max_scale: float) -> list[CasePlan]:
    """Cases that cover other values. A costly model gets only the first few."""
    styles = [
        *(Style(spread=Spread.WIDE, scale=scale) for scale in (8, *scales[:2], 1 / 16)),
        Style(spread=Spread.WHOLE),
        Style(spread=Spread.THRESHOLDS),
        Style(spread=Spread.MIXED, scale=100),
        *(Style(spread=Spread.BEYOND, sign=sign) for sign in (1, -1)),
        *(Style(spread=Spread.WIDE, scale=scale) for scale in (1, 100, 1e-3, *scales[2:])),
        *(Style(spread=Spread.WHOLE, scale=scale) for scale in (1, 4)),
        *(Style(spread=Spread.WIDE, scale=scale) for scale in (3, 0.3, 25)),
    ]
    if has_thresholds:
        styles.insert(0, Style(spread=Spread.THRESHOLDS))
    return _planned([style for style in styles if style.scale <= max_scale])


def past_limit(limit: int) -> list[CasePlan]:
    """A case that is longer than a limit in the model, unless the others already are."""
    if limit < max(sizing.length for sizing in _SIZINGS):
        return []
    return [CasePlan(Sizing(1, limit + 1, 32, distinct=False), Style(3))]


def searching() -> list[CasePlan]:
    """Cases that are kept only if they take a new branch, or give an output its first evidence."""
    styles = [
        *(Style(spread=Spread.BEYOND, sign=sign) for sign in (1, -1)),
        *(Style(spread=Spread.WIDE, scale=scale) for scale in (8, 300)),
        *(Style() for _ in range(8)),
        Style(spread=Spread.THRESHOLDS),
        *(
            Style(spread=Spread.WIDE, scale=scale, sign=sign)
            for scale in (1, 30, 1e4, 1e-2)
            for sign in (1, -1)
        ),
    ]
    return _planned([replace(style, is_bold=True) for style in styles])


def _planned(styles: list[Style]) -> list[CasePlan]:
    return [
        CasePlan(_SIZINGS[number % len(_SIZINGS)], replace(style, turn=3 + number))
        for number, style in enumerate(styles)
    ]
