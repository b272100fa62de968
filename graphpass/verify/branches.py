"""Finding the branches and loop bodies of a model that no input runs, and running them by force."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.formats.load import load_model
from graphpass.formats.save import save_model
from graphpass.graph.builder import Builder
from graphpass.graph.dataflow import varying_values
from graphpass.graph.domains import is_group_domain
from graphpass.graph.inline import inline_functions
from graphpass.graph.names import Names
from graphpass.graph.order import sort_nodes
from graphpass.graph.scope import Scope
from graphpass.graph.walk import nested_nodes, operand, operands
from graphpass.ops import pointwise, versions
from graphpass.ops.standard import produced_by
from graphpass.runtime.profiles import result_shapes
from graphpass.runtime.setup import Feed, SessionSetup
from graphpass.shapes.analysis import Facts
from graphpass.shapes.dims import INT64_MAX
from graphpass.verify.boundaries import constant_numbers
from graphpass.verify.feeds import Case

_SIDES = {"then_branch": True, "else_branch": False}
_MAX_GUARD_BOUND = 8
"""Exporters guard ops with tests of a rank, or of whether a dim is 0 or 1."""


@dataclass(frozen=True)
class Body:
    """Two models have the same body if their nodes give a result of the same name."""

    result: str
    attribute: str

    def __str__(self) -> str:
        if self.attribute in _SIDES:
            return f"the {self.attribute.replace('_', ' ')} of the If that gives {self.result!r}"
        return f"the body of the loop that gives {self.result!r}"


@dataclass(frozen=True)
class Site:
    number: int
    """Bodies that one flag decides have one number, as they can only run together."""
    parent: Body | None
    outermost: ir.Node
    """The node of the main graph that holds the body."""
    reads_values: bool
    """Whether more than the shapes of the inputs decides if it runs."""
    bound: float
    """The largest constant with which its condition compares a size."""
    is_switch: bool
    """Whether its node computes or reads a flag, as those do that choose a model's fast path."""

    @property
    def is_guard(self) -> bool:
        return not self.reads_values and self.bound <= _MAX_GUARD_BOUND


