"""The shape rules for pointwise ops, and their arithmetic on tracked contents."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from graphpass.ops import pointwise, versions
from graphpass.shapes import dims
from graphpass.shapes.dims import Dim, Shape, is_nonnegative, is_positive
from graphpass.shapes.fact import TRACKED_DTYPES, Contents, Fact, ShapeRule, Site

_INT_BITS = {ir.DataType.INT32: 32, ir.DataType.INT64: 64}


def _divide(a: Dim, b: Dim) -> Dim | None:
    if is_nonnegative(a) and is_nonnegative(b) and b != 0:
        return dims.floor_divide(a, b)
    return dims.exact_quotient(a, b) if isinstance(b, int) else None


def _modulo(a: Dim, b: Dim) -> Dim | None:
    if not (is_nonnegative(a) and is_positive(b)):
        return None
    return a - b * dims.floor_divide(a, b)


def _less(a: Dim, b: Dim) -> Dim | None:
    return 1 if is_positive(b - a) else 0 if is_nonnegative(a - b) else None


def _equal(a: Dim, b: Dim) -> Dim | None:
    return 1 if a == b else 0 if is_positive(a - b) or is_positive(b - a) else None


def _extremum(pick: Callable[[Dim, Dim], Dim]) -> Callable[..., Dim | None]:
    def rule(*items: Dim) -> Dim | None:
        return pick(*items) if len(items) == 2 and all(map(is_nonnegative, items)) else None

    return rule


_ON_CONTENTS: dict[str, Callable[..., Dim | None]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": _divide,
    "Mod": _modulo,
    "Neg": lambda a: -a,
    "Min": _extremum(dims.minimum),
    "Max": _extremum(dims.maximum),
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "GreaterOrEqual": lambda a, b: _less(b, a + 1),
    "Not": lambda a: 1 - a,
    "And": lambda a, b: a * b,
    "Or": lambda a, b: a + b - a * b,
}


def _broadcast_shape(site: Site) -> Shape | None:
    if site.opset < versions.BROADCASTING and len(site.inputs) > 1:
        return None
    shapes = [fact.shape for fact in site.inputs if fact.shape is not None]
    return dims.broadcast(shapes) if len(shapes) == len(site.inputs) else None


def _rows(site: Site, shape: Shape | None) -> list[Contents] | None:
    """Return the inputs' elements at each position of a short result."""
    positions = Fact(shape=shape).elements
    if positions is None or all(fact.contents is None for fact in site.inputs):
        return None
    columns = []
    for fact in site.inputs:
        column = fact.elements or (None,)
        columns.append(column * len(positions) if len(column) == 1 else column)
    if any(len(column) != len(positions) for column in columns):
        return None
    return list(zip(*columns, strict=True))


def _representable(item: Dim | None, dtype: ir.DataType | None) -> Dim | None:
    if item is None or dims.is_unwieldy(item):
        return None
    if isinstance(item, int) and dtype in _INT_BITS:
        limit = 2 ** (_INT_BITS[dtype] - 1)
        return item if -limit <= item < limit else None
    return item


def _pointwise(site: Site) -> Fact:
    op_type = site.node.op_type
    dtype = ir.DataType.BOOL if op_type in pointwise.PREDICATES else site.input(0).dtype
    shape = _broadcast_shape(site)
    if op_type not in _ON_CONTENTS or (rows := _rows(site, shape)) is None:
        return Fact(dtype, shape)
    results = (None if None in row else _ON_CONTENTS[op_type](*row) for row in rows)
    return Fact(dtype, shape, tuple(_representable(item, dtype) for item in results))


def _where(site: Site) -> Fact:
    dtype = site.input(1).dtype or site.input(2).dtype
    shape = _broadcast_shape(site)
    if dtype not in TRACKED_DTYPES or (rows := _rows(site, shape)) is None:
        return Fact(dtype, shape)
    chosen = (a if a == b or test == 1 else b if test == 0 else None for test, a, b in rows)
    return Fact(dtype, shape, tuple(chosen))


def _cast(site: Site) -> Fact:
    source = site.input(0)
    if site.node.op_type == "CastLike":
        dtype = site.input(1).dtype
    else:
        dtype = ir.DataType(site.attribute("to")) if site.opset >= versions.CAST_TO_AS_INT else None
    if source.contents is None or dtype not in TRACKED_DTYPES:
        return Fact(dtype, source.shape)
    if dtype == ir.DataType.BOOL:
        zeros = (None if item is None else _equal(item, 0) for item in source.contents)
        return Fact(dtype, source.shape, tuple(None if z is None else 1 - z for z in zeros))
    return Fact(dtype, source.shape, tuple(_representable(i, dtype) for i in source.contents))


RULES: dict[str, ShapeRule] = {
    **dict.fromkeys(pointwise.UNARY | pointwise.ARITHMETIC | pointwise.PREDICATES, _pointwise),
    "Identity": lambda site: site.input(0),
    "Where": _where,
    "Cast": _cast,
    "CastLike": _cast,
}
