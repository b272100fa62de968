"""A GPU through its driver alone, with times from the device's own clock."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime as ort
from bridge import Bridge
from cuda.bindings import driver
from trials import Form

from graphpass.runtime.setup import Feed

_ROUNDS, _SAMPLE_SECONDS, _COPIED_BYTES = 9, 0.004, 2**29


class Device:
    def __init__(self, number: int, scratch: Path) -> None:
        self.number, self._bridge = number, Bridge(scratch, number)
        self.name = _call("cuDeviceGetName", 100, number).partition(b"\0")[0].decode()
        kind = "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY"
        parts = (getattr(driver.CUdevice_attribute, f"{kind}_{n}") for n in ("MAJOR", "MINOR"))
        self.arch = "sm_" + "".join(str(_call("cuDeviceGetAttribute", p, number)) for p in parts)
        self._events = _call("cuEventCreate", 0), _call("cuEventCreate", 0)

    def open(self, form: Form) -> ort.InferenceSession:
        assert form.library is not None
        return replace(form, library=self._bridge.to(form.library)).open(1)

    def time(self, forms: Sequence[Form], feed: Feed) -> list[tuple[list[Any], float]]:
        """Return the results and the seconds of models that have nothing but groups."""
        sessions, results, replays = [self.open(form) for form in forms], [], []
        with self._bridge.switched_on("records"):
            for session in sessions:
                first = self._bridge.recorded
                results.append(session.run(None, feed))
                replays.append(partial(self._bridge.replay, range(first, self._bridge.recorded)))
        seconds = self._in_turn(replays)
        self._bridge.forget()
        return list(zip(results, seconds, strict=True))

    def copy_bandwidth(self) -> float:
        """Return the bytes that a large copy reads and writes in a second."""
        source, target = (_call("cuMemAlloc", _COPIED_BYTES) for _ in range(2))

        def copy(times: int) -> None:
            for _ in range(times):
                _call("cuMemcpyDtoDAsync", target, source, _COPIED_BYTES, self._bridge.stream)

        (seconds,) = self._in_turn([copy])
        for memory in (source, target):
            _call("cuMemFree", memory)
        return 2 * _COPIED_BYTES / seconds

    def _in_turn(self, actions: Sequence[Callable[[int], None]]) -> list[float]:
        repeats = [max(3, int(_SAMPLE_SECONDS / self._seconds(action, 3))) for action in actions]
        rounds = [list(map(self._seconds, actions, repeats)) for _ in range(_ROUNDS)]
        return [statistics.median(samples) for samples in zip(*rounds, strict=True)]

    def _seconds(self, action: Callable[[int], None], times: int) -> float:
        start, end = self._events
        _call("cuEventRecord", start, self._bridge.stream)
        action(times)
        _call("cuEventRecord", end, self._bridge.stream)
        _call("cuEventSynchronize", end)
        return float(_call("cuEventElapsedTime", start, end)) / 1e3 / times


def _call(name: str, *arguments: object) -> Any:
    failure, *results = getattr(driver, name)(*arguments)
    if failure:
        raise RuntimeError(f"{name} failed with {failure!r}")
    return results[0] if results else None
