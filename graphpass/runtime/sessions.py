"""Sessions that live in a worker process. A crash there is a `RunError` here."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from graphpass import limits
from graphpass.errors import DeviceFaultError, GraphpassError, RunError
from graphpass.runtime.setup import Feed, NodesByType, SessionSetup
from graphpass.runtime.timing import Timing

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; from graphpass.runtime.worker import serve; serve()"
)

_per_thread = threading.local()


class _Worker:
    def __init__(self) -> None:
        self.numbers = itertools.count()
        self._parent = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, *filter(None, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"ORT_DISABLE_TELEMETRY": "1", **os.environ},  # it reports on each model otherwise
        )
        self._stop = weakref.finalize(self, _end, self._process, self._parent)

    @property
    def is_usable(self) -> bool:
        return self._parent == os.getpid() and self._process.poll() is None

    def call(self, method: str, *arguments: Any) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        try:
            pickle.dump((method, arguments), requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
            reply = pickle.load(replies)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            status = self._process.wait()
            self._stop()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise RunError(f"onnxruntime crashed ({cause})") from error
        except BaseException:  # an interrupted call leaves the pipes out of step
            self._stop()
            raise
        if isinstance(reply, DeviceFaultError):  # Only a new process gets a working GPU again.
            self._stop()
        if isinstance(reply, GraphpassError):
            raise reply
        return reply


def _end(process: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:
        process.kill()
        with contextlib.suppress(OSError), process:
            pass


def _worker() -> _Worker:
    """This thread's worker, which is kept because starting one takes a quarter of a second."""
    worker: _Worker | None = getattr(_per_thread, "worker", None)
    if worker is None or not worker.is_usable:
        worker = _per_thread.worker = _Worker()
    return worker


def _anchored(setup: SessionSetup) -> SessionSetup:
    """The worker does not follow this process from one folder to another."""
    model = setup.model.absolute() if isinstance(setup.model, Path) else setup.model
    return replace(setup, model=model, libraries=tuple(p.absolute() for p in setup.libraries))


class Session:
    """Opens on first use, and again after it was closed or its worker was lost."""

    def __init__(self, setup: SessionSetup) -> None:
        self.setup = _anchored(setup)
        self._place: tuple[_Worker, int] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def open(self) -> int:
        worker = _worker()
        if self._place is None or self._place[0] is not worker:
            number = next(worker.numbers)
            worker.call("open", number, self.setup)
            self._place = worker, number
        return self._place[1]

    def close(self) -> None:
        place, self._place = self._place, None
        if place is not None and place[0].is_usable:
            place[0].call("close", place[1])

    def run(self, feed: Feed, is_bounded: bool = False) -> Feed:
        """A run on generated inputs is bounded, since they may ask for anything."""
        number = self.open()
        # CUDA maps far more memory than it uses, so a limit on that would stop it.
        memory = limits.MAX_GENERATED_RUN_BYTES if self.setup.provider == "cpu" else None
        bounds = (limits.MAX_GENERATED_SECONDS, memory) if is_bounded else ()
        results: Feed = _worker().call("run", number, feed, *bounds)
        return results

    def placement(self) -> tuple[NodesByType, NodesByType]:
        """Return the nodes of a CUDA session that run on the GPU, and those on the CPU."""
        number = self.open()
        nodes: tuple[NodesByType, NodesByType] = _worker().call("placement", number)
        return nodes


def run_once(setup: SessionSetup, feed: Feed) -> Feed:
    with Session(setup) as session:
        return session.run(feed)


def time_sessions(
    sessions: Sequence[Session], feed: Feed, seconds: float, min_rounds: int
) -> list[Timing]:
    """Time the sessions in turn, for about `seconds` in all."""
    numbers = [session.open() for session in sessions]
    timings: list[Timing] = _worker().call("time", numbers, feed, seconds, min_rounds)
    return timings


def profiler_events(
    setup: SessionSetup, feeds: Sequence[Feed], saved: Path | None = None
) -> list[dict[str, Any]]:
    """Run the model on each feed, and return an event for each time that a node ran.

    `saved` gets the model as onnxruntime runs it.
    """
    events: list[dict[str, Any]] = _worker().call("profile", _anchored(setup), feeds, saved)
    return events
