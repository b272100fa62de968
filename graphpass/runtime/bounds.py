"""Limits on the time and the memory of one run."""

from __future__ import annotations

import contextlib
import mmap
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from graphpass.errors import RunError, TooMuchWorkError


@contextlib.contextmanager
def bounded(seconds: float | None, memory: int | None, stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` when the time is up, and let allocations fail once they add `memory` bytes."""
    if seconds is None:
        yield
        return
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        stop()

    timer = threading.Timer(seconds, expire)
    timer.start()
    try:
        with _memory_limit(memory):
            yield
    except RunError as error:
        if expired.is_set():
            raise TooMuchWorkError(f"it was still running after {seconds} s") from error
        raise
    finally:
        timer.cancel()


@contextlib.contextmanager
def _memory_limit(more: int | None) -> Iterator[None]:
    # Other systems leave mapped memory out of the data limit.
    if more is None or sys.platform != "linux":
        yield
        return
    import resource

    before = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE + more
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
