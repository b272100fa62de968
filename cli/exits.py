"""Exit statuses."""

import enum


class Exit(enum.IntEnum):
    DONE = 0
    DIFFERENT = 1
    BAD_INPUT = 2
    FAULT = 3
    CLOSED_PIPE = 141
