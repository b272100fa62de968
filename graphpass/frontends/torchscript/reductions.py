"""torch's sums, moments and extremes."""

from __future__ import annotations

import functools
import math
from typing import Any

import onnx_ir as ir

from graphpass.frontends.torchscript.arithmetic import div, mul, sub, where
from graphpass.frontends.torchscript.emitter import Emitter, Translation
from graphpass.frontends.torchscript.types import dtype_of_code

_T = ir.DataType


def _axes(e: Emitter, x: ir.Value, dim: int | list[int] | None) -> list[int]:
    """No dim means all of them. torch lets a tensor of rank 0 be reduced along dim 0."""
    dims = [dim] if isinstance(dim, int) else dim
    if not dims or e.rank(x) == 0:
        return list(range(e.rank(x)))
    return [e.axis(x, axis) for axis in dims]


def _reduce(e: Emitter, op_type: str, x: ir.Value, dim: Any, keepdim: bool) -> ir.Value:
    is_whole = dim is None or dim == [] or e.facts[x].rank == 0
    if is_whole:
        return e.op(op_type, x, keepdims=int(keepdim))
    return e.op(op_type, x, [dim] if isinstance(dim, int) else dim, keepdims=int(keepdim))


def _count(e: Emitter, x: ir.Value, dim: Any) -> Any:
    """Returns how many elements go into each result."""
    sizes = [e.size(x, axis) for axis in _axes(e, x, dim)]
    known = [size for size in sizes if isinstance(size, int)]
    if len(known) == len(sizes):
        return math.prod(known)
    return e.number(functools.reduce(functools.partial(mul, e), sizes, e.index(1)))


def _dim_keepdim_dtype(arguments: tuple[Any, ...], dim: Any, keepdim: bool) -> tuple[Any, ...]:
    """The overloads take a dtype, or dims, keepdim and a dtype. In 2018 they had no dtype."""
    code = arguments[-1] if len(arguments) in (1, 3) else None
    if len(arguments) > 1:
        dim, keepdim = arguments[:2]
    return dim, keepdim, None if code is None else dtype_of_code(code)


def _sum(
    e: Emitter, x: ir.Value, *arguments: Any, dim: Any = None, keepdim: bool = False
) -> ir.Value:
    dim, keepdim, dtype = _dim_keepdim_dtype(arguments, dim, keepdim)
    if dtype is None:
        dtype = e.dtype(x) if e.is_float(x) else _T.INT64
    terms = e.tensor(x, dtype)
    if dtype.is_floating_point():
        return _reduce(e, "ReduceSum", terms, dim, keepdim)
    if not e.is_float(x) and e.dtype(x).bitwidth <= 16:
        return e.tensor(_reduce(e, "ReduceSum", e.index(terms), dim, keepdim), dtype)
    return e.tensor(_exact_sum(e, e.index(terms), _axes(e, x, dim), keepdim), dtype)


def _exact_sum(e: Emitter, x: ir.Value, axes: list[int], keepdim: bool) -> ir.Value:
    """onnxruntime's ReduceSum takes integers through a double, and its CumSum does not."""
    for axis in axes:
        after_a_zero = e.op("Pad", x, [1, 0], None, [axis])  # An empty axis has a sum too.
        running = e.op("CumSum", after_a_zero, e.index(axis))
        x = e.op("Gather", running, [-1], axis=axis)
    return x if keepdim or not axes else e.op("Squeeze", x, axes)


def _mean(
    e: Emitter, x: ir.Value, *arguments: Any, dim: Any = None, keepdim: bool = False
) -> ir.Value:
    dim, keepdim, dtype = _dim_keepdim_dtype(arguments, dim, keepdim)
    mean = _reduce(e, "ReduceMean", e.tensor(x, dtype), dim, keepdim)
    # onnxruntime says that the mean of nothing is 0.
    count = _count(e, x, dim)
    if isinstance(count, int):
        return mean if count else mul(e, mean, math.nan)
    return where(e, e.op("Equal", count, e.index(0)), math.nan, mean)


def _variance(e: Emitter, x: ir.Value, *arguments: Any) -> ir.Value:
    """The result is not yet rounded to half precision."""
    dim, correction, keepdim = arguments if len(arguments) == 3 else (None, arguments[0], False)
    x = e.widened(x)
    centred = sub(e, x, _reduce(e, "ReduceMean", x, dim, True))
    squares = _reduce(e, "ReduceSum", mul(e, centred, centred), dim, keepdim)
    lost = e.like(1 if correction is None else correction, x)
    freedom = sub(e, e.like(_count(e, x, dim), x), lost)
    return div(e, squares, e.op("Max", freedom, e.like(0, x)))


def _any_nan(e: Emitter, x: ir.Value, dim: Any, keepdim: bool) -> ir.Value:
    return _reduce(e, "ReduceMax", e.op("IsNaN", x), dim, keepdim)


def _extreme(e: Emitter, name: str, x: ir.Value, dim: Any, keepdim: bool = False) -> ir.Value:
    """A NaN wins in torch. In onnxruntime that depends on where it is."""
    values = _reduce(e, f"Reduce{name}", x, dim, keepdim)
    return where(e, _any_nan(e, x, dim, keepdim), math.nan, values) if e.is_float(x) else values


def _position(
    e: Emitter, name: str, x: ir.Value, dim: int | None = None, keepdim: bool = False
) -> ir.Value:
    if dim is None or e.facts[x].rank == 0:
        flat = _position(e, name, e.op("Reshape", x, [-1]), 0)
        return e.op("Reshape", flat, [1] * e.rank(x)) if keepdim else flat
    settings = {"axis": dim, "keepdims": int(keepdim)}
    position = e.op(f"Arg{name}", x, **settings)
    if not e.is_float(x):
        return position
    first_nan = e.op("ArgMax", e.op("IsNaN", x), **settings)
    return where(e, _any_nan(e, x, dim, keepdim), first_nan, position)


def _extremes(name: str) -> dict[str, Translation]:
    def overloaded(e: Emitter, x: ir.Value, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, ir.Value):  # This overload takes a second tensor.
            return e.op(name, *e.promoted(x, dim))
        values = _extreme(e, name, x, dim, keepdim)
        return values if dim is None else (values, _position(e, name, x, dim, keepdim))

    return {
        name.lower(): overloaded,
        f"a{name.lower()}": lambda e, *args, **named: _extreme(e, name, *args, **named),
        f"arg{name.lower()}": lambda e, *args, **named: _position(e, name, *args, **named),
    }


TRANSLATIONS: dict[str, Translation] = {
    **_extremes("Max"),
    **_extremes("Min"),
    "mean": _mean,
    "std": lambda e, x, *arguments: e.like(e.op("Sqrt", _variance(e, x, *arguments)), x),
    "sum": _sum,
    "var": lambda e, x, *arguments: e.like(_variance(e, x, *arguments), x),
}
