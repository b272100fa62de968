"""How long work says what it is doing."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str], None]
"""A function that is told each activity as it starts."""


def no_progress(activity: str) -> None:
    pass
