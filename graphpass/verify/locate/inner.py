"""Deciding on an output that tells nothing, by the values from which it is computed.

If two models apply the same nodes to values that agree, their outputs agree on every input.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.graph.constants import constant_tensor
from graphpass.graph.dataflow import varying_values
from graphpass.graph.walk import dependencies, nested_nodes, reachable, subgraphs
from graphpass.runtime.setup import SessionSetup
from graphpass.verify.compare.budget import Budget
from graphpass.verify.compare.evidence import Evidence
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.feeds import Case
from graphpass.verify.locate.reproducer import Reproducer
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.report import Verdict

_MAX_CASES = 6
_Pair = tuple[ir.Value, ir.Value]


class InnerValues:
    def __init__(
        self,
        reference: ModelUnderTest,
        candidate: ModelUnderTest,
        setups: Sequence[SessionSetup],
        cases: Sequence[Case],
        tolerance: Tolerance,
    ) -> None:
        """`setups` are the ways of running the candidate."""
        self._models = reference.model, candidate.model
        self._cutters = reference.cutter, candidate.cutter
        self._varying = {value for model in self._models for value in varying_values(model.graph)}
        self._setup, self._setups, self._cases = reference.setup, setups, cases[:_MAX_CASES]
        # Without the floor, a small value counts wherever its measured noise allows.
        self._tolerance = replace(tolerance, saturates=False, rtol={}, atol={}, budget=Budget())
        self._runs_alike = (
            reference.setup.provider == candidate.setup.provider
            and reference.model.opset_imports.get("") == candidate.model.opset_imports.get("")
        )
        self._agrees = cache(self._compare)

    def is_alike(self, name: str) -> bool:
        """Whether both models compute a value with the same node, from values that agree."""
        ours, theirs = (cutter.values.get(name) for cutter in self._cutters)
        if ours is None or theirs is None or self._operands_if_alike(ours, theirs) is None:
            return False
        return self.vouch_for(name)

    def vouch_for(self, output: str) -> bool:
        return all(map(self._agrees, self._frontier(output)))

    def _frontier(self, output: str) -> list[_Pair]:
        """The last values behind an output that the two models do not compute alike."""
        last = self._cutters[0].values[output], self._cutters[1].values[output]
        pairs = reachable([last], lambda pair: self._operands_if_alike(*pair) or ())
        unlike = (pair for pair in pairs if self._operands_if_alike(*pair) is None)
        return [pair for pair in unlike if not _is_same_source(*pair)]

    def _operands_if_alike(self, ours: ir.Value, theirs: ir.Value) -> list[_Pair] | None:
        a, b = ours.producer(), theirs.producer()
        if not self._runs_alike or a is None or b is None or ours.index() != theirs.index():
            return None
        inner = nested_nodes(*subgraphs(a))
        if any(n.op_identifier() in model.functions for n in (a, *inner) for model in self._models):
            return None  # The body may differ, or a kernel may run in its place.
        if _signature(a) != _signature(b):
            return None
        return list(zip(dependencies(a), dependencies(b), strict=True))

    def _compare(self, pair: _Pair) -> bool:
        if any(value.producer() is None for value in pair):
            return False
        name = pair[0].name or ""
        ours, theirs = (
            cutter.fragment([value.name or ""], ())
            for cutter, value in zip(self._cutters, pair, strict=True)
        )
        evidence = Evidence([] if self._varying.isdisjoint(pair) else [name], self._tolerance)
        setups = [(self._setup, setup) for setup in self._setups]
        for case in self._cases:
            both = Reproducer(ours, theirs, case.feed)
            try:
                expected = ours.run(self._setup, case.feed)
                verdicts = {
                    both.examine(expected[name], s, self._tolerance).verdict for s in setups
                }
            except RunError:
                return False
            if Verdict.MISMATCH in verdicts:
                return False
            if verdicts == {Verdict.MATCH}:
                evidence.add(expected)
        return not evidence.lacking()


def _is_same_source(ours: ir.Value, theirs: ir.Value) -> bool:
    """Whether two values are the same input, or equal constants."""
    if ours.is_graph_input() or theirs.is_graph_input():
        is_one = ours.is_graph_input() and theirs.is_graph_input() and ours.name == theirs.name
        return is_one and _contents(ours.const_value) == _contents(theirs.const_value)
    contents = _contents(constant_tensor(ours))
    return contents is not None and contents == _contents(constant_tensor(theirs))


def _contents(tensor: ir.TensorProtocol | None) -> object:
    if tensor is None:
        return None
    data = tensor.numpy().tolist() if tensor.dtype == ir.DataType.STRING else tensor.tobytes()
    return tensor.dtype, tensor.shape, data


def _signature(node: ir.Node) -> object:
    attributes = {
        name: ir.serde.serialize_attribute(attribute) for name, attribute in node.attributes.items()
    }
    return node.op_identifier(), [value is None for value in node.inputs], attributes
