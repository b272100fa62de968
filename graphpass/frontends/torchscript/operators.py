"""Applying one of torch's ops to the values of a running graph."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from graphpass.frontends.torchscript import (
    arithmetic,
    interpolation,
    layers,
    layout,
    pointwise,
    reductions,
    scalars,
    sequence_layers,
    windows,
)
from graphpass.frontends.torchscript.aliasing import Tensor
from graphpass.frontends.torchscript.emitter import Emitter, list_length
from graphpass.frontends.torchscript.syntax import ConversionError

_TRANSLATIONS = {
    **arithmetic.TRANSLATIONS,
    **pointwise.TRANSLATIONS,
    **reductions.TRANSLATIONS,
    **windows.TRANSLATIONS,
    **interpolation.TRANSLATIONS,
    **layout.TRANSLATIONS,
    **layout.VIEWS,
    **layout.VIEWS_OR_COPIES,
    **layers.TRANSLATIONS,
    **sequence_layers.TRANSLATIONS,
    **scalars.TRANSLATIONS,
}
_MAY_RETURN_ITS_INPUT = frozenset({"dropout", "feature_dropout", "alpha_dropout", "to", "type_as"})


@dataclass(frozen=True)
class Unbound:
    """This is the list of a tensor's slices along one dim. Its length may be dynamic."""

    tensor: Tensor
    dim: int


