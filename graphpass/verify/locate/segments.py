"""Comparing two models value by value, with the reference's inner values fed to both.

Errors then cannot grow from one value to the next. That decides for a model whose outputs are too
noisy to compare, and it shows where a real difference starts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.graph.constants import constant_derived
from graphpass.graph.walk import dependencies, is_used
from graphpass.runtime.evaluate import EXCHANGEABLE_DTYPES
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.shapes.analysis import Facts
from graphpass.verify.compare.difference import compare
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.fragments import Cutter, Fragment
from graphpass.verify.locate.examine import examine
from graphpass.verify.locate.reproducer import Reproducer
from graphpass.verify.report import Difference, Divergence, Verdict

_WINDOW = 32
"""The values that are compared at a time, which bounds the memory in use."""
_MAX_NAME_CLASHES = 3
"""How many values in a row may share a name, but not a meaning, between the two models."""


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    agreeing: int = 0
    divergence: Divergence | None = None
    reproducer: Reproducer | None = None


class Segments:
    """The two models meet at the inner values that have the same name in both."""

    def __init__(
        self, reference: ir.Model, candidate: ir.Model, setup: SessionSetup, tolerance: Tolerance
    ) -> None:
        self._reference, self._candidate = Cutter(reference), Cutter(candidate)
        self._setup = setup
        self._tolerance = replace(tolerance, rtol={}, atol={})
        self._outputs = {value.name or "" for value in reference.graph.outputs}
        shared = set(_cut_points(reference))
        self._cut_points = [name for name in _cut_points(candidate) if name in shared]

    def compare(self, feed: Feed, setups: Sequence[SessionSetup]) -> list[Outcome]:
        """An outcome for each way of running the candidate."""
        try:
            return self._compare(feed, setups)
        except RunError:
            return [Outcome(Verdict.INCONCLUSIVE) for _ in setups]

    def _compare(self, feed: Feed, setups: Sequence[SessionSetup]) -> list[Outcome]:
        given = {*self._cut_points, *feed}
        windows = [
            self._candidate.fragment(self._cut_points[start : start + _WINDOW], given)
            for start in range(0, len(self._cut_points), _WINDOW)
        ]
        values = _ReferenceValues(self._reference, self._setup, feed, windows)
        covers_all = all(
            name in given or self._reference.values[name].producer() is None
            for name in self._outputs
        )
        outcomes = [Outcome(Verdict.MATCH if covers_all else Verdict.INCONCLUSIVE) for _ in setups]
        for window in windows:
            known = values.fetch(_names(window))
            for index, setup in enumerate(setups):
                if outcomes[index].verdict != Verdict.MISMATCH:
                    found = self._window(window, setup, known, given, values.fetch)
                    outcomes[index] = _combined(outcomes[index], found)
            if all(outcome.verdict == Verdict.MISMATCH for outcome in outcomes):
                break
            values.release(window)
        return outcomes

    def _window(
        self,
        window: Fragment,
        setup: SessionSetup,
        known: Feed,
        given: set[str],
        fetch: Callable[[list[str]], Feed],
    ) -> Outcome:
        verdicts: Counter[Verdict] = Counter()
        try:
            results = window.run(setup, known)
        except RunError:
            results = {}
        for name in window.results:
            is_close = name in results and (
                compare(name, known[name], results[name], self._tolerance).verdict == Verdict.MATCH
            )
            if is_close:
                verdicts[Verdict.MATCH] += 1
                continue
            difference, reproducer = self._examine(name, setup, given, fetch)
            verdict = difference.verdict
            if verdict == Verdict.MISMATCH and self._agrees_downstream([name], setup, given, fetch):
                continue
            if verdict == Verdict.MISMATCH:
                return Outcome(verdict, 0, self._divergence(difference), reproducer)
            verdicts[verdict] += 1
        is_open = verdicts[Verdict.INCONCLUSIVE]
        return Outcome(Verdict.INCONCLUSIVE if is_open else Verdict.MATCH, verdicts[Verdict.MATCH])

    def _examine(
        self, name: str, setup: SessionSetup, given: set[str], fetch: Callable[[list[str]], Feed]
    ) -> tuple[Difference, Reproducer]:
        """Compare one value, allowing for the noise of its own segment."""
        theirs = self._candidate.fragment([name], given)
        # A node may compute one of its results from another, and then has the noise of both.
        siblings = {value.name for node in theirs.nodes for value in node.outputs}
        ours = self._reference.fragment([name], given - siblings)
        known = fetch([*_names(ours), *_names(theirs)])
        pair = Reproducer(ours, theirs, known)
        return examine(pair, known[name], (self._setup, setup), self._tolerance), pair

    def _agrees_downstream(
        self,
        names: list[str],
        setup: SessionSetup,
        given: set[str],
        fetch: Callable[[list[str]], Feed],
    ) -> bool:
        """Whether what follows a differing value agrees when each model uses its own.

        Other tools move a name when they merge nodes. If so, it stops being a cut point.
        """
        dropped: set[str] = set()
        for _ in range(_MAX_NAME_CLASHES):
            if self._outputs.intersection(names):
                return False
            dropped.update(names)
            remaining = given - dropped
            following = _next_cut_points(self._candidate, names, remaining)
            differences = [self._examine(name, setup, remaining, fetch)[0] for name in following]
            names = [d.name for d in differences if d.verdict != Verdict.MATCH]
            if following and not names:
                given -= dropped
                return True
        return False

    def _divergence(self, difference: Difference) -> Divergence:
        node = self._candidate.values[difference.name].producer()
        assert node is not None
        return Divergence(
            value=difference.name, node=node.name or "", op_type=node.op_type, difference=difference
        )


def _combined(so_far: Outcome, window: Outcome) -> Outcome:
    verdict = so_far.verdict if window.verdict == Verdict.MATCH else window.verdict
    return replace(window, verdict=verdict, agreeing=so_far.agreeing + window.agreeing)


def _cut_points(model: ir.Model) -> Iterator[str]:
    """The computed values that can be taken out of a run and fed back in."""
    facts, precomputed = Facts(model), constant_derived(model.graph)
    for node in model.graph:
        is_inner = node not in precomputed and node.op_type != "Constant"
        for value in node.outputs:
            is_wanted = value.is_graph_output() or (is_inner and is_used(value))
            declared = value.dtype if isinstance(value.type, ir.TensorType) else None
            if value.name and is_wanted and (facts[value].dtype or declared) in EXCHANGEABLE_DTYPES:
                yield value.name


def _names(fragment: Fragment) -> list[str]:
    return [*(value.name or "" for value in fragment.reads), *fragment.results]


def _next_cut_points(cutter: Cutter, names: list[str], cut_points: set[str]) -> list[str]:
    reached = {cutter.values[name] for name in names}
    found = []
    for name, value in cutter.values.items():
        node = value.producer()
        if node is not None and value not in reached and reached.intersection(dependencies(node)):
            if name in cut_points:
                found.append(name)
            else:
                reached.add(value)
    return found


class _ReferenceValues:
    """The reference's inner values, computed when first wanted and dropped when last used."""

    def __init__(
        self, cutter: Cutter, setup: SessionSetup, feed: Feed, windows: Sequence[Fragment]
    ) -> None:
        self._cutter, self._setup, self._feed = cutter, setup, feed
        self._known = dict(feed)
        self._wanted = Counter(name for window in windows for name in set(_names(window)))
        self._ran: set[ir.Node] = set()

    def fetch(self, names: list[str]) -> Feed:
        values = self._cutter.values
        missing = [n for n in dict.fromkeys(names) if n not in self._known and values[n].producer()]
        if missing:
            nodes = self._cutter.fragment(missing, self._known).nodes
            computed = (value.name or "" for node in nodes for value in node.outputs)
            on_the_way = [n for n in computed if self._wanted[n] and n not in self._known]
            fragment = self._cutter.fragment(dict.fromkeys([*missing, *on_the_way]), self._known)
            self._known.update(fragment.run(self._setup, self._known))
            self._ran.update(nodes)
        return {name: self._known[name] for name in names if name in self._known}

    def release(self, window: Fragment) -> None:
        self._wanted.subtract(set(_names(window)))
        for name in [n for n in self._known if not self._wanted[n] and n not in self._feed]:
            if all(use.node in self._ran for use in self._cutter.values[name].uses()):
                del self._known[name]