class Branches:
    """A copy of a model in which each body shows that it runs, and can be forced to.

    The copy has two more inputs: the number of the branch to force, and a tag whose length tells
    one run from another in onnxruntime's profile.
    """

    def __init__(self, setup: SessionSetup, scratch: Path) -> None:
        assert isinstance(setup.model, Path)
        self.model = model = load_model(setup.model)
        names = Names(model)
        own = {name: f for name, f in model.functions.items() if not is_group_domain(f.domain)}
        inline_functions(model, names, own)
        self._forced = ir.val(names.fresh("forced_branch"), ir.DataType.INT64, ())
        self._tag = ir.val(names.fresh("run_tag"), ir.DataType.BOOL, [None])
        self.sites: dict[Body, Site] = {}
        self._ran: dict[Case, set[Body]] = {}
        self._markers: dict[str, Body] = {}
        self._numbers: dict[tuple[object, str], int] = {}
        facts, scope = Facts(model), Scope(model.graph, model.opset_imports, False, names)
        conditions = (operand(n, 0) for n in nested_nodes(model.graph) if n.op_type == "If")
        self._flags = {flag: tests for flag in conditions if (tests := _tests_of(flag, facts))}
        found = list(self._find_sites(facts, varying_values(model.graph)))
        for flag, tests in self._flags.items():
            self._instrument_flag(scope, flag, tests)
        for node, body in found:
            self._instrument(scope.around(node), node, body)
        model.graph.inputs.extend([self._forced, self._tag])
        self.path = scratch / "branches.onnx"
        save_model(model, self.path)
        self._setup = replace(setup, model=self.path)

    def run_by(self, cases: Sequence[Case]) -> list[set[Body]]:
        """Return the bodies that each case runs."""
        new = [case for case in cases if case not in self._ran]
        self._ran |= {case: set() for case in new}
        tagged = [self.forcing(case.feed, None, tag) for tag, case in enumerate(new)]
        with contextlib.suppress(RunError):  # The comparison reports a model that fails.
            shapes = result_shapes(self._setup, tagged) if new and self.sites else {}
            for marker, body in self._markers.items():
                for (tag,) in shapes.get(marker, ()):
                    self._ran[new[tag]].add(body)
        return [self._ran[case] for case in cases]

    def missed_by(self, cases: Sequence[Case]) -> list[Body]:
        """Return the outermost bodies that none of the cases runs."""
        reached = {None, *(body for bodies in self.run_by(cases) for body in bodies)}
        return [b for b, site in self.sites.items() if b not in reached and site.parent in reached]

    def forcing(self, feed: Feed, body: Body | None, tag: int = 0) -> Feed:
        """Return the copy's inputs. A body that this model lacks forces nothing."""
        number = self.sites[body].number if body in self.sites and body else -1
        switches = {self._forced.name: np.array(number), self._tag.name: np.zeros(tag, bool)}
        return feed | {name or "": data for name, data in switches.items()}

    def _find_sites(self, facts: Facts, varying: set[ir.Value]) -> Iterator[tuple[ir.Node, Body]]:
        pending: list[tuple[ir.Graph, Body | None]] = [(self.model.graph, None)]
        tests = {node for own in self._flags.values() for node in own}
        for graph, parent in pending:
            for node in (node for node in graph if node.op_type in ("If", "Loop")):
                is_if = node.op_type == "If"
                known = facts[operand(node, 0)].ints if is_if else None
                conditions = list(filter(None, node.inputs[: 1 if is_if else 2]))
                reads_values, bound = not varying.isdisjoint(conditions), _largest_bound(conditions)
                for name in _SIDES if is_if else ["body"]:
                    if known and bool(known[0]) != _SIDES[name]:  # It is proven never to run.
                        continue
                    body = Body(node.outputs[0].name or "", name)
                    outermost = self.sites[parent].outermost if parent else node
                    while body in self.sites:  # Two branches may use one name.
                        body = Body(f"{body.result}'", name)
                    reads_flag = is_if and node.inputs[0] in self._flags
                    number = self._number(node.inputs[0] if reads_flag else node, name)
                    is_switch = reads_flag or node in tests
                    site = Site(number, parent, outermost, reads_values, bound, is_switch)
                    self.sites[body] = site
                    pending.append((node.attributes[name].as_graph(), body))
                    yield node, body

    def _number(self, decider: object, attribute: str) -> int:
        return self._numbers.setdefault((decider, attribute), len(self._numbers))

    def _is_forced(self, builder: Builder, number: int) -> ir.Value:
        return builder.op("Equal", self._forced, builder.scalar(number, ir.DataType.INT64))

    def _instrument_flag(self, scope: Scope, flag: ir.Value, tests: list[ir.Node]) -> None:
        """Force a flag for all its readers. To be set, it needs what its tests compute."""
        on, off = (self._number(flag, side) for side in _SIDES)
        for test in tests:
            builder = Builder(scope.around(test), before=test)
            passes = builder.op("Or", operand(test, 0), self._is_forced(builder, on))
            test.replace_input_with(0, passes)
        readers, builder = list(flag.uses()), Builder(scope.around(tests[0]))
        is_set = builder.op("Or", flag, self._is_forced(builder, on))
        forced = builder.op("And", is_set, builder.op("Not", self._is_forced(builder, off)))
        for reader, index in readers:
            reader.replace_input_with(index, forced)
        sort_nodes(builder.scope.graph)

    def _instrument(self, scope: Scope, node: ir.Node, body: Body) -> None:
        inner = Builder(replace(scope, graph=node.attributes[body.attribute].as_graph()))
        inner.op("Identity", self._tag)
        inner.created[0].name = f"{self._tag.name}.{len(self._markers)}"
        self._markers[inner.created[0].name] = body
        builder = Builder(scope, before=node)
        is_forced = self._is_forced(builder, self.sites[body].number)
        if body.attribute == "else_branch":
            is_free = builder.op("Not", is_forced)
            node.replace_input_with(0, builder.op("And", operand(node, 0), is_free))
        elif body.attribute == "then_branch":
            node.replace_input_with(0, builder.op("Or", operand(node, 0), is_forced))
        elif scope.opset >= versions.WHERE:  # A forced loop runs once.
            count, condition = node.inputs[:2]
            once, endless = (builder.scalar(n, ir.DataType.INT64) for n in (1, INT64_MAX))
            node.replace_input_with(0, builder.op("Where", is_forced, once, count or endless))
            node.replace_input_with(1, condition and builder.op("Or", condition, is_forced))


def _tests_of(value: ir.Value, facts: Facts) -> list[ir.Node]:
    """Return the nested Ifs that compute a flag, which is false unless each test passes."""
    tests = []
    while node := produced_by(value, "If"):
        index = node.outputs.index(value)
        value, otherwise = (node.attributes[side].as_graph().outputs[index] for side in _SIDES)
        if facts[otherwise].ints != [0]:
            break
        tests.append(node)
    return tests


def _largest_bound(conditions: list[ir.Value]) -> float:
    pending, seen, largest = list(conditions), set(conditions), 0.0
    for value in pending:
        node = value.producer()
        if node is None or node.op_type in ("Shape", "Size"):
            continue
        if node.op_type in pointwise.PREDICATES | {"Add", "Div", "Mod", "Sub"}:
            bounds = (abs(n) for each in operands(node) for n in constant_numbers(each))
            largest = max([largest, *bounds])
        pending += [each for each in operands(node) if each not in seen]
        seen.update(operands(node))
    return largest
