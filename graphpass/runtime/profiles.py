"""What onnxruntime's profiler tells about a model's runs."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from graphpass.runtime.sessions import profiler_events
from graphpass.runtime.setup import Feed, SessionSetup

Shape: TypeAlias = tuple[int, ...]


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
        if op_type in ("If", "Loop", "Scan", "SequenceMap"):  # Their nodes have events too.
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


def result_shapes(setup: SessionSetup, feeds: Sequence[Feed]) -> dict[str, list[Shape]]:
    """For each node by its name: the shape of its first result, each time that it ran."""
    shapes: dict[str, list[Shape]] = defaultdict(list)
    for event in profiler_events(setup, feeds):
        for tensor in event["args"].get("output_type_shape", ())[:1]:
            shapes[event["name"].removesuffix("_kernel_time")] += map(tuple, tensor.values())
    return dict(shapes)
