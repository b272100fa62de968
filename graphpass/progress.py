"""How long work says what it is doing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self, TypeAlias

Progress: TypeAlias = Callable[[str], None]
"""A function that is told each activity as it starts."""


def no_progress(activity: str) -> None:
    pass


def within(progress: Progress, part: str) -> Progress:
    """Say of each activity which part of the work it belongs to."""

    def report(activity: str) -> None:
        if isinstance(activity, Step):
            progress(Step(f"{part}: {activity.activity}", activity.done, activity.total))
        else:
            progress(f"{part}: {activity}")

    return report


class Step(str):
    """An activity that is one of a known number, so that a terminal can draw a bar."""

    activity: str
    done: int
    total: int

    def __new__(cls, activity: str, done: int, total: int) -> Self:
        step = super().__new__(cls, f"{activity} ({done + 1} of {total})")
        step.activity, step.done, step.total = activity, done, total
        return step
