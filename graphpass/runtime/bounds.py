"""Limits on the time and the memory of one run."""

from __future__ import annotations

import contextlib
import mmap
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from graphpass.errors import RunError, TooMuchWorkError

_WATCHER = ThreadPoolExecutor(1)  # Starting a thread takes longer than a run of a small model.


@contextlib.contextmanager
def bounded(seconds: float | None, memory: int | None, stop: Callable[[], Any]) -> Iterator[None]:
    """Call `stop` when the time is up, and let allocations fail once they add `memory` bytes."""
    if seconds is None:
        yield
        return
    try:
        with (running := threading.Lock()):
            is_in_time = _WATCHER.submit(lambda: running.acquire(timeout=seconds) or stop())
            with _memory_limit(memory):
                yield
    except RunError as error:
        if not is_in_time.result():
            raise TooMuchWorkError(f"it was still running after {seconds} s") from error
        raise


@contextlib.contextmanager
def _memory_limit(more: int | None) -> Iterator[None]:
    # Other systems leave mapped memory out of the data limit.
    if more is None or sys.platform != "linux":
        yield
        return
    import resource

    before = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = int(Path("/proc/self/statm").read_bytes().split()[5]) * mmap.PAGESIZE + more
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
