"""As much of protobuf's wire format as it takes to keep weights out of the parser.

The protobuf library holds a whole message in memory, and copies it on the way in and out.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import onnx

from graphpass.graph.tensors import LARGE_BYTES

GRAPH = onnx.ModelProto.DESCRIPTOR.fields_by_name["graph"].number
INITIALIZER = onnx.GraphProto.DESCRIPTOR.fields_by_name["initializer"].number
RAW_DATA = onnx.TensorProto.DESCRIPTOR.fields_by_name["raw_data"].number

_WAY_TO_TENSORS = {f"{name}Proto" for name in ("Attribute", "Function", "Graph", "Node", "Tensor")}
_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

Buffer: TypeAlias = bytes | mmap.mmap


class Span(NamedTuple):
    offset: int
    length: int


class _Field(NamedTuple):
    number: int
    """The field's number, or 0 unless it is one with a length."""
    start: int
    payload: int
    end: int


def header(number: int, length: int) -> bytes:
    """Return what comes before a string or a nested message."""
    encoded = bytearray()
    for value in (number << 3 | _SIZED, length):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def without_weights(data: Buffer) -> tuple[bytes, dict[str, Span]]:
    """Return the model without the data of its large initializers, and where that data lies.

    Raises `ValueError` if the data is not protobuf.
    """
    spans: dict[str, Span] = {}
    parts = []
    for field in _fields(data, 0, len(data)):
        if field.number == GRAPH:
            inner = _fields(data, field.payload, field.end)
            graph = b"".join(_graph_field(data, each, spans) for each in inner)
            parts += [header(GRAPH, len(graph)), graph]
        else:
            parts.append(data[field.start : field.end])
    return b"".join(parts), spans


def without_graph(data: Buffer) -> bytes:
    """Return the model with only its functions, imports and the like, or raise `ValueError`."""
    fields = _fields(data, 0, len(data))
    return b"".join(data[field.start : field.end] for field in fields if field.number != GRAPH)


def parsed_tensors(data: Buffer) -> Iterator[tuple[Span, Span | None]]:
    """Yield where each tensor lies that `without_weights` keeps whole, and where its raw data does.

    Raises `ValueError` if the data is not protobuf.
    """
    pending: list[tuple[Any, int, int, int]] = [(onnx.ModelProto.DESCRIPTOR, 0, len(data), 0)]
    while pending:
        kind, start, end, depth = pending.pop()
        fields = list(_fields(data, start, end))
        if kind.name == "TensorProto":
            raw = [Span(f.payload, f.end - f.payload) for f in fields if f.number == RAW_DATA]
            is_main_weight = depth == 2  # The model holds the graph, and that holds it.
            if not (raw and is_main_weight and end - start > LARGE_BYTES):
                yield Span(start, end - start), raw[-1] if raw else None
        for field in fields:
            inner = getattr(kind.fields_by_number.get(field.number), "message_type", None)
            if inner is not None and inner.name in _WAY_TO_TENSORS:
                pending.append((inner, field.payload, field.end, depth + 1))


def _graph_field(data: Buffer, field: _Field, spans: dict[str, Span]) -> bytes:
    if field.number == INITIALIZER and field.end - field.payload > LARGE_BYTES:
        raw = [f for f in _fields(data, field.payload, field.end) if f.number == RAW_DATA]
        if len(raw) == 1:
            rest = data[field.payload : raw[0].start] + data[raw[0].end : field.end]
            tensor = onnx.TensorProto.FromString(rest)
            if not tensor.data_location and tensor.data_type != onnx.TensorProto.STRING:
                spans[tensor.name] = Span(raw[0].payload, raw[0].end - raw[0].payload)
                return header(INITIALIZER, len(rest)) + rest
    return data[field.start : field.end]


def _fields(data: Buffer, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        tag, payload = _varint(data, position, end)
        if tag & 7 == _SIZED:
            length, payload = _varint(data, payload, end)
        elif tag & 7 == _VARINT:
            length = _varint(data, payload, end)[1] - payload
        else:
            length = _FIXED_SIZES.get(tag & 7, end)
        if tag < 8 or payload + length > end:
            raise ValueError("a field runs past the end of its message")
        yield _Field(tag >> 3 if tag & 7 == _SIZED else 0, position, payload, payload + length)
        position = payload + length


def _varint(data: Buffer, position: int, end: int) -> tuple[int, int]:
    """Return the number, and the position after it."""
    value = 0
    for index in range(position, min(position + 10, end)):
        value |= (data[index] & 0x7F) << 7 * (index - position)
        if data[index] < 0x80:
            return value, index + 1
    raise ValueError("a number runs past the end of its message")
