"""The pass manager, which runs every pipeline and records what each pass did."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphpass.errors import GraphpassError, InternalError
from graphpass.graph.collector import collector_paused
from graphpass.graph.walk import nested_graphs
from graphpass.passes.base import Context, FixedPoint, Pass, Remark
from graphpass.progress import Progress, no_progress

_MAX_ROUNDS = 16


@dataclass(frozen=True)
class NamedPass:
    """One entry of a pipeline."""

    name: str
    action: Pass | FixedPoint
    inner: tuple[NamedPass, ...] = ()
    """The members of a fixed point, without those that are skipped."""
    is_custom: bool = False


@dataclass(frozen=True)
class PassRecord:
    name: str
    seconds: float
    counts: dict[str, int]
    """What the pass changed. The keys are labels for people, and may be reworded."""
    remarks: tuple[Remark, ...]
    """Why the pass left nodes alone."""
    nodes_before: int
    nodes_after: int
    """Both include the nodes of branches and loop bodies. A group counts as one."""
    inner: tuple[PassRecord, ...] = ()
    """Each run of a pass within this one, in order. Their times and counts are in this one's."""
    findings: tuple[str, ...] = ()
    """The work that it dropped, or a flag with which it could drop more."""


def run_pipeline(
    context: Context, pipeline: Iterable[NamedPass], progress: Progress = no_progress
) -> tuple[PassRecord, ...]:
    return tuple(record for _, record in trace_pipeline(context, pipeline, progress))


def trace_pipeline(
    context: Context,
    pipeline: Iterable[NamedPass],
    progress: Progress = no_progress,
    with_inner: bool = False,
) -> Iterator[tuple[NamedPass, PassRecord]]:
    """Run the pipeline, and pause after each pass so that the caller can look at the model.

    With `with_inner`, it also pauses after each member of a fixed point.
    """
    nodes = _count_nodes(context.model)
    for entry in pipeline:
        progress(f"running {entry.name}")
        if isinstance(entry.action, FixedPoint):
            record = yield from _run_fixed_point(context, entry, nodes, with_inner)
        else:
            record = _run_pass(context, entry, nodes)
        nodes = record.nodes_after
        yield entry, record


def _run_fixed_point(
    context: Context, entry: NamedPass, nodes_before: int, with_inner: bool
) -> Generator[tuple[NamedPass, PassRecord], None, PassRecord]:
    records: list[PassRecord] = []
    counts: Counter[str] = Counter()
    nodes, seconds = nodes_before, 0.0
    for _ in range(_MAX_ROUNDS):
        changes_before = counts.total()
        for member in entry.inner:
            record = _run_pass(context, member, nodes)
            records.append(record)
            counts.update(record.counts)
            nodes, seconds = record.nodes_after, seconds + record.seconds
            if with_inner:
                yield member, record
        if counts.total() == changes_before:
            break
        start = time.perf_counter()
        context.facts.refresh()
        seconds += time.perf_counter() - start
    remarks = tuple(remark for record in records for remark in record.remarks)
    return PassRecord(
        entry.name, seconds, dict(counts), remarks, nodes_before, nodes, tuple(records)
    )


@collector_paused()
def _run_pass(context: Context, entry: NamedPass, nodes_before: int) -> PassRecord:
    assert isinstance(entry.action, Pass)
    context.counts, context.remarks, context.findings = Counter(), [], []
    start = time.perf_counter()
    try:
        entry.action.run(context)
    except (GraphpassError, MemoryError):
        raise
    except Exception as error:
        raise InternalError(
            f"the pass {entry.name} failed with {error!r}. `--skip {entry.name}` leaves it out"
        ) from error
    seconds = time.perf_counter() - start
    counts, remarks = dict(context.counts), tuple(context.remarks)
    nodes_after = _count_nodes(context.model) if counts or entry.is_custom else nodes_before
    findings = tuple(context.findings)
    return PassRecord(entry.name, seconds, counts, remarks, nodes_before, nodes_after, (), findings)


def _count_nodes(model: ir.Model) -> int:
    return sum(len(graph) for graph in nested_graphs(model.graph))


def with_pass(pipeline: Sequence[NamedPass], kind: type, action: Pass) -> list[NamedPass]:
    """Put a pass in the place of each of a kind."""
    return [replace(e, action=action) if isinstance(e.action, kind) else e for e in pipeline]
