"""Finding where a model departs from the inner values that another framework has stored.

Each value that agrees with its stored one is replaced by that. So no error reaches a later layer
unseen, and one that only amplifies an error is not blamed.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphpass.errors import listed
from graphpass.formats.captures import Named
from graphpass.graph.constants import Array
from graphpass.graph.dataflow import varying_values
from graphpass.graph.names import describe_node
from graphpass.graph.selection import nodes_in_layers
from graphpass.graph.walk import dependencies, reachable
from graphpass.runtime.setup import Feed
from graphpass.verify.compare.difference import error_of
from graphpass.verify.compare.tolerance import Tolerance
from graphpass.verify.counterparts import Counterpart
from graphpass.verify.locate.reproducer import compare_with_noise
from graphpass.verify.model_under_test import ModelUnderTest
from graphpass.verify.report import Difference, Divergence, Verdict

_ALIKE_COSINE = 0.99


class _Comparison(NamedTuple):
    counterpart: Counterpart
    difference: Difference


def first_departure(
    subject: ModelUnderTest,
    feed: Feed,
    inner: Named,
    stored: Mapping[ir.Value, Sequence[Counterpart]],
    wrong_outputs: Collection[str],
    tolerance: Tolerance,
) -> Divergence | None:
    """Raises `RunError` if a part of the model does not run."""
    compared = _compare_all(subject, feed, stored, replace(tolerance, rtol={}, atol={}))
    agreeing = {v for v, each in compared.items() if each.difference.verdict != Verdict.MISMATCH}
    # A value that leaves a layer need not be its result. If another one is that, it is not.
    met = {(compared[v].counterpart.layer, id(compared[v].counterpart.array)) for v in agreeing}
    suspects = {
        value: each
        for value, each in compared.items()
        if (each.counterpart.layer, id(each.counterpart.array)) not in met
    }

    def sources(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return [] if node is None or value in agreeing else dependencies(node)

    behind = set(reachable((subject.cutter.values[name] for name in wrong_outputs), sources))
    blamed = [value for value in suspects if value in behind]
    # An error that is barely too large may pass in the next layer, and still have grown later.
    blamed += [value for value in suspects if suspects[value].difference.cosine > _ALIKE_COSINE]
    if not blamed:
        return None
    counterpart, difference = suspects[blamed[0]]
    place = subject.cutter.place(blamed[0].name or "") | {"layer": counterpart.layer}
    seen = {id(compared[value].counterpart.array) for value in agreeing}
    unmet = _since_agreement(inner, counterpart.array, seen)
    rival = _rival(subject, blamed[0], counterpart, compared, unmet)
    return Divergence(**place, difference=difference, or_earlier=rival)


def _rival(
    subject: ModelUnderTest,
    value: ir.Value,
    counterpart: Counterpart,
    compared: Collection[ir.Value],
    unmet: Sequence[str],
) -> str | None:
    """Name what lies between the blamed layer and the last values that agree, if anything does."""
    graph = subject.model.graph
    layers, varying = nodes_in_layers(graph), varying_values(graph)
    own = layers.get(counterpart.layer, [])
    between = subject.cutter.fragment([value.name or ""], {each.name for each in compared}).nodes
    for node in between[:-1]:
        if node not in own and not varying.isdisjoint(node.outputs):
            return describe_node(node)
    absent = [name for name in unmet if name not in layers and name not in subject.cutter.values]
    if not absent:
        return None
    return f"{listed(absent)}, which the exporter has merged into another layer or lost"


def _since_agreement(inner: Named, array: Array, agreeing: Collection[int]) -> list[str]:
    """Return the names of the arrays after the last that agrees, up to this one."""
    names: list[str] = []
    for name, other in inner:
        names = [] if id(other) in agreeing else [*names, name]
        if other is array:
            return list(dict.fromkeys(names))
    return []


def _compare_all(
    subject: ModelUnderTest,
    feed: Feed,
    stored: Mapping[ir.Value, Sequence[Counterpart]],
    tolerance: Tolerance,
) -> dict[ir.Value, _Comparison]:
    """Compare each value with the closest of its counterparts, in the order of the graph."""
    cutter, known, compared = subject.cutter, dict(feed), {}
    varying = varying_values(subject.model.graph)
    for name in cutter.cut_points:
        if (value := cutter.values[name]) not in stored or value not in varying:
            continue
        fragment = cutter.fragment([name], known)
        known[name] = own = fragment.run(subject.setup, known)[name]
        if not (fitting := [each for each in stored[value] if _fits(each.array, own)]):
            continue
        closest = min(fitting, key=lambda each: _distance(each.array, own))
        expected = closest.array.astype(own.dtype, copy=False)
        bounds = tolerance.as_coarse_as([{name: closest.array}])
        difference = compare_with_noise(fragment, known, subject.setup, bounds, expected, own, own)
        compared[value] = _Comparison(closest, difference)
        if difference.verdict != Verdict.MISMATCH:
            known[name] = expected
    return compared


def _fits(stored: Array, own: Array) -> bool:
    is_same_kind = (stored.dtype.kind == "f") == (own.dtype.kind == "f")
    return stored.shape == own.shape and stored.dtype.kind in "biuf" and is_same_kind


def _distance(stored: Array, own: Array) -> float:
    return float(np.nan_to_num(error_of(stored.astype(own.dtype, copy=False), own), nan=np.inf))
