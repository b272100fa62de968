"""Shape rules for If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from graphpass.ops import versions
from graphpass.shapes import dims
from graphpass.shapes.dims import Dim, symbol
from graphpass.shapes.fact import UNKNOWN, Fact, Site, normalize_axis, require

InferBody: TypeAlias = Callable[[ir.Graph, Sequence[Fact]], list[Fact]]
"""Infers a subgraph from facts about its inputs, and returns those of its outputs."""


def _either(a: Fact, b: Fact) -> Fact:
    """What holds of a value that is one or the other."""
    dtype = a.dtype or b.dtype
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Fact(dtype)
    shape = tuple(x if x == y else symbol() for x, y in zip(a.shape, b.shape, strict=True))
    return Fact(dtype, shape, a.contents if a.contents == b.contents else None)


def _if(site: Site, infer: InferBody) -> list[Fact]:
    then, otherwise = (infer(site.attribute(name), []) for name in ("then_branch", "else_branch"))
    require(len(then) == len(otherwise))
    if (condition := site.input(0).ints) is not None and len(condition) == 1:
        return then if condition[0] else otherwise
    return [_either(a, b) for a, b in zip(then, otherwise, strict=True)]


def _carry(
    initial: Sequence[Fact], step: Callable[[Sequence[Fact]], list[Fact]]
) -> tuple[list[Fact], list[Fact]]:
    """The facts of loop-carried values after the loop, and those of the body's other results.

    Assumes that each keeps its first shape, and gives up on one dim after another until it does.
    """
    carried = [Fact(fact.dtype, fact.shape) for fact in initial]
    varying: set[Dim] = set()

    def widen(assumed: Fact, found: Fact) -> Fact:
        if assumed.shape is None or found.shape is None or assumed.rank != found.rank:
            return Fact(assumed.dtype)
        pairs = list(zip(assumed.shape, found.shape, strict=True))
        shape = tuple(a if a == b or a in varying else symbol() for a, b in pairs)
        varying.update(new for new, (a, _) in zip(shape, pairs, strict=True) if new != a)
        return Fact(assumed.dtype, shape)

    while True:
        results = step(carried)
        require(len(results) >= len(carried))
        widened = [widen(a, b) for a, b in zip(carried, results, strict=False)]
        if widened == carried:
            return carried, results[len(carried) :]
        carried = widened


def _stacked(fact: Fact) -> Fact:
    # With no iterations onnxruntime makes the shape up from the body's declared types.
    return Fact(fact.dtype)


def _loop(site: Site, infer: InferBody) -> list[Fact]:
    body = site.attribute("body")
    require(len(body.inputs) == len(site.inputs) >= 2)
    # onnxruntime feeds the iteration number with the rank that the body declares.
    declared = body.inputs[0].shape
    is_scalar = declared is not None and len(declared) == 0
    counters = [Fact(ir.DataType.INT64, () if is_scalar else None), Fact(ir.DataType.BOOL)]
    carried, scanned = _carry(site.inputs[2:], lambda facts: infer(body, [*counters, *facts])[1:])
    return [*carried, *map(_stacked, scanned)]


def _scan(site: Site, infer: InferBody) -> list[Fact]:
    body, count = site.attribute("body"), site.attribute("num_scan_inputs")
    require(
        site.opset >= versions.SCAN_WITHOUT_BATCH
        and len(body.inputs) == len(site.inputs) >= count > 0
    )
    axes = site.attribute("scan_input_axes") or [0] * count
    require(len(axes) == count)
    slices = [_without_axis(f, axis) for f, axis in zip(site.inputs[-count:], axes, strict=True)]
    carried, scanned = _carry(site.inputs[:-count], lambda facts: infer(body, [*facts, *slices]))
    stacked = (
        Fact(fact.dtype, None if fact.rank is None else dims.symbols(fact.rank + 1))
        for fact in scanned
    )
    return [*carried, *stacked]


def _without_axis(fact: Fact, axis: int) -> Fact:
    if fact.shape is None:
        return Fact(fact.dtype) if fact.dtype else UNKNOWN
    axis = normalize_axis(axis, len(fact.shape))
    return Fact(fact.dtype, (*fact.shape[:axis], *fact.shape[axis + 1 :]))


RULES: dict[str, Callable[[Site, InferBody], list[Fact]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
}
