"""These rules say which dims of its operands a node needs to agree, or else it fails."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from graphpass.ops import pointwise
from graphpass.ops.standard import standard_op
from graphpass.shapes import dims
from graphpass.shapes.dims import Dim, Shape
from graphpass.shapes.fact import Site, UndecidedError, normalize_axis, require


class Agreement(NamedTuple):
    first: Dim
    second: Dim
    broadcasts: bool = False
    """Whether one of them may be 1 instead."""


def agreements(site: Site) -> list[Agreement]:
    """Return those that are known. A node may need more."""
    rule = _RULES.get(standard_op(site.node) or "")
    try:
        found = [] if rule is None else list(rule(site))
    except UndecidedError:
        return []
    return [
        each
        for each in found
        if each.first != each.second and not (each.broadcasts and 1 in each[:2])
    ]


def broadcast_agreements(shapes: Iterable[Shape | None]) -> Iterator[Agreement]:
    for column in itertools.zip_longest(*(shape[::-1] for shape in shapes if shape), fillvalue=1):
        for pair in itertools.pairwise(dim for dim in column if dim != 1):
            yield Agreement(*pair, broadcasts=True)


def _pointwise(site: Site) -> Iterator[Agreement]:
    return broadcast_agreements(fact.shape for fact in site.inputs)


def _expand(site: Site) -> Iterator[Agreement]:
    target = tuple(1 if size is None else size for size in site.elements("shape", 1))
    return broadcast_agreements([site.shape(), target])


def _concat(site: Site) -> Iterator[Agreement]:
    shapes = [fact.shape for fact in site.inputs if fact.shape is not None]
    require(len({len(shape) for shape in shapes}) == 1)
    axis = normalize_axis(site.attribute("axis", 1), len(shapes[0]))
    for index, column in enumerate(zip(*shapes, strict=True)):
        if index != axis:
            yield from itertools.starmap(Agreement, itertools.pairwise(column))


def _weights(site: Site) -> Shape:
    return site.shape(3 if site.node.op_type.startswith("QLinear") else 1)


def _matmul(site: Site) -> Iterator[Agreement]:
    left, right = site.shape(0), _weights(site)
    require(bool(left) and bool(right))
    yield Agreement(left[-1], right[-2:][0])
    yield from broadcast_agreements([left[:-2], right[:-2]])


def _gemm(site: Site) -> Iterator[Agreement]:
    left, right = (
        site.shape(index)[:: -1 if site.attribute(flag, 0) else 1]
        for index, flag in enumerate(["transA", "transB"])
    )
    require(len(left) == len(right) == 2)
    yield Agreement(left[1], right[0])
    yield from broadcast_agreements([(left[0], right[1]), site.input(2).shape])


def _conv(site: Site) -> Iterator[Agreement]:
    image, weights = site.shape(0), _weights(site)
    require(len(image) == len(weights) >= 3)
    is_transposed = site.node.op_type == "ConvTranspose"
    channels = weights[0] if is_transposed else weights[1] * site.attribute("group", 1)
    yield Agreement(image[1], channels)


def _by_channel(site: Site) -> Iterator[Agreement]:
    image, scale = site.shape(0), site.shape(1)
    require(len(image) >= 2 and len(scale) == 1)
    yield Agreement(image[1], scale[0])


def _recurrent(site: Site) -> Iterator[Agreement]:
    x, weights = site.shape(0), site.shape(1)
    require(len(x) == len(weights) == 3)
    yield Agreement(x[2], weights[2])
    axis = 0 if site.attribute("layout", 0) else 1
    for state in filter(None, (fact.shape for fact in site.inputs[4:7])):
        yield Agreement(x[axis], state[min(axis, len(state) - 1)])


def _split(site: Site) -> Iterator[Agreement]:
    shape, sizes = site.shape(), site.ints("split", 1)
    yield Agreement(shape[normalize_axis(site.attribute("axis", 0), len(shape))], sum(sizes))


def _squeeze(site: Site) -> Iterator[Agreement]:
    shape = site.shape()
    for axis in site.ints("axes", 1):
        yield Agreement(shape[normalize_axis(axis, len(shape))], 1)


def _einsum(site: Site) -> Iterator[Agreement]:
    terms = site.attribute("equation").replace(" ", "").partition("->")[0].split(",")
    seen: dict[str, Dim] = {}
    for term, fact in zip(terms, site.inputs, strict=False):
        before, _, after = term.partition("...")
        shape = fact.shape or ()
        pairs = [*zip(before, shape, strict=False), *zip(after[::-1], shape[::-1], strict=False)]
        for letter, dim in pairs:
            if dim != 1:
                yield Agreement(seen.setdefault(letter, dim), dim, broadcasts=True)


def _scatter_nd(site: Site) -> Iterator[Agreement]:
    shape, indices, updates = (site.shape(index) for index in range(3))
    depth = dims.static_size(indices[-1:])
    require(bool(indices) and depth is not None)
    wanted = (*indices[:-1], *shape[depth:])
    yield from itertools.starmap(Agreement, zip(wanted, updates, strict=False))


def _scan(site: Site) -> Iterator[Agreement]:
    count = site.attribute("num_scan_inputs")
    axes = site.attribute("scan_input_axes") or [0] * count
    shapes = (site.shape(index) for index in range(len(site.inputs))[-count:])
    steps = (shape[normalize_axis(a, len(shape))] for shape, a in zip(shapes, axes, strict=False))
    yield from itertools.starmap(Agreement, itertools.pairwise(steps))


_BROADCASTING = {"LayerNormalization", "RMSNormalization", "Where"}
_RULES: dict[str, Callable[[Site], Iterable[Agreement]]] = {
    **dict.fromkeys(pointwise.ARITHMETIC | pointwise.PREDICATES | _BROADCASTING, _pointwise),
    **dict.fromkeys(["BatchNormalization", "InstanceNormalization"], _by_channel),
    **dict.fromkeys(["Conv", "ConvInteger", "ConvTranspose", "QLinearConv"], _conv),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _recurrent),
    **dict.fromkeys(["MatMul", "MatMulInteger", "QLinearMatMul"], _matmul),
    "Concat": _concat,
    "Einsum": _einsum,
    "Expand": _expand,
    "Gemm": _gemm,
    "Scan": _scan,
    "ScatterND": _scatter_nd,
    "Split": _split,
    "Squeeze": _squeeze,
}
