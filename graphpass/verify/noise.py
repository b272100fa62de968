"""Measuring how much rounding alone changes a model's results."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from graphpass.errors import RunError
from graphpass.formats.load import load_model
from graphpass.formats.save import save_model
from graphpass.graph.constants import constant_tensor
from graphpass.graph.edit import remove_nodes
from graphpass.graph.walk import defined_values, users
from graphpass.runtime.setup import Feed, Setup
from graphpass.verify.compare import distance
from graphpass.verify.feeds import Case
from graphpass.verify.subject import Subject
from graphpass.verify.tolerance import Tolerance

MAX_PROBES = 8

_MAX_NUDGED_BYTES = 2**24
_ROUNDING_OPS = frozenset(
    """
    Add BatchNormalization Conv ConvTranspose DequantizeLinear Div GRU Gather Gemm
    InstanceNormalization LSTM LayerNormalization MatMul Mul RMSNormalization Sub Transpose
    """.split()
)
"""To other ops a constant may be a size or an exponent, where one ulp is no small change."""


def nudged(feed: Feed, random: np.random.Generator) -> Feed:
    return {name: _nudged(data, random) for name, data in feed.items()}


def _nudged(data: Any, random: np.random.Generator) -> Any:
    """Each fraction moved one ulp up or down. Whole numbers may be counts or masks, and stay."""
    if not isinstance(data, np.ndarray) or data.dtype.kind != "f":
        return data
    directions = np.where(random.integers(0, 2, data.shape, bool), np.inf, -np.inf)
    with np.errstate(over="ignore", invalid="ignore"):
        moved = np.nextafter(data, directions.astype(data.dtype))
    return np.where(data == np.rint(data), data, moved)


class Noise:
    """The reference's distance from itself, when its inputs and smaller weights are nudged."""

    def __init__(self, reference: Subject, tolerance: Tolerance) -> None:
        self._reference = reference
        self._tolerance = tolerance
        self._random = np.random.default_rng(0)
        self._probes: dict[Case, list[dict[str, float]]] = defaultdict(list)

    def measure(self, case: Case, expected: Feed, probes: int) -> dict[str, float]:
        """The largest distance of each output, over at least this many nudged runs."""
        done = self._probes[case]
        while len(done) < probes:
            setup, weights = self._with_weights_as_inputs
            try:
                results = self._reference.run(nudged(weights | case.feed, self._random), setup)
            except RunError:
                results = expected
            done.append({n: distance(expected[n], results[n], self._tolerance) for n in expected})
        return {name: max(probe[name] for probe in done) for name in expected}

    @cached_property
    def _with_weights_as_inputs(self) -> tuple[Setup, Feed]:
        if not _nudgeable(self._reference.model.graph):
            return self._reference.setup, {}
        model = load_model(self._reference.path)
        graph, weights = model.graph, {}
        for value, tensor in _nudgeable(graph).items():
            name = value.name or ""
            weights[name] = np.array(tensor.numpy())
            stand_in = ir.val(name, tensor.dtype, tensor.shape.numpy())
            value.replace_all_uses_with(stand_in)
            if (constant := value.producer()) is not None:
                remove_nodes(graph, [constant])
            graph.initializers.pop(name, None)
            graph.inputs.append(stand_in)
        path = self._reference.scratch / "nudged.onnx"
        save_model(model, path)
        return replace(self._reference.setup, model=path), weights


def _nudgeable(graph: ir.Graph) -> dict[ir.Value, ir.TensorProtocol]:
    floats = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
    candidates = [
        (value, tensor)
        for value in defined_values(graph)
        if (tensor := constant_tensor(value)) is not None
        and tensor.dtype in floats
        and not value.is_graph_output()
        and {user.op_type for user in users(value)} <= _ROUNDING_OPS
    ]
    chosen, room = {}, _MAX_NUDGED_BYTES
    for value, tensor in sorted(candidates, key=lambda pair: pair[1].nbytes):
        if (room := room - tensor.nbytes) >= 0:
            chosen[value] = tensor
    return chosen