def apply(e: Emitter, name: str, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
    """Tensors are `Tensor` cells. A bare `ir.Value` is a number that is computed at run time."""
    first = arguments[0] if arguments else None
    if name in scalars.FIXED_ANSWERS:
        return scalars.FIXED_ANSWERS[name]
    if name in scalars.ON_ANYTHING:
        return scalars.ON_ANYTHING[name](*arguments, **named)
    if name == "unbind" and isinstance(first, Tensor):
        return Unbound(first, e.axis(first.read(), _dim(arguments[1:], named)))
    if isinstance(first, Unbound):
        return _on_unbound(e, name, first, arguments[1:], named)
    if isinstance(first, list | tuple | str) and name in scalars.ON_CONTAINERS:
        return _on_container(e, name, arguments)
    if name in scalars.ON_CONSTANTS and not _contains(arguments, Tensor, ir.Value):
        return scalars.ON_CONSTANTS[name](*arguments)
    if name in scalars.ON_CONSTANTS and not _contains(arguments, Tensor):
        return _on_numbers(e, name, arguments)
    if name in _TRANSLATIONS:
        return _on_tensors(e, name, arguments, named)
    if name.removesuffix("_") in _TRANSLATIONS and isinstance(first, Tensor):
        return _in_place(e, name.removesuffix("_"), first, arguments[1:], named)
    raise ConversionError(
        "this op is not supported. Export the module with torch.onnx.export, and optimize that"
    )


def items_of(e: Emitter, container: Any, count: int | None = None) -> list[Any]:
    if not isinstance(container, Unbound):
        return list(container)
    length = e.size(container.tensor.read(), container.dim) if count is None else count
    if not isinstance(length, int):
        raise ConversionError("the length of this list is not known. Fix sizes with --shape")
    indices = range(list_length(length))
    return [apply(e, "select", [container.tensor, container.dim, i], {}) for i in indices]


def _dim(arguments: Sequence[Any], named: Mapping[str, Any]) -> int:
    dim: int = arguments[0] if arguments else named.get("dim", 0)
    return dim


def _asks_for_copy(name: str, arguments: Sequence[Any]) -> bool:
    """In each overload of `to`, the flags are `non_blocking` and then `copy`, after any other."""
    flags = [argument for argument in arguments if isinstance(argument, bool)]
    return name == "to" and len(flags) > 1 and flags[-1]


def _contains(argument: Any, *kinds: type) -> bool:
    if isinstance(argument, list | tuple):
        return any(_contains(item, *kinds) for item in argument)
    return isinstance(argument, kinds)


def read(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [read(item) for item in argument]
    return argument.read() if isinstance(argument, Tensor) else argument


def _wrap(e: Emitter, result: Any) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(_wrap(e, item) for item in result)
    return Tensor(e, result) if isinstance(result, ir.Value) and result not in e.numbers else result


def _on_tensors(e: Emitter, name: str, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
    values = read(arguments)
    result = _TRANSLATIONS[name](e, *values, **named)
    if name in _MAY_RETURN_ITS_INPUT and result is values[0] and not _asks_for_copy(name, values):
        if name == "to" and type(values[-1]) is int and len(values) > 4:
            return arguments[0].view([result], None)[0]  # A memory format may need a copy.
        return arguments[0]
    if name not in layout.VIEWS and name not in layout.VIEWS_OR_COPIES:
        return _wrap(e, result)

    def project(base: ir.Value) -> list[ir.Value]:
        e.pieces = len(result) if isinstance(result, list) else None
        views = _TRANSLATIONS[name](e, base, *values[1:], **named)
        return views if isinstance(views, list) else [views]

    is_list = isinstance(result, list)
    views = arguments[0].view(
        result if is_list else [result], project if name in layout.VIEWS else None
    )
    return views if is_list else views[0]


def _in_place(
    e: Emitter, name: str, target: Tensor, arguments: Sequence[Any], named: Mapping[str, Any]
) -> Tensor:
    if name in layout.VIEWS:
        raise ConversionError(f"changing a shape in place is not supported. Use {name}")
    current = target.read()
    target.write(e.like(_TRANSLATIONS[name](e, current, *read(arguments), **named), current))
    return target


def _on_numbers(e: Emitter, name: str, arguments: Sequence[Any]) -> Any:
    if isinstance(arguments[0], list):
        return _on_number_lists(e, name, arguments)
    if name in scalars.TRANSLATIONS:
        return scalars.TRANSLATIONS[name](e, *arguments)
    if name in ("min", "max"):
        return e.number(e.op(name.title(), *e.promoted(*arguments)))
    result = _TRANSLATIONS[name](e, *arguments)
    return e.number(e.index(result) if name in ("floor", "ceil") else result)


def _on_number_lists(e: Emitter, name: str, arguments: Sequence[Any]) -> Any:
    def fold(op: str, items: Sequence[Any]) -> Any:
        return functools.reduce(lambda a, b: apply(e, op, [a, b], {}), items)

    if name in ("eq", "ne"):
        a, b = arguments
        equal = [apply(e, "eq", pair, {}) for pair in zip(a, b, strict=False)]
        same = len(a) == len(b) and fold("__and__", [True, *equal])
        return same if name == "eq" else apply(e, "__not__", [same], {})
    return fold({"all": "__and__", "any": "__or__", "sum": "add"}.get(name, name), arguments[0])


def _on_container(e: Emitter, name: str, arguments: Sequence[Any]) -> Any:
    items, *rest = arguments
    if name == "__getitem__" and isinstance(rest[0], ir.Value):
        picked = layout.select(e, layout.stack(e, [e.tensor(x) for x in read(items)]), 0, rest[0])
        return (
            Tensor(e, picked, is_read_only=True) if _contains(items, Tensor) else e.number(picked)
        )
    if name == "__contains__" and _contains(arguments, Tensor, ir.Value):
        return _on_number_lists(e, "any", [[apply(e, "eq", [x, *rest], {}) for x in items]])
    rest = [items_of(e, item) if isinstance(item, Unbound) else item for item in rest]
    return scalars.ON_CONTAINERS[name](items, *rest)


def _on_unbound(
    e: Emitter, name: str, items: Unbound, arguments: Sequence[Any], named: Mapping[str, Any]
) -> Any:
    if name == "len":
        return e.size(items.tensor.read(), items.dim)
    if name == "__getitem__":
        return apply(e, "select", [items.tensor, items.dim, *arguments], {})
    if name in scalars.LIST_EDITS:
        raise ConversionError("a list from unbind or from a loop cannot be changed. Copy it first")
    if name not in ("stack", "cat"):
        return apply(e, name, [items_of(e, items), *arguments], named)
    whole = items.tensor.read()
    rank = e.rank(whole)
    axis = _dim(arguments, named) % (rank if name == "stack" else rank - 1)
    order = [dim for dim in range(rank) if dim != items.dim]
    stacked = layout.permute(e, whole, [*order[:axis], items.dim, *order[axis:]])
    return Tensor(
        e, stacked if name == "stack" else _TRANSLATIONS["flatten"](e, stacked, axis, axis + 1)
    )
