"""The Python side of TorchScript: numbers, lists, and questions about tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from graphpass.torchscript.emitter import INT64_MAX, Emitter, Operand, list_length
from graphpass.torchscript.pointwise import Rule
from graphpass.torchscript.types import code_of_dtype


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
    "floordiv": operator.floordiv,
    "max": max,
    "min": min,
    "mul": _product,
    "pow": math.pow,
    "remainder": operator.mod,
    "sum": sum,
}
"""For arguments that are all known before the model runs."""

ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["__getitem__", "TupleIndex", "select"], operator.getitem),
    "__contains__": operator.contains,
    "_set_item": lambda items, index, item: operator.setitem(items, index, item) or items,
    "add": operator.add,
    "add_": operator.iadd,
    "append": lambda items, item: items.append(item) or items,
    "extend": lambda items, more: items.extend(more),
    "insert": lambda items, index, item: items.insert(index, item),
    "len": len,
    "list": list,
    "mul": _repeated,
    "pop": lambda items, index=-1: items.pop(index),
    "reverse": lambda items: items.reverse(),
    "slice": _slice,
}
"""For a first argument that is a list, a tuple or a string. The items are not looked at."""

LIST_EDITS = frozenset({"_set_item", "add_", "append", "extend", "insert", "pop", "reverse"})

_FIXED_ANSWERS: dict[str, object] = {
    **dict.fromkeys(["warn", "Print", "Uninitialized", "Undefined", "None"], None),
    **dict.fromkeys(["format", "str"], "<text>"),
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


def _answering(answer: object) -> Callable[..., Any]:
    return lambda *arguments, **named: answer


ON_ANYTHING: dict[str, Callable[..., Any]] = {
    "ListConstruct": lambda *items: list(items),
    "TupleConstruct": lambda *items: items,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "_unwrap_optional": lambda x: x,
    "unchecked_cast": lambda x: x,
    "unchecked_unwrap_optional": lambda x: x,
    **{name: _answering(answer) for name, answer in _FIXED_ANSWERS.items()},
}


def _conversion(dtype: ir.DataType | None) -> Rule:
    return lambda e, x: e.number(e.tensor(x, dtype))


def _to_tensor(e: Emitter, number: Operand) -> ir.Value:
    return e.op("Identity", number) if isinstance(number, ir.Value) else e.tensor(number)


def _dynamic_range_length(e: Emitter, start: Operand, stop: Operand, step: Operand) -> Any:
    return e.number(e.op("Size", e.op("Range", *map(e.index, (start, stop, step)))))


def _derive_index(e: Emitter, index: Operand, start: Operand, step: Operand) -> Any:
    return e.number(e.op("Add", e.index(start), e.op("Mul", e.index(index), e.index(step))))


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Int", "IntImplicit"], _conversion(ir.DataType.INT64)),
    **dict.fromkeys(["Float", "FloatImplicit"], _conversion(ir.DataType.DOUBLE)),
    **dict.fromkeys(["item", "ScalarImplicit", "TensorToNum"], _conversion(None)),
    **dict.fromkeys(
        ["size", "shape"], lambda e, x, dim=None: e.sizes(x) if dim is None else e.size(x, dim)
    ),
    "Bool": _conversion(ir.DataType.BOOL),
    "NumToTensor": _to_tensor,
    "__derive_index": _derive_index,
    "__range_length": _dynamic_range_length,
    "dim": lambda e, x: e.rank(x),
    "dtype": lambda e, x: code_of_dtype(e.dtype(x)),
    "is_floating_point": lambda e, x: e.dtype(x).is_floating_point(),
    "len": lambda e, x: e.size(x, 0),
    "numel": lambda e, x: e.number(e.op("Size", x)),
}
