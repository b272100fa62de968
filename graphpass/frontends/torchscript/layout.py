"""torch's ops that create, select and rearrange elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from graphpass.frontends.torchscript.arithmetic import sub
from graphpass.frontends.torchscript.emitter import (
    Emitter,
    Int,
    Operand,
    Translation,
    list_length,
)
from graphpass.frontends.torchscript.syntax import ConversionError
from graphpass.frontends.torchscript.types import dtype_of_code
from graphpass.shapes import dims
from graphpass.shapes.dims import INT64_MAX
from graphpass.shapes.fact import Fact


def reshape(e: Emitter, x: ir.Value, size: list[Int]) -> ir.Value:
    if not isinstance(size, list):
        raise ConversionError("a view as another element type is not supported")
    return e.op("Reshape", x, size, allowzero=int(-1 not in size))


def permute(e: Emitter, x: ir.Value, dims: Sequence[int]) -> ir.Value:
    return e.op("Transpose", x, perm=[e.axis(x, dim) for dim in dims]) if len(dims) > 1 else x


def transpose(e: Emitter, x: ir.Value, dim0: int, dim1: int) -> ir.Value:
    order = list(range(max(e.rank(x), 1)))
    a, b = e.axis(x, dim0), e.axis(x, dim1)
    order[a], order[b] = order[b], order[a]
    return permute(e, x, order)


def _flatten(e: Emitter, x: ir.Value, start_dim: int = 0, end_dim: int = -1) -> ir.Value:
    start, stop, sizes = e.axis(x, start_dim), e.axis(x, end_dim) + 1, e.sizes(x)
    if (start, stop) == (1, len(sizes)):
        return e.op("Flatten", x, axis=1)
    joined = e.number(e.op("ReduceProd", e.vector(sizes[start:stop]), keepdims=0))
    if (static := dims.static_size((e.facts[x].shape or ())[start:stop])) is not None:
        joined = static
    return reshape(e, x, [*sizes[:start], joined, *sizes[stop:]])


def _unflatten(e: Emitter, x: ir.Value, dim: int, sizes: list[Int]) -> ir.Value:
    axis, old = e.axis(x, dim), e.sizes(x)
    return reshape(e, x, [*old[:axis], *sizes, *old[axis + 1 :]])


def _squeeze(e: Emitter, x: ir.Value, dim: int | list[int] | None = None) -> ir.Value:
    if e.rank(x) == 0:
        return x
    wanted = [dim] if isinstance(dim, int) else dim
    if wanted is None:
        wanted = list(range(e.rank(x)))
    sizes = {e.axis(x, axis): e.size(x, axis) for axis in wanted}
    if dim is None and not all(isinstance(size, int) for size in sizes.values()):
        raise ConversionError("squeeze() needs static sizes. Give it a dim, or use --shape")
    # A dynamic dim is taken to be 1, and the model refuses inputs for which it is not.
    axes = [axis for axis, size in sizes.items() if size == 1 or not isinstance(size, int)]
    return e.op("Squeeze", x, axes) if axes else x


def _expand(e: Emitter, x: ir.Value, size: list[Int], implicit: bool = False) -> ir.Value:
    return e.op("Expand", x, [1 if item == -1 else item for item in size])


def select(e: Emitter, x: ir.Value, dim: int, index: Int) -> ir.Value:
    return e.op("Gather", x, e.index(index), axis=e.axis(x, dim))


def slice_(
    e: Emitter, x: ir.Value, dim: int, start: Int | None, end: Int | None, step: Int = 1
) -> ir.Value:
    bounds = [0 if start is None else start], [INT64_MAX if end is None else end]
    if bounds == ([0], [INT64_MAX]) and step == 1:
        return x
    return e.op("Slice", x, *bounds, [e.axis(x, dim)], [step])


def _narrow(e: Emitter, x: ir.Value, dim: int, start: Int, length: Int) -> ir.Value:
    return slice_(e, slice_(e, x, dim, start, None), dim, 0, length)


def chunk(e: Emitter, x: ir.Value, chunks: int, dim: int = 0) -> list[ir.Value]:
    size = e.size(x, dim)
    if isinstance(size, int) and size > 0:
        return _split(e, x, math.ceil(size / chunks), dim)
    return e.ops("Split", list_length(chunks), x, axis=e.axis(x, dim), num_outputs=chunks)


def _split(e: Emitter, x: ir.Value, split_size: Int | list[Int], dim: int = 0) -> list[ir.Value]:
    size, sizes = e.size(x, dim), list[Int]()
    if isinstance(split_size, list):
        sizes = split_size
    elif isinstance(size, int) and isinstance(split_size, int):
        starts = range(0, max(size, 1), split_size)
        list_length(len(starts))
        sizes = [min(split_size, size - start) for start in starts]
    elif e.pieces is None:
        raise ConversionError("the number of pieces is not known. Fix sizes with --shape")
    else:
        whole_pieces = e.pieces - 1
        rest = e.number(sub(e, size, split_size, alpha=whole_pieces))
        sizes = [split_size] * whole_pieces + [rest]
    return e.ops("Split", len(sizes), x, sizes, axis=e.axis(x, dim))


def cat(e: Emitter, tensors: list[ir.Value], dim: int = 0) -> ir.Value:
    dtype = e.common_type(*tensors)
    # torch skips an empty vector, whatever the rank of the others is.
    parts = [x for x in tensors if e.facts[x].shape != (0,)] or tensors
    return e.op("Concat", *(e.tensor(x, dtype) for x in parts), axis=e.axis(parts[0], dim))


def stack(e: Emitter, tensors: list[ir.Value], dim: int = 0) -> ir.Value:
    return cat(e, [e.op("Unsqueeze", x, [e.axis(x, dim, extra=1)]) for x in tensors], dim)


def _repeat(e: Emitter, x: ir.Value, repeats: list[Int]) -> ir.Value:
    new_axes = list(range(len(repeats) - e.rank(x)))
    return e.op("Tile", e.op("Unsqueeze", x, new_axes) if new_axes else x, repeats)


def _pad(
    e: Emitter, x: ir.Value, pad: list[Int], mode: str = "constant", value: Operand | None = None
) -> ir.Value:
    idle: list[Int] = [0] * (e.rank(x) - len(pad) // 2)
    pads = [*idle, *pad[::2][::-1], *idle, *pad[1::2][::-1]]
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return e.op("Pad", x, pads, None if value is None else e.like(value, x), mode=mode)


def _index(e: Emitter, x: ir.Value, indices: list[ir.Value | None]) -> ir.Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or e.dtype(given[0][1]) in (ir.DataType.BOOL, ir.DataType.UINT8):
        raise ConversionError("only indexing by one tensor of integers is supported")
    return e.op("Gather", x, given[0][1], axis=given[0][0])


def _index_select(e: Emitter, x: ir.Value, dim: int, index: ir.Value) -> ir.Value:
    if e.facts[x].rank == 0:
        return x
    return e.op("Gather", x, e.op("Reshape", index, [-1]), axis=dim)


def _flip(e: Emitter, x: ir.Value, dims: list[int]) -> ir.Value:
    if e.facts[x].rank == 0 or not dims:
        return x
    result = e.op("Slice", x, [-1] * len(dims), [-INT64_MAX] * len(dims), dims, [-1] * len(dims))
    e.facts.assume(result, Fact(e.dtype(x), e.facts[x].shape))
    return result


def _dtype(code: int | None, default: ir.DataType) -> ir.DataType:
    return default if code is None else dtype_of_code(code)


def _default_dtype(e: Emitter, *numbers: Operand) -> ir.DataType:
    dtype = e.common_type(*numbers)
    return ir.DataType.FLOAT if dtype.is_floating_point() else dtype


def full(e: Emitter, size: Any, fill: Operand, dtype: int | None = None, *_: Any) -> ir.Value:
    return e.op("Expand", e.tensor(fill, _dtype(dtype, _default_dtype(e, fill))), size)


def new_full(
    e: Emitter, x: ir.Value, size: Any, fill: Operand, dtype: int | None = None, *_: Any
) -> ir.Value:
    return e.op("Expand", e.tensor(fill, _dtype(dtype, e.dtype(x))), size)


def _full_like(e: Emitter, x: ir.Value, fill: Operand, *options: Any) -> ir.Value:
    return new_full(e, x, e.op("Shape", x), fill, *options)


def _creators(name: str, fill: float) -> dict[str, Translation]:
    return {
        name: lambda e, size, *options: full(e, size, fill, *options),
        f"{name}_like": lambda e, x, *options: _full_like(e, x, fill, *options),
        f"new_{name}": lambda e, x, size, *options: new_full(e, x, size, fill, *options),
    }


def _arange(e: Emitter, *arguments: Any) -> ir.Value:
    *bounds, dtype, _layout, _device, _pinned = arguments
    if len(bounds) == 1:
        bounds.insert(0, 0)
    start, end, step = bounds if len(bounds) == 3 else (*bounds, 1)
    if _dtype(dtype, ir.DataType.FLOAT) == ir.DataType.INT64:  # torch truncates the bounds first.
        start, end, step = e.index(start), e.index(end), e.index(step)
    steps = e.op("Range", *e.promoted(start, end, step))
    return e.tensor(steps, _dtype(dtype, _default_dtype(e, start, end, step)))


def _scalar_tensor(e: Emitter, number: Operand, dtype: int | None = None, *_: Any) -> ir.Value:
    return e.op("Identity", e.tensor(number, _dtype(dtype, ir.DataType.FLOAT)))


def _tensor(e: Emitter, data: Any, dtype: int | None = None, *_: Any) -> ir.Value:
    if isinstance(data, list):
        return stack(e, [_tensor(e, item, dtype) for item in data])
    return full(e, [], data, dtype)


VIEWS: dict[str, Translation] = {
    **dict.fromkeys(["alias", "detach", "data"], lambda e, x: x),
    **dict.fromkeys(["view", "_unsafe_view"], reshape),
    **dict.fromkeys(["chunk", "unsafe_chunk", "ConstantChunk"], chunk),
    **dict.fromkeys(["split", "unsafe_split", "split_with_sizes"], _split),
    "expand": _expand,
    "expand_as": lambda e, x, other: e.op("Expand", x, e.op("Shape", other)),
    "mT": lambda e, x: transpose(e, x, -2, -1),
    "narrow": _narrow,
    "numpy_T": lambda e, x: permute(e, x, range(e.rank(x))[::-1]),
    "permute": permute,
    "select": select,
    "slice": slice_,
    "squeeze": _squeeze,
    "t": lambda e, x: transpose(e, x, 0, -1),
    "transpose": transpose,
    "unflatten": _unflatten,
    "unsqueeze": lambda e, x, dim: e.op("Unsqueeze", x, [e.axis(x, dim, extra=1)]),
    "view_as": lambda e, x, other: reshape(e, x, e.sizes(other)),
}
"""Their results share memory with their first argument."""

VIEWS_OR_COPIES: dict[str, Translation] = {
    "contiguous": lambda e, x, memory_format=None: x,
    "flatten": _flatten,
    "reshape": lambda e, x, shape: reshape(e, x, shape),
    "reshape_as": VIEWS["view_as"],
}
"""Whether their results share memory depends on strides, which are not known."""

TRANSLATIONS: dict[str, Translation] = {
    **_creators("zeros", 0.0),
    **_creators("empty", 0.0),
    **_creators("ones", 1.0),
    **dict.fromkeys(["cat", "concat"], cat),
    "arange": _arange,
    "constant_pad_nd": lambda e, x, pad, value=0: _pad(e, x, pad, "constant", value),
    "copy": lambda e, x, source, non_blocking=False: _full_like(e, x, source),
    "embedding": lambda e, weight, indices, *_: e.op("Gather", weight, indices),
    "fill": _full_like,
    "flip": _flip,
    "full": full,
    "full_like": _full_like,
    "gather": lambda e, x, dim, index, sparse=False: e.op("GatherElements", x, index, axis=dim),
    "index": _index,
    "index_select": _index_select,
    "new_full": new_full,
    "pad": _pad,
    "repeat": _repeat,
    "scalar_tensor": _scalar_tensor,
    "stack": stack,
    "tensor": _tensor,
    "tril": lambda e, x, diagonal=0: e.op("Trilu", x, e.index(diagonal), upper=0),
    "triu": lambda e, x, diagonal=0: e.op("Trilu", x, e.index(diagonal), upper=1),
    "zero": lambda e, x: _full_like(e, x, 0),
}
