"""The shape rules for the ops that create, select and rearrange elements."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from graphpass.ops import versions
from graphpass.shapes import dims
from graphpass.shapes.dims import Dim, Shape, is_nonnegative, is_positive, symbol
from graphpass.shapes.fact import (
    MAX_CONTENTS,
    Contents,
    Fact,
    ShapeRule,
    Site,
    known,
    normalize_axis,
    require,
    tensor_fact,
)


def _sizes(elements: Iterable[Dim | None]) -> Shape:
    """Return the shape for elements that an op uses as sizes, and refuses if they are negative."""
    return tuple(symbol() if item is None else item for item in elements)


def _shape(site: Site) -> Fact:
    shape = site.input(0).shape
    if shape is None:
        return Fact(ir.DataType.INT64, (symbol(),))
    selected = shape[site.attribute("start", 0) : site.attribute("end")]
    return Fact(ir.DataType.INT64, (len(selected),), selected)


def _size(site: Site) -> Fact:
    shape = site.input(0).shape
    return Fact(ir.DataType.INT64, (), None if shape is None else (dims.product(shape),))


def _constant_of_shape(site: Site) -> Fact:
    value = site.attribute("value")
    fill = Fact(ir.DataType.FLOAT) if value is None else tensor_fact(value)
    return _filled(fill, _sizes(known(site.input(0).elements)))


def _filled(fill: Fact, shape: Shape) -> Fact:
    positions = Fact(shape=shape).elements
    if positions is None or fill.contents is None or len(fill.contents) != 1:
        return Fact(fill.dtype, shape)
    return Fact(fill.dtype, shape, fill.contents * len(positions))


def _expand(site: Site) -> Fact:
    target = _sizes(known(site.input(1).elements))
    return _filled(site.input(0), dims.broadcast([site.shape(), target]))


def _range(site: Site) -> Fact:
    start, limit, step = ((fact.contents or (None,))[0] for fact in site.inputs)
    if start is None or limit is None or not isinstance(step, int) or step == 0:
        return site.result([symbol()])
    span = dims.maximum((limit - start) * (1 if step > 0 else -1), 0)
    count = dims.floor_divide(span + abs(step) - 1, abs(step))
    if isinstance(count, int) and count <= MAX_CONTENTS:
        return site.result([count], tuple(start + step * index for index in range(count)))
    return site.result([count])


def _reshape(site: Site) -> Fact:
    source = site.input(0).shape
    target = site.elements("shape", 1)
    copies_zeros = not site.attribute("allowzero", 0)
    shape = [
        _reshaped_dim(entry, source[axis] if source and axis < len(source) else None, copies_zeros)
        for axis, entry in enumerate(target)
    ]
    open_axes = [axis for axis, dim in enumerate(shape) if dim is None]
    if source is not None and len(open_axes) == 1:
        rest = dims.product(dim for dim in shape if dim is not None)
        # Where the rest is 0, a -1 is refused but an entry that is not known may be anything.
        if is_positive(rest) or (target[open_axes[0]] == -1 and rest != 0):
            shape[open_axes[0]] = dims.floor_divide(dims.product(source), rest)
    return site.result(_sizes(shape), site.input(0).contents)


def _reshaped_dim(entry: Dim | None, source: Dim | None, copies_zeros: bool) -> Dim | None:
    if entry is None or (entry == source and not isinstance(entry, int)):
        return entry
    if not is_nonnegative(entry):
        return None
    if is_positive(entry) or not copies_zeros:
        return entry
    if entry == 0 or source is None:
        return source
    # An entry that is 0 at run time copies the source's dim, which is harmless if that is 0 too.
    return entry if dims.exact_quotient(source, entry) is not None else None


def _flatten(site: Site) -> Fact:
    shape, axis = site.shape(), site.attribute("axis", 1)
    return site.result([dims.product(shape[:axis]), dims.product(shape[axis:])])


def _squeeze(site: Site) -> Fact:
    shape = site.shape()
    if site.has("axes", 1):
        axes = {normalize_axis(axis, len(shape)) for axis in site.ints("axes", 1)}
        require(bool(axes))  # onnxruntime and the specification read an empty list differently
    else:
        require(dims.static_size(shape) is not None)
        axes = {axis for axis, dim in enumerate(shape) if dim == 1}
    kept = [dim for axis, dim in enumerate(shape) if axis not in axes]
    return site.result(kept, site.input(0).contents)


def _unsqueeze(site: Site) -> Fact:
    shape, axes = list(site.shape()), site.ints("axes", 1)
    rank = len(shape) + len(axes)
    for axis in sorted(normalize_axis(axis, rank) for axis in axes):
        shape.insert(axis, 1)
    return site.result(shape, site.input(0).contents)


def _transpose(site: Site) -> Fact:
    shape = site.shape()
    order = site.attribute("perm", range(len(shape))[::-1])
    require(sorted(order) == list(range(len(shape))))
    return site.result([shape[axis] for axis in order])


def _concat(site: Site) -> Fact:
    shapes = [known(fact.shape) for fact in site.inputs]
    require(len({len(shape) for shape in shapes}) == 1)
    axis = normalize_axis(site.attribute("axis", 1), len(shapes[0]))
    columns = list(zip(*shapes, strict=True))
    total = sum(columns[axis], start=0)
    # onnxruntime lets an empty input have any sizes, so only the others prove anything.
    filled = [shape for shape in shapes if all(map(is_positive, shape))]
    shape: list[Dim] = []
    for index, column in enumerate(columns):
        if index == axis:
            shape.append(total)
        elif len(set(column)) == 1:
            shape.append(column[0])
        else:
            shape.append(filled[0][index] if filled else symbol())
    parts = [fact.elements for fact in site.inputs]
    contents = None if None in parts else tuple(item for part in parts for item in part or ())
    return site.result(shape, contents)


def _split(site: Site) -> list[Fact]:
    shape, count = site.shape(), len(site.node.outputs)
    axis = normalize_axis(site.attribute("axis", 0), len(shape))
    sizes: Shape
    if site.has("split", 1):
        sizes = _sizes(site.input(1).elements or site.attribute("split") or (None,) * count)
    elif "num_outputs" in site.node.attributes:
        piece = dims.exact_quotient(shape[axis], count)
        piece = piece or dims.floor_divide(shape[axis] + count - 1, count)
        sizes = (*[piece] * (count - 1), shape[axis] - piece * (count - 1))
    else:
        sizes = (dims.floor_divide(shape[axis], count),) * count
    require(len(sizes) == count)
    return [site.result((*shape[:axis], size, *shape[axis + 1 :])) for size in sizes]


def _gather(site: Site) -> Fact:
    shape, indices = site.shape(), site.input(1)
    axis = normalize_axis(site.attribute("axis", 0), len(shape))
    result = (*shape[:axis], *known(indices.shape), *shape[axis + 1 :])
    table, picks = site.input(0).contents, indices.ints
    if table is None or picks is None:
        return site.result(result)
    return site.result(result, tuple(table[normalize_axis(pick, len(table))] for pick in picks))


def _slice(site: Site) -> Fact:
    shape = list(site.shape())
    starts, ends = site.elements("starts", 1), site.elements("ends", 2)
    axes = site.ints("axes", 3) if site.has("axes", 3) else list(range(len(starts)))
    steps = site.elements("steps", 4) if site.has("steps", 4) else (1,) * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps))
    contents: Contents | None = None
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        axis = normalize_axis(axis, len(shape))
        size = shape[axis]
        if start is None or end is None or not isinstance(step, int) or step == 0:
            shape[axis] = symbol()
        elif isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
            picks = _slice_indices(size, start, end, step)
            shape[axis] = len(picks)
            if (source := site.input(0).contents) is not None:
                contents = tuple(source[pick] for pick in picks)
        else:
            shape[axis] = _slice_length(size, start, end, step)
    return site.result(shape, contents)


def _slice_indices(size: int, start: int, end: int, step: int) -> range:
    # onnxruntime reads these two as "to the end", whichever way the slice runs.
    require(end != dims.INT32_MAX or (step > 0 and size <= end))
    require(end != dims.INT64_MAX or step > 0)
    # Unlike Python's, a backward slice that starts before the first element includes it.
    return range(size)[max(start, -size) : end : step]


def _slice_length(size: Dim, start: Dim, end: Dim, step: int) -> Dim:
    def clamp(index: Dim) -> Dim | None:
        if index in (dims.INT64_MAX, dims.INT32_MAX):
            return size
        if is_nonnegative(index):
            return dims.minimum(index, size)
        return dims.maximum(size + index, 0) if is_positive(-index) else None

    if start == step == -1 and isinstance(end, int) and end <= -dims.INT64_MAX:
        return size  # The axis is flipped.
    first, last = clamp(start), clamp(end)
    if step < 0 or first is None or last is None:
        return dims.derived("slice", size, start, end, step)
    length = last if first == 0 else dims.maximum(last - first, 0)
    return dims.floor_divide(length + step - 1, step)


def _pad(site: Site) -> Fact:
    shape, pads = list(site.shape()), site.elements("pads", 1)
    axes = site.ints("axes", 3) if site.has("axes", 3) else list(range(len(shape)))
    require(len(pads) == 2 * len(axes))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        axis = normalize_axis(axis, len(shape))
        shape[axis] = symbol() if before is None or after is None else shape[axis] + before + after
    return site.result(shape)


def _tile(site: Site) -> Fact:
    shape, repeats = site.shape(), _sizes(known(site.input(1).elements))
    require(site.opset >= versions.TILE_BY_REPEATS and len(shape) == len(repeats))
    return site.result([dim * count for dim, count in zip(shape, repeats, strict=True)])


def _gather_nd(site: Site) -> Fact:
    shape, indices = site.shape(0), site.shape(1)
    require(bool(indices))
    depth = known(dims.static_size(indices[-1:]))
    return site.result((*indices[:-1], *shape[site.attribute("batch_dims", 0) + depth :]))


RULES: dict[str, ShapeRule] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda site: site.result(site.shape(1)),
    "GatherND": _gather_nd,
    "NonZero": lambda site: Fact(ir.DataType.INT64, (max(len(site.shape()), 1), symbol())),
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
