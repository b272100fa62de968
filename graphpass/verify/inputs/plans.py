"""The sizes and styles of value that a check tries, in order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from graphpass.verify.inputs.sizes import STRIDE, Sizing
from graphpass.verify.inputs.styles import Padding, Spread, Style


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
            yield replace(same, spatial=STRIDE)
            return
        yield from (replace(same, batch=n, length=n, spatial=n) for n in (2, 3, 4, 8))
        # Weights that are inputs have rows for several gates: 4 and 3 times the columns.
        yield from (replace(same, batch=b, length=n, spatial=STRIDE) for b, n in ((16, 4), (15, 5)))

    def large_sizings(self) -> Iterator[Sizing]:
        """A ladder, for a model whose demands show only when it runs."""
        if self.sizing.spatial == 1:
            return
        for size in (*range(2 * STRIDE, 21 * STRIDE, STRIDE), 2**10, 2**12, 2**14):
            same = replace(self.sizing, length=size, spatial=min(size, 2**10), distinct=False)
            yield from (same, replace(same, batch=1))


TYPICAL = Style(Spread.TYPICAL, padding=Padding.NONE, option=0)
_AWKWARD = Style(Spread.TYPICAL, padding=Padding.RIGHT, option=1)
_PLAIN = [
    CasePlan(Sizing(1, 32, 192, distinct=False), TYPICAL),
    CasePlan(Sizing(2, 13, 64), _AWKWARD),
    CasePlan(Sizing(1, 1, 1, distinct=False), Style(padding=Padding.NONE, option=2)),
]
_DECODING = [
    CasePlan(Sizing(1, 1, 64, past=32), TYPICAL),
    CasePlan(Sizing(2, 13, 64, past=0), _AWKWARD),
    CasePlan(Sizing(2, 5, 32, past=7), Style(option=2)),
]
_SIZINGS = [Sizing(3, 17, 10), Sizing(5, 4, 7), Sizing(17, 3, 5), Sizing(2, 131, 18)]

SHORT = CasePlan(Sizing(1, 8, 64, distinct=False), TYPICAL)
REVERSED = CasePlan(replace(_PLAIN[1].sizing, is_reversed=True), _AWKWARD)
"""A case for a model with several dims of one role, in which the first is the largest."""
LONG = (4100, 1100, 520, 260, 130)
"""Each length lies just past a power of two."""

LAST_RESORTS = [replace(TYPICAL, spread=spread) for spread in (Spread.ZEROS, Spread.ONES)]
"""Tried where a model runs at no size. After them come the first styles of `searching`."""


def basic(has_cache: bool, has_branches: bool) -> list[CasePlan]:
    """A typical case, an awkward one and the smallest.

    A decoder gets one token on a filled cache, a prompt on an empty one, and several on a filled.
    """
    plans = _DECODING if has_cache else _PLAIN
    if not has_branches:
        return plans
    return [
        *plans,
        CasePlan(plans[0].sizing, replace(_AWKWARD, sign=1)),
        CasePlan(plans[1].sizing, replace(TYPICAL, sign=-1)),
    ]


def large(has_cache: bool, has_mask: bool) -> list[CasePlan]:
    """Cases of a size that a service gets, from the costliest down."""
    if has_mask and not has_cache:
        style = replace(TYPICAL, padding=Padding.RIGHT)
        batches = [(8, 192), (8, 96), (4, 96), (4, 48), (4, 24)]
        return [CasePlan(Sizing(n, size, 256, distinct=False), style) for n, size in batches]
    sizes = [(4, 384, 640), (1, 384, 640), (2, 128, 384), (1, 128, 256)]
    sizings = [Sizing(*each, distinct=False) for each in sizes]
    if has_cache:
        sizings = [replace(sizing, length=1, past=2 * sizing.length) for sizing in sizings]
    return [CasePlan(sizing, TYPICAL) for sizing in sizings]


def padded() -> list[CasePlan]:
    """A case for each way in which a mask hides positions, whatever the model costs."""
    sizing = Sizing(3, 13, STRIDE, distinct=False)
    paddings = (padding for padding in Padding if padding != Padding.NONE)
    return [CasePlan(sizing, Style(Spread.MASKS, padding=each, option=0)) for each in paddings]


def exploring(has_thresholds: bool, scales: list[float], max_scale: float) -> list[CasePlan]:
    """Cases that cover other values. A costly model gets only the first few."""
    styles = [
        *(Style(Spread.WIDE, scale) for scale in (8, *scales[:2], 1 / 16)),
        Style(Spread.WHOLE),
        Style(Spread.THRESHOLDS),
        Style(Spread.MIXED, scale=100),
        *(Style(Spread.BEYOND, sign=sign) for sign in (1, -1)),
        *(Style(Spread.WIDE, scale) for scale in (1, 100, 1e-3, *scales[2:])),
        Style(Spread.WHOLE, padding=Padding.WHOLE_ROW),
        Style(Spread.WHOLE, scale=4),
        *(Style(Spread.WIDE, scale) for scale in (3, 0.3, 25)),
    ]
    if has_thresholds:
        styles.insert(0, Style(Spread.THRESHOLDS))
    return _planned([style for style in styles if style.scale <= max_scale])


def searching() -> list[CasePlan]:
    """Cases that are kept only if they take a new branch, or give an output its first evidence."""
    styles = [
        *(Style(Spread.BEYOND, sign=sign) for sign in (1, -1)),
        *(Style(Spread.WIDE, scale) for scale in (8, 300)),
        *(Style() for _ in range(8)),
        Style(Spread.THRESHOLDS),
        *(Style(Spread.WIDE, scale, sign) for scale in (1, 30, 1e4, 1e-2) for sign in (1, -1)),
    ]
    return [*_planned([replace(style, is_bold=True) for style in styles]), *padded()]


def _planned(styles: list[Style]) -> list[CasePlan]:
    return [CasePlan(_SIZINGS[n % len(_SIZINGS)], style) for n, style in enumerate(styles)]
