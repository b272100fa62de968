"""What onnxruntime's profiler tells about a model's runs."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from graphpass.runtime.sessions import profiler_events
from graphpass.runtime.setup import Feed, SessionSetup

Shape: TypeAlias = tuple[int, ...]

_WITH_BODIES = ("If", "Loop", "Scan", "SequenceMap")


class Argument(NamedTuple):
    element: str
    """The type goes by its name in ONNX, such as "float"."""
    shape: tuple[int, ...]


class Workload(NamedTuple):
    """An op, on tensors of certain shapes."""

    op_type: str
    arguments: tuple[Argument, ...]


def profile(setup: SessionSetup, feed: Feed, runs: int = 5) -> dict[str, tuple[int, float]]:
    """For each op type: how many nodes ran, and their seconds in a typical run."""
    durations = defaultdict(list)
    for event in profiler_events(setup, [feed] * runs):
        node = event["args"]["op_name"], event["name"], event["args"].get("node_index")
        durations[node].append(event["dur"] * 1e-6)
    nodes = Counter(op_type for op_type, _, _ in durations)
    seconds: dict[str, float] = defaultdict(float)
    for (op_type, _, _), samples in durations.items():
        seconds[op_type] += statistics.median(samples) * len(samples) / runs
    return {op_type: (count, seconds[op_type]) for op_type, count in nodes.items()}


def workloads(setup: SessionSetup, feed: Feed, runs: int = 2) -> dict[Workload, float]:
    """The seconds that each workload takes in an undisturbed run."""
    durations = defaultdict(list)
    for event in profiler_events(setup, [feed] * runs):
        op_type = event["args"]["op_name"]
        if op_type in _WITH_BODIES:  # Their nodes have events too.
            continue
        arguments = tuple(
            Argument(element, tuple(shape))
            for tensor in event["args"].get("input_type_shape", ())
            for element, shape in tensor.items()
        )
        durations[Workload(op_type, arguments)].append(event["dur"] * 1e-6)
    return {
        workload: statistics.median_low(samples) * len(samples) / runs
        for workload, samples in durations.items()
    }


def node_seconds(setup: SessionSetup, feed: Feed, runs: int, saved: Path) -> dict[str, float]:
    """For each node of the model that onnxruntime leaves in `saved`: its time in a typical run.

    That of a branch or a loop is without the nodes in it, whose events come first.
    """
    events = profiler_events(setup, [feed] * runs, saved)
    by_run: dict[str, list[float]] = defaultdict(lambda: [0.0] * runs)
    finished: list[dict[str, Any]] = []
    for index, event in enumerate(events):
        own = event["dur"]
        while event["args"]["op_name"] in _WITH_BODIES and finished:
            if finished[-1]["ts"] < event["ts"]:
                break
            own -= finished.pop()["dur"]
        finished.append(event)
        by_run[_node_name(event)][index * runs // len(events)] += max(own, 0) * 1e-6
    return {name: statistics.median(seconds) for name, seconds in by_run.items()}


def node_shapes(setup: SessionSetup, feed: Feed) -> dict[str, list[tuple[list[Shape], ...]]]:
    """For each node by its name: the shapes of its inputs and results, each time that it ran."""
    shapes: dict[str, list[tuple[list[Shape], ...]]] = defaultdict(list)
    for event in profiler_events(setup, [feed]):
        shapes[_node_name(event)].append((_shapes(event, "input"), _shapes(event, "output")))
    return dict(shapes)


def result_shapes(setup: SessionSetup, feeds: Sequence[Feed]) -> dict[str, list[Shape]]:
    """For each node by its name: the shape of its first result, each time that it ran."""
    shapes: dict[str, list[Shape]] = defaultdict(list)
    for event in profiler_events(setup, feeds):
        shapes[_node_name(event)] += _shapes(event, "output")[:1]
    return dict(shapes)


def _node_name(event: dict[str, Any]) -> str:
    return str(event["name"].removesuffix("_kernel_time"))


def _shapes(event: dict[str, Any], side: str) -> list[Shape]:
    tensors = event["args"].get(f"{side}_type_shape", ())
    return [tuple(shape) for tensor in tensors for shape in tensor.values()]
