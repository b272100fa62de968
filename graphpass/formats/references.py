"""A dump refers to each weight where it lies, as external data with a checksum.

    float[2,3] w = ["location": "m.onnx", "offset": "71", "length": "24", "checksum": "crc32:…"]

A tensor that its file does not hold as plain bytes is referred to as a whole `TensorProto`.
"""

from __future__ import annotations

import contextlib
import mmap
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphpass.formats import wire
from graphpass.graph.tensors import FileTensor, chunks, is_derived

PLAIN, MESSAGE = "crc32:", "proto-crc32:"
"""A checksum starts with one of these, which says what the bytes are."""


class Reference(NamedTuple):
    """The fields are ONNX's keys for external data."""

    location: str
    offset: int
    length: int
    checksum: str


def checksum(kind: str, parts: Iterable[bytes | memoryview]) -> str:
    crc = 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    return f"{kind}{crc:08x}"


def is_model_file(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


class WeightIndex:
    """The index finds tensors in the files of a model, of which the first is its own."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = [file.absolute() for file in files]
        self._checksums: dict[tuple[Path, int, int], str] = {}

    def reference(self, tensor: ir.TensorProtocol) -> Reference | None:
        if not self._files or is_derived(tensor):
            return None
        if isinstance(tensor, FileTensor):
            place = tensor.path, tensor.offset, tensor.nbytes
            if place not in self._checksums:
                self._checksums[place] = checksum(PLAIN, chunks(tensor))
            found = Reference(self._location(tensor.path), *place[1:], self._checksums[place])
        elif (stored := self._small_tensors.get(_contents(tensor))) is not None:
            found = stored
        else:
            return None
        return found if found.location.isprintable() else None

    def _location(self, file: Path) -> str:
        """The path is from the working folder, as the text is saved there or beside the model."""
        is_below = file.is_relative_to(Path.cwd()) and ".." not in file.parts
        return file.relative_to(Path.cwd() if is_below else self._files[0].parent).as_posix()

    @cached_property
    def _small_tensors(self) -> dict[object, Reference]:
        """Loading has left the others where they lie, so these go by their contents."""
        found: dict[object, Reference] = {}
        for file in (self._files[0], *filter(is_model_file, self._files[1:])):
            with contextlib.suppress(OSError, ValueError, TypeError, DecodeError):  # It is text.
                found |= self._tensors_in(file)
        return found

    def _tensors_in(self, path: Path) -> Iterator[tuple[object, Reference]]:
        if not path.is_file():  # A pipe cannot be read again.
            return
        location = self._location(path)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for whole, raw in wire.parsed_tensors(data):
                proto = onnx.TensorProto.FromString(data[whole.offset : sum(whole)])
                if not proto.external_data:
                    span, kind = (whole, MESSAGE) if raw is None else (raw, PLAIN)
                    mark = checksum(kind, [data[span.offset : sum(span)]])
                    contents = _contents(ir.serde.deserialize_tensor(proto))
                    yield contents, Reference(location, *span, mark)


def _contents(tensor: ir.TensorProtocol) -> object:
    is_text = tensor.dtype == ir.DataType.STRING
    data = tuple(tensor.numpy().ravel().tolist()) if is_text else tensor.tobytes()
    return tensor.dtype, tensor.shape.numpy(), data
