"""Deciding whether one session is clearly slower than another, on a machine that may be noisy."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Sequence

from graphpass.runtime import sessions
from graphpass.runtime.sessions import Session
from graphpass.runtime.setup import Feed
from graphpass.runtime.timing import Timing

MARGIN = 1.03
"""Two sessions of one model can differ by nearly this much, through where their memory lies."""
_LARGE_LOSS = 1.25
_TIMING_SECONDS = 0.4
_TIMING_ROUNDS = (1, 3, 3)
"""The fewest rounds of each timing. The first is short, as most comparisons end with it."""


def time_in_turn(
    runners: Sequence[Session], feed: Feed, seconds: float, min_rounds: int
) -> list[Timing]:
    """Every timing of the guard, the tuner and the summary comes from here."""
    return sessions.time_sessions(runners, feed, seconds, min_rounds)


def loses_overall(slowdowns: Collection[float], margin: float) -> bool:
    """Weigh a slowdown for each set of inputs. Only a large loss outweighs a win on one of them."""
    if min(slowdowns) < 1 / MARGIN:
        return statistics.geometric_mean(slowdowns) > _LARGE_LOSS
    return max(slowdowns) > margin


def clear_slowdown(runner: Session, rival: Session, feeds: Sequence[Feed]) -> float | None:
    """Return the worst slowdown of `runner`, if it loses in each of several timings."""
    for rounds in _TIMING_ROUNDS:
        pairs = [time_in_turn([runner, rival], feed, _TIMING_SECONDS, rounds) for feed in feeds]
        slowdowns = [steady_slowdown(own, other) for own, other in pairs]
        if not loses_overall(slowdowns, MARGIN) or any(own.is_disturbed for own, _ in pairs):
            return None
    return max(slowdowns)


def steady_slowdown(own: Timing, other: Timing) -> float:
    """Noise that hits one side shows in the typical round or in the best, but seldom in both.

    So this is the nearer to 1 of the two ratios, or 1 if they contradict each other.
    """
    return statistics.median([other.speedup_over(own), min(own.samples) / min(other.samples), 1])
