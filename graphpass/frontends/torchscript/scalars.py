"""The Python side of TorchScript: numbers, lists, and questions about tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from graphpass.frontends.torchscript.emitter import (
    Emitter,
    Operand,
    Translation,
    list_length,
)
from graphpass.frontends.torchscript.strings import format_string, to_string
from graphpass.frontends.torchscript.syntax import ConversionError
from graphpass.frontends.torchscript.types import code_of_dtype
from graphpass.shapes.dims import INT64_MAX


def _slice(items: Any, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    return items[start:end:step]


def _range_length(start: int, stop: int, step: int) -> int:
    return len(range(start, stop, step))


def _product(left: Any, right: Any) -> Any:
    if isinstance(right, list | tuple | str):
        return _repeated(right, left)
    product = left * right
    if isinstance(product, int) and abs(product) > INT64_MAX:
        raise OverflowError
    return product


def _repeated(items: Any, times: int) -> Any:
    list_length(len(items) * times)
    return items * times


def _floor_quotient(a: Any, b: Any) -> Any:
    """For floats TorchScript floors the rounded quotient, which Python does not."""
    return a // b if isinstance(a, int) and isinstance(b, int) else float(math.floor(a / b))


def _extreme(pick: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        has_float = any(isinstance(operand, float) for operand in operands)
        return float(pick(*operands)) if has_float else pick(*operands)

    return apply


def _length(items: Any) -> int:
    if isinstance(items, str) and ("\\" in items or not items.isascii()):
        raise ConversionError("the length of a string with escapes is not known")
    return len(items)


def _set_item(items: list[Any], index: int, item: Any) -> list[Any]:
    items[index] = item
    return items


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub neg eq ne lt le gt ge abs".split()},
    **{name: getattr(math, name) for name in "ceil exp floor log sqrt".split()},
    **dict.fromkeys(["Int", "IntImplicit"], int),
    **dict.fromkeys(["Float", "FloatImplicit"], float),
    "Bool": bool,
    "__and__": operator.and_,
    "__not__": operator.not_,
    "__or__": operator.or_,
    "__range_length": _range_length,
    "__derive_index": lambda index, start, step: start + index * step,
    "all": all,
    "any": any,
    "div": operator.truediv,
    "floordiv": _floor_quotient,
    "max": _extreme(max),
    "min": _extreme(min),
    "mul": _product,
    "pow": math.pow,
    "remainder": operator.mod,
    "sum": sum,
}
"""These apply where all arguments are known before the model runs."""

ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["__getitem__", "TupleIndex", "select"], operator.getitem),
    "__contains__": operator.contains,
    "_set_item": _set_item,
    "add": operator.add,
    "add_": operator.iadd,
    "append": _append,
    "extend": lambda items, more: items.extend(more),
    "insert": lambda items, index, item: items.insert(index, item),
    "len": _length,
    "list": list,
    "mul": _repeated,
    "pop": lambda items, index=-1: items.pop(index),
    "reverse": lambda items: items.reverse(),
    "slice": _slice,
}
"""These apply to a list, a tuple or a string, and do not look at its items."""

LIST_EDITS = frozenset({"_set_item", "add_", "append", "extend", "insert", "pop", "reverse"})

FIXED_ANSWERS: dict[str, object] = {
    **dict.fromkeys(["warn", "Print", "Uninitialized", "Undefined", "None"], None),
    **dict.fromkeys(["device", "type"], "cpu"),
    **dict.fromkeys(["is_scripting", "is_cpu"], True),
    **dict.fromkeys(
        """
        is_nested is_cuda is_sparse is_mkldnn is_quantized requires_grad is_grad_enabled
        is_autocast_enabled is_autocast_cpu_enabled has_torch_function
        """.split(),
        False,
    ),
}


ON_ANYTHING: dict[str, Callable[..., Any]] = {
    "ListConstruct": lambda *items: list(items),
    "TupleConstruct": lambda *items: items,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "_unwrap_optional": lambda x: x,
    "format": format_string,
    "str": to_string,
    "unchecked_cast": lambda x: x,
    "unchecked_unwrap_optional": lambda x: x,
}


def _conversion(dtype: ir.DataType) -> Translation:
    return lambda e, x: e.number(e.tensor(x, dtype))


def _item(e: Emitter, x: ir.Value) -> Any:
    """A Python number is a double, an int64 or a bool, whatever tensor it came from."""
    if e.dtype(x) == ir.DataType.BOOL:
        return e.number(x)
    return e.number(e.tensor(x, ir.DataType.DOUBLE if e.is_float(x) else ir.DataType.INT64))


def _to_tensor(e: Emitter, number: Operand) -> ir.Value:
    return e.op("Identity", number) if isinstance(number, ir.Value) else e.tensor(number)


def _dynamic_range_length(e: Emitter, start: Operand, stop: Operand, step: Operand) -> Any:
    return e.number(e.op("Size", e.op("Range", *map(e.index, (start, stop, step)))))


def _derive_index(e: Emitter, index: Operand, start: Operand, step: Operand) -> Any:
    return e.number(e.op("Add", e.index(start), e.op("Mul", e.index(index), e.index(step))))


TRANSLATIONS: dict[str, Translation] = {
    **dict.fromkeys(["Int", "IntImplicit"], _conversion(ir.DataType.INT64)),
    **dict.fromkeys(["Float", "FloatImplicit"], _conversion(ir.DataType.DOUBLE)),
    **dict.fromkeys(["item", "ScalarImplicit", "TensorToNum"], _item),
    **dict.fromkeys(
        ["size", "shape"], lambda e, x, dim=None: e.sizes(x) if dim is None else e.size(x, dim)
    ),
    "Bool": _conversion(ir.DataType.BOOL),
    "NumToTensor": _to_tensor,
    "__derive_index": _derive_index,
    "__range_length": _dynamic_range_length,
    "dim": lambda e, x: e.rank(x),
    "dtype": lambda e, x: code_of_dtype(e.dtype(x)),
    "is_floating_point": lambda e, x: e.is_float(x),
    "len": lambda e, x: e.size(x, 0),
    "numel": lambda e, x: e.number(e.op("Size", x)),
}
