"""The shape rules for If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx_ir as ir

from graphpass.ops import versions
from graphpass.shapes import dims
from graphpass.shapes.dims import symbol
from graphpass.shapes.fact import Fact, Site, normalize_axis, require

_AxisOfCarried: TypeAlias = tuple[int, int | None]
"""The position of a carried value and one of its axes, or None for its rank."""


@dataclass(frozen=True)
class Bodies:
    """The rules look into subgraphs through this."""

    infer: Callable[[ir.Graph, Sequence[Fact]], list[Fact]]
    """A function from the facts of a subgraph's inputs to those of its outputs."""
    varying: dict[ir.Node, set[_AxisOfCarried]] = field(default_factory=dict)
    """What each loop was seen to change.

    An inner loop is visited again for each assumption that an outer one tries. If it started from
    scratch each time, the work would double with every level of nesting.
    """


def _either(a: Fact, b: Fact) -> Fact:
    """Return what holds of a value that is one or the other."""
    dtype = a.dtype or b.dtype
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Fact(dtype)
    shape = tuple(x if x == y else symbol() for x, y in zip(a.shape, b.shape, strict=True))
    return Fact(dtype, shape, a.contents if a.contents == b.contents else None)


def _if(site: Site, bodies: Bodies) -> list[Fact]:
    then, otherwise = (
        bodies.infer(site.attribute(name), []) for name in ("then_branch", "else_branch")
    )
    require(len(then) == len(otherwise))
    if (condition := site.input(0).ints) is not None and len(condition) == 1:
        return then if condition[0] else otherwise
    return [_either(a, b) for a, b in zip(then, otherwise, strict=True)]


def _carry(
    initial: Sequence[Fact],
    step: Callable[[Sequence[Fact]], list[Fact]],
    varying: set[_AxisOfCarried],
) -> tuple[list[Fact], list[Fact]]:
    """Return the facts of the carried values after the loop, and of the body's other results.

    It assumes that each keeps its first shape, and gives up on one dim after another until it does.
    """
    while True:
        carried = [_assumed(fact, index, varying) for index, fact in enumerate(initial)]
        results = step(carried)
        require(len(results) >= len(carried))
        changed = {
            (index, axis)
            for index, assumed in enumerate(carried)
            for axis in _changed_axes(assumed, results[index])
        }
        if changed <= varying:
            return carried, results[len(carried) :]
        varying.update(changed)


def _assumed(initial: Fact, index: int, varying: set[_AxisOfCarried]) -> Fact:
    if initial.shape is None or (index, None) in varying:
        return Fact(initial.dtype)
    shape = (symbol() if (index, a) in varying else dim for a, dim in enumerate(initial.shape))
    return Fact(initial.dtype, tuple(shape))


def _changed_axes(assumed: Fact, found: Fact) -> list[int | None]:
    if assumed.shape is None:
        return []
    if found.shape is None or assumed.rank != found.rank:
        return [None]
    return [axis for axis, dim in enumerate(assumed.shape) if dim != found.shape[axis]]


def _loop(site: Site, bodies: Bodies) -> list[Fact]:
    body = site.attribute("body")
    require(len(body.inputs) == len(site.inputs) >= 2)
    # onnxruntime feeds the iteration number with the rank that the body declares.
    declared = body.inputs[0].shape
    is_scalar = declared is not None and len(declared) == 0
    counters = [Fact(ir.DataType.INT64, () if is_scalar else None), Fact(ir.DataType.BOOL)]
    carried, scanned = _carry(
        site.inputs[2:],
        lambda facts: bodies.infer(body, [*counters, *facts])[1:],
        bodies.varying.setdefault(site.node, set()),
    )
    # With no iterations onnxruntime makes a stacked shape up from the body's declared types.
    return [*carried, *(Fact(fact.dtype) for fact in scanned)]


def _scan(site: Site, bodies: Bodies) -> list[Fact]:
    body, count = site.attribute("body"), site.attribute("num_scan_inputs")
    require(
        site.opset >= versions.SCAN_WITHOUT_BATCH
        and len(body.inputs) == len(site.inputs) >= count > 0
    )
    axes = site.attribute("scan_input_axes") or [0] * count
    require(len(axes) == count)
    slices = [_without_axis(f, axis) for f, axis in zip(site.inputs[-count:], axes, strict=True)]
    carried, scanned = _carry(
        site.inputs[:-count],
        lambda facts: bodies.infer(body, [*facts, *slices]),
        bodies.varying.setdefault(site.node, set()),
    )
    stacked = (
        Fact(fact.dtype, None if fact.rank is None else dims.symbols(fact.rank + 1))
        for fact in scanned
    )
    return [*carried, *stacked]


def _without_axis(fact: Fact, axis: int) -> Fact:
    if fact.shape is None:
        return Fact(fact.dtype)
    axis = normalize_axis(axis, len(fact.shape))
    return Fact(fact.dtype, (*fact.shape[:axis], *fact.shape[axis + 1 :]))


RULES: dict[str, Callable[[Site, Bodies], list[Fact]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
}
