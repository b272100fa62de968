"""Holding each row of a batch to what the original, with its fixed batch, gives for that row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.frontends.batch.flow import Batch
from graphpass.graph.dataflow import varying_outputs, varying_values
from graphpass.runtime.setup import Feed
from graphpass.verify.compare.difference import compare, error_of
from graphpass.verify.compare.evidence import Evidence
from graphpass.verify.compare.noise import NoiseMeter
from graphpass.verify.compare.perturb import MAX_PROBES
from graphpass.verify.compare.results import form_problem
from graphpass.verify.compare.tolerance import Tolerance, tolerance_for
from graphpass.verify.feeds import Case
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.report import Verdict
from graphpass.verify.suite import Suite

_VALUES_AT_ONCE = 64
_CLEAR_ERROR = 0.02
"""Rounding does not take an inner value this far from itself."""


def row_count(batch: Batch, feed: Feed) -> int:
    """Return 0 if the inputs do not agree on it."""
    counts = {np.shape(feed[name])[axis] for name, axis in batch.axes if name in feed}
    return counts.pop() if len(counts) == 1 else 0


class RowCheck:
    def __init__(self, original: ModelUnderTest, batched: ModelUnderTest, batch: Batch) -> None:
        self._original, self._batched, self._batch = original, batched, batch

    def first_fault(self, given: Sequence[Case], seed: int) -> ir.Node | None:
        """Return a node at which a row gets another result. Raises `RunError` if nothing runs."""
        batched = self._batched
        tolerance = tolerance_for(batched.model, Tolerance())
        actual = Suite([batched], given, tolerance, seed).expected
        cases = [case for case in actual if row_count(self._batch, case.feed)]
        if not cases and any(name in case.feed for case in actual for name, _ in self._batch.axes):
            raise RunError("no inputs were found that agree on their number of rows")
        expected = {case: self._row_by_row(self._original.run, case.feed) for case in cases}
        evidence = Evidence(varying_outputs(batched.model), tolerance)
        meter, undecided = NoiseMeter(batched, tolerance), []
        for case in cases:
            evidence.add(actual[case], is_given=case in given)
            for name, got in actual[case].items():
                want = self._joined(expected[case][name], got, case.feed)
                verdict = compare(name, want, got, tolerance).verdict
                if verdict != Verdict.MATCH:
                    noise = meter.measure(case, MAX_PROBES, actual[case])[name]
                    verdict = compare(name, want, got, tolerance, noise).verdict
                if verdict == Verdict.MISMATCH:
                    return self._first_inner_fault(case) or batched.cutter.values[name].producer()
                if verdict != Verdict.MATCH:
                    undecided.append(case)
        if evidence.lacking():
            undecided += cases[:1]
        return next(filter(None, map(self._first_inner_fault, dict.fromkeys(undecided))), None)

    def _first_inner_fault(self, case: Case) -> ir.Node | None:
        ours, theirs = self._original.cutter, self._batched.cutter
        varying, setup = varying_values(self._batched.model.graph), self._batched.setup
        shared = (name for name in theirs.cut_points if name in ours.cut_points)
        names = [name for name in shared if theirs.values[name] in varying]
        for start in range(0, len(names), _VALUES_AT_ONCE):
            some = names[start : start + _VALUES_AT_ONCE]
            parts = self._row_by_row(partial(ours.fragment(some, ()).run, setup), case.feed)
            for name, got in theirs.fragment(some, ()).run(setup, case.feed).items():
                # An axis that holds more than the batch may hold it in any order.
                sizes = zip(parts[name][0].shape, got.shape, strict=False)
                if all(old in (new, self._batch.size) for old, new in sizes):
                    want = self._joined(parts[name], got, case.feed)
                    if form_problem(want, got) or error_of(want, got) > _CLEAR_ERROR:
                        return theirs.values[name].producer()
        return None

    def _row_by_row(self, run: Callable[[Feed], Feed], feed: Feed) -> dict[str, list[Any]]:
        """Run as many rows at a time as the original takes. The first rows fill up the last run."""
        count, size, runs = row_count(self._batch, feed), self._batch.size, []
        for start in range(0, count, size):
            rows = np.arange(start, start + size) % count
            part = {n: np.take(feed[n], rows, axis) for n, axis in self._batch.axes if n in feed}
            runs.append(run(feed | part))
        return {name: [results[name] for results in runs] for name in runs[0]}

    def _joined(self, parts: list[Any], like: Any, feed: Feed) -> Any:
        """Put the results of the runs together, along the axis on which the batch has grown."""
        first = parts[0]
        if isinstance(first, list) and first and isinstance(first[0], dict):  # This is a ZipMap's.
            return [row for part in parts for row in part][: row_count(self._batch, feed)]
        if not isinstance(first, np.ndarray) or any(part.shape != first.shape for part in parts):
            return first
        sizes = enumerate(zip(first.shape, np.shape(like), strict=False))
        if (axis := next((axis for axis, (old, new) in sizes if old != new), None)) is None:
            # A result without a batch has to be that of every row.
            return first if form_problem(first, like) else max(parts, key=partial(error_of, like))
        length = first.shape[axis] * row_count(self._batch, feed) // self._batch.size
        return np.take(np.concatenate(parts, axis), range(length), axis)
