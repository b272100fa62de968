"""Comparing two models value by value, with the reference's inner values fed to both.

Errors then cannot grow from one value to the next. That decides for a model whose outputs are too
noisy to compare, and it shows where a real difference starts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.graph.constants import constant_array
from graphpass.graph.edit import remove_nodes
from graphpass.graph.walk import dependencies, operand
from graphpass.ops.standard import attribute, produced_by
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.verify.compare.difference import compare
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.fragments import Cutter, Fragment
from graphpass.verify.locate.reproducer import Reproducer
from graphpass.verify.report import Difference, Divergence, Verdict

_WINDOW = 32
"""The values that are compared at a time, which bounds the memory in use."""
_BRANCH_RESULT = "the branch gives "
_MAX_NAME_CLASHES = 3
"""How many values in a row may share a name, but not a meaning, between the two models."""


@dataclass
class Outcome:
    verdict: Verdict
    agreeing: int = 0
    divergence: Divergence | None = None
    reproducer: Reproducer | None = None


class Segments:
    """On one set of inputs, the two models meet at the inner values that have one name in both."""

    def __init__(
        self, ours: Cutter, theirs: Cutter, setup: SessionSetup, tolerance: Tolerance, feed: Feed
    ) -> None:
        """The reference is `ours`, and `setup` says how it runs."""
        self._ours, self._theirs, self._setup, self._feed = ours, theirs, setup, feed
        self._tolerance = replace(tolerance, rtol={}, atol={})
        self._outputs = {value.name or "" for value in ours.model.graph.outputs}
        shared = [name for name in self._theirs.cut_points if name in self._ours.cut_points]
        self._given = {*shared, *feed}
        self._windows = [
            self._theirs.fragment(shared[start : start + _WINDOW], self._given)
            for start in range(0, len(shared), _WINDOW)
        ]
        self._known = dict(feed)
        """The reference's values, computed when first wanted and dropped when last used."""
        self._wanted = Counter(name for window in self._windows for name in set(window.names))
        self._ran: set[ir.Node] = set()

    def compare(self, setups: Sequence[SessionSetup]) -> list[Outcome]:
        """Return an outcome for each way of running the candidate."""
        uncovered = self._outputs - self._given
        covers_all = all(self._ours.values[name].producer() is None for name in uncovered)
        outcomes = [Outcome(Verdict.MATCH if covers_all else Verdict.INCONCLUSIVE) for _ in setups]
        try:
            for window in self._windows:
                for setup, outcome in zip(setups, outcomes, strict=True):
                    if outcome.verdict != Verdict.MISMATCH:
                        self._compare_window(window, setup, outcome)
                self._release(window)
        except RunError:
            return [Outcome(Verdict.INCONCLUSIVE) for _ in setups]
        return outcomes

    def _compare_window(self, window: Fragment, setup: SessionSetup, outcome: Outcome) -> None:
        known = self._fetch(window.names)
        try:
            results = window.run(setup, known)
        except RunError:
            results = {}
        for name in window.results:
            is_close = name in results and (
                compare(name, known[name], results[name], self._tolerance).verdict == Verdict.MATCH
            )
            if is_close:
                outcome.agreeing += 1
                continue
            difference, reproducer = self._examine(name, setup, self._given)
            if difference.verdict == Verdict.MATCH:
                outcome.agreeing += 1
            elif difference.verdict == Verdict.INCONCLUSIVE:
                outcome.verdict = Verdict.INCONCLUSIVE
            elif not self._agrees_downstream([name], setup):
                outcome.verdict, outcome.reproducer = Verdict.MISMATCH, reproducer
                here = Divergence(**self._theirs.place(name), difference=difference)
                outcome.divergence = self._inside_branch(name, setup) or here
                return

    def _inside_branch(self, name: str, setup: SessionSetup) -> Divergence | None:
        """If an If gives the value in both models, look for the start in the branch that ran."""
        ours, theirs = (produced_by(c.values[name], "If") for c in (self._ours, self._theirs))
        if ours is None or theirs is None:
            return None
        condition = operand(ours, 0)
        if (flag := constant_array(condition)) is None:
            flag = self._fetch([condition.name or ""]).get(condition.name or "")
        if flag is None or condition.name != operand(theirs, 0).name:
            return None
        side = "then_branch" if flag.item() else "else_branch"
        cutters = [Cutter(_opened(c.model, name, side)) for c in (self._ours, self._theirs)]
        inner = Segments(cutters[0], cutters[1], self._setup, self._tolerance, self._feed)
        start = inner.compare([setup])[0].divergence
        return start if start and start.node != _BRANCH_RESULT + start.value else None

    def _examine(
        self, name: str, setup: SessionSetup, given: set[str]
    ) -> tuple[Difference, Reproducer]:
        """Compare one value, allowing for the noise of its own segment."""
        theirs = self._theirs.fragment([name], given)
        # A node may compute one of its results from another, and then has the noise of both.
        siblings = {value.name for node in theirs.nodes for value in node.outputs}
        ours = self._ours.fragment([name], given - siblings)
        known = self._fetch([*ours.names, *theirs.names])
        pair = Reproducer(ours, theirs, known)
        return pair.examine(known[name], (self._setup, setup), self._tolerance), pair

    def _agrees_downstream(self, names: list[str], setup: SessionSetup) -> bool:
        """Whether what follows a differing value agrees when each model uses its own.

        Other tools move a name when they merge nodes. If so, it stops being a cut point.
        """
        remaining = set(self._given)
        for _ in range(_MAX_NAME_CLASHES):
            if self._outputs.intersection(names):
                return False
            remaining.difference_update(names)
            following = _next_cut_points(self._theirs, names, remaining)
            differences = [self._examine(name, setup, remaining)[0] for name in following]
            names = [d.name for d in differences if d.verdict != Verdict.MATCH]
            if following and not names:
                self._given = remaining
                return True
        return False

    def _fetch(self, names: list[str]) -> Feed:
        values = self._ours.values
        missing = [n for n in dict.fromkeys(names) if n not in self._known and values[n].producer()]
        if missing:
            nodes = self._ours.fragment(missing, self._known).nodes
            computed = (value.name or "" for node in nodes for value in node.outputs)
            on_the_way = [n for n in computed if self._wanted[n] and n not in self._known]
            fragment = self._ours.fragment(dict.fromkeys([*missing, *on_the_way]), self._known)
            self._known.update(fragment.run(self._setup, self._known))
            self._ran.update(nodes)
        return {name: self._known[name] for name in names if name in self._known}

    def _release(self, window: Fragment) -> None:
        self._wanted.subtract(set(window.names))
        for name in [n for n in self._known if not self._wanted[n] and n not in self._feed]:
            if all(use.node in self._ran for use in self._ours.values[name].uses()):
                del self._known[name]


def _opened(model: ir.Model, result: str, side: str) -> ir.Model:
    """Return a copy with one branch in the place of an If. Unlike inlining, this keeps names."""
    graph = (copy := model.clone()).graph
    node = next(node for node in graph if any(value.name == result for value in node.outputs))
    branch: ir.Graph = attribute(node, side)
    inner, results, weights = list(branch), list(branch.outputs), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(inner)
    for weight in weights:
        graph.register_initializer(weight)
    for old, new in zip(node.outputs, results, strict=True):
        named = ir.Value(name=old.name, type=old.type, shape=old.shape)
        label = f"{_BRANCH_RESULT}{old.name}"
        inner.append(ir.Node("", "Identity", [new], outputs=[named], name=label))
        old.replace_all_uses_with(named, replace_graph_outputs=True)
    graph.insert_before(node, inner)
    remove_nodes(graph, [node])
    return copy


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
