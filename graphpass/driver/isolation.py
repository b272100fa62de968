"""Timing each kernel against its function's body, apart from the rest of the model.

A profile of the model gives the shapes of the arguments, also within branches and loops. The
weights are the model's own, and the other arguments are made up.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from graphpass.driver import speed
from graphpass.errors import RunError
from graphpass.formats.load import load_model
from graphpass.graph.constants import Array, constant_tensor
from graphpass.graph.domains import is_group_domain
from graphpass.graph.walk import dependencies, nested_graphs, operands
from graphpass.ops.purity import is_pure
from graphpass.runtime.profiles import Argument, Workload, workloads
from graphpass.runtime.sessions import Session
from graphpass.runtime.setup import Feed, SessionSetup

_MARGIN = 1.1
_MIN_SHARE = 0.005
"""A kernel that takes less of every run cannot lose enough to matter."""
_MAX_SHAPES = 4
"""A kernel is timed on this many of its shapes, on which it spends the most time."""
_SECONDS, _MIN_ROUNDS = 0.03, 3


@dataclass(frozen=True)
class Suspect:
    """A kernel that loses to its body in isolation. Its figures are for the worst inputs."""

    name: str
    slowdown: float
    waste: float
    """The share of the model's time that its body would save."""


class Isolator:
    """An isolator takes the setup of a model whose last library has the kernels."""

    def __init__(self, setup: SessionSetup) -> None:
        assert isinstance(setup.model, Path)
        self._setup, self._model = setup, load_model(setup.model)
        self.calls: dict[str, list[ir.Node]] = defaultdict(list)
        self._folded: set[ir.Value] = set()
        for graph in nested_graphs(self._model.graph):
            self._folded.update(v for v in graph.initializers.values() if not v.is_graph_input())
            for node in graph:
                if is_group_domain(node.domain):
                    self.calls[node.op_type].append(node)
                elif is_pure(node) and self._folded.issuperset(dependencies(node)):
                    self._folded.update(node.outputs)

    def suspects(self, feeds: Sequence[Feed]) -> Iterator[Suspect]:
        profiles = [workloads(self._setup, feed) for feed in feeds]
        for name in self.calls:
            shares = [share for profile in profiles if (share := _shares(name, profile))]
            if not any(sum(share.values()) >= _MIN_SHARE for share in shares):
                continue
            try:
                # A second timing has to agree with the first.
                suspect = self._suspect(name, shares) and self._suspect(name, shares)
            except RunError:  # The made-up arguments do not suit it.
                continue
            if suspect is not None:
                yield suspect

    def _suspect(self, name: str, shares: Sequence[dict[Workload, float]]) -> Suspect | None:
        slowdowns, wastes = [], []
        for share in shares:
            heaviest = sorted(share, key=share.__getitem__, reverse=True)[:_MAX_SHAPES]
            times = [1 / self._slowdown(workload) for workload in heaviest]
            body = statistics.fmean(times, [share[w] for w in heaviest])  # The kernel's time is 1.
            slowdowns.append(1 / body)
            wastes.append(sum(share.values()) * (1 - body))
        if not speed.loses_overall(slowdowns, _MARGIN):
            return None
        return Suspect(name, max(slowdowns), max(wastes))

    def _slowdown(self, workload: Workload) -> float:
        model, feed = self._alone(workload)
        setup = replace(self._setup, model=model.SerializeToString())
        without_kernels = replace(setup, libraries=setup.libraries[:-1])
        with Session(setup) as kernel, Session(without_kernels) as body:
            own, other = speed.time_in_turn([kernel, body], feed, _SECONDS, _MIN_ROUNDS)
        return speed.steady_slowdown(own, other)

    def _alone(self, workload: Workload) -> tuple[onnx.ModelProto, Feed]:
        """Return a model of one call, with its inputs."""
        calls = self.calls[workload.op_type]
        call = next((call for call in calls if _fits(call, workload)), None)
        if call is None:
            raise RunError(f"no call of {workload.op_type} takes the arguments of the profile")
        names = [f"in{index}" for index in range(len(workload.arguments))]
        results = [f"out{index}" for index in range(len(call.outputs))]
        graph, feed = onnx.GraphProto(name="isolated"), {}
        graph.node.add(op_type=call.op_type, domain=call.domain, input=names, output=results)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
        for name, value, argument in zip(names, operands(call), workload.arguments, strict=True):
            tensor = constant_tensor(value)
            array = _made_up(argument) if tensor is None else tensor.numpy()
            if value in self._folded:
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            else:
                feed[name] = array
                element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
        model = onnx.helper.make_model(
            graph,
            ir_version=self._model.ir_version,
            opset_imports=[onnx.helper.make_opsetid(*e) for e in self._model.opset_imports.items()],
            functions=[ir.serde.serialize_function(self._model.functions[call.op_identifier()])],
        )
        return model, feed


def _shares(kernel: str, profile: dict[Workload, float]) -> dict[Workload, float]:
    total = sum(profile.values())
    own = (each for each, seconds in profile.items() if each.op_type == kernel and seconds)
    return {workload: profile[workload] / total for workload in own}


def _fits(call: ir.Node, workload: Workload) -> bool:
    tensors = [constant_tensor(value) for value in operands(call)]
    return len(tensors) == len(workload.arguments) and all(
        tensor is None or tensor.shape.numpy() == argument.shape
        for tensor, argument in zip(tensors, workload.arguments, strict=True)
    )


def _made_up(argument: Argument) -> Array:
    """Numbers between 1 and 2 are in the domain of a divisor, a root and a logarithm."""
    numbers = np.random.default_rng(0).random(argument.shape, np.float32) + 1
    return np.asarray(numbers, ir.DataType[argument.element.upper()].numpy())
