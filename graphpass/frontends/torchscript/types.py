"""torch's names and numbers for element types."""

from __future__ import annotations

import re
from dataclasses import dataclass

import onnx_ir as ir

from graphpass.frontends.torchscript.syntax import ConversionError

_T = ir.DataType

_BY_CODE = {
    0: ("Byte", _T.UINT8),
    1: ("Char", _T.INT8),
    2: ("Short", _T.INT16),
    3: ("Int", _T.INT32),
    4: ("Long", _T.INT64),
    5: ("Half", _T.FLOAT16),
    6: ("Float", _T.FLOAT),
    7: ("Double", _T.DOUBLE),
    11: ("Bool", _T.BOOL),
    15: ("BFloat16", _T.BFLOAT16),
}
_BY_NAME = dict(_BY_CODE.values())

NUMBER_TYPES = {"int": _T.INT64, "float": _T.DOUBLE, "bool": _T.BOOL}
DTYPE_NAMES = {dtype.numpy().name: dtype for dtype in _BY_NAME.values()}


@dataclass(frozen=True)
class TensorType:
    dtype: ir.DataType | None = None
    shape: tuple[int | None, ...] | None = None


def tensor_type(text: str) -> TensorType | None:
    """Returns None if the annotation is not that of a tensor."""
    match = re.fullmatch(r"(\w+)(?:\((.*)\))?\??", text, re.DOTALL)
    if match is None or match[1] not in (*_BY_NAME, "Tensor", "Dynamic"):
        return None
    if match[1] not in _BY_NAME or match[2] is None:
        return TensorType(_BY_NAME.get(match[1]))
    sizes = re.sub(r"\w+=(\[[^\]]*\]|[^,]*)", "", match[2]).replace(",", " ").split()
    digits = (re.match(r"\d+", size) for size in sizes)  # Older forms write 3! or 3:10.
    return TensorType(_BY_NAME[match[1]], tuple(int(d[0]) if d else None for d in digits))


def dtype_of_code(code: int) -> ir.DataType:
    if code not in _BY_CODE:
        raise ConversionError(f"torch's element type number {code} has no counterpart here")
    return _BY_CODE[code][1]


def code_of_dtype(dtype: ir.DataType) -> int:
    return next(code for code, (_, known) in _BY_CODE.items() if known == dtype)
