"""A model stores its tensors in its own file, or in files beside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphpass.errors import InputError
from graphpass.formats import protos
from graphpass.formats.references import MESSAGE, PLAIN, checksum
from graphpass.formats.wire import Span
from graphpass.graph.constants import tensor_of
from graphpass.graph.state import Key
from graphpass.graph.tensors import FileTensor, file_chunks
from graphpass.graph.walk import all_graphs

Checksums: TypeAlias = Mapping[tuple[Path, int, int], str]
"""Each goes by a location, an offset and a length."""

_DATA_FILES: Key[list[Path]] = Key("data_files", show=None)


def attach_inline_data(model: ir.Model, path: Path, spans: Mapping[str, Span]) -> None:
    for name, span in spans.items():
        value = model.graph.initializers.get(name)
        if value is None or value.const_value is None or value.const_value.nbytes != span.length:
            raise InputError(f"malformed model: the data of {name!r} does not fit its shape")
        value.const_value = FileTensor(path, span.offset, value.const_value)


def attach_external_data(model: ir.Model, path: Path | None, checksums: Checksums) -> None:
    """Point external tensors at their files, and check that the data is all there."""
    files = _DataFiles(path)
    replace_tensors(model, partial(files.attach, checksums=checksums))
    _DATA_FILES.set(model, list(files.sizes))


def checksums_in(proto: onnx.ModelProto) -> Checksums:
    """Return those of a dump's references, which onnx-ir would drop."""
    found = {}
    for tensor in (tensor for tensor in protos.tensors(proto) if tensor.external_data):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        try:
            offset, length = (int(entries.get(key, 0)) for key in ("offset", "length"))
        except ValueError:
            offset = length = -1
        if min(offset, length) < 0:
            raise InputError(f"malformed model: {tensor.name!r} has a bad offset or length")
        if entries.get("checksum", "").startswith((PLAIN, MESSAGE)):
            found[Path(entries.get("location", "")), offset, length] = entries["checksum"]
    return found


class _DataFiles:
    def __init__(self, model: Path | None) -> None:
        self._folder = Path() if model is None else model.parent
        # In a Hugging Face cache, the model and its data are both links into one folder of blobs.
        self._homes = [self._folder.resolve(), *([] if model is None else [model.resolve().parent])]
        self.sizes: dict[Path, int] = {}

    def attach(self, tensor: ir.TensorProtocol, checksums: Checksums) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        location, offset = Path(tensor.location), tensor.offset or 0
        mark = checksums.get((location, offset, tensor.length or 0))
        file = self._find(location, is_reference=mark is not None)
        misfit = InputError(f"malformed model: the data of {tensor.name!r} does not fit its shape")
        if mark is not None:
            self._require_unchanged(file, tensor, mark)
        if mark is not None and mark.startswith(MESSAGE):
            if (decoded := _decoded(file, tensor)) is None:
                raise misfit
            return decoded
        if tensor.dtype == ir.DataType.STRING or tensor.length not in (None, 0, tensor.nbytes):
            raise misfit
        if offset + tensor.nbytes > self.sizes[file]:
            raise InputError(f"its data file {str(location)!r} is truncated")
        return FileTensor(file, offset, tensor)

    def _find(self, location: Path, is_reference: bool) -> Path:
        label, file = f"data file {str(location)!r}", self._folder / location
        if location.is_absolute() or ".." in location.parts:
            raise InputError(f"the {label} lies outside the model's folder")
        if is_reference:  # The text may have been saved in any folder on the way to the file.
            tails = (location.parts[start:] for start in range(len(location.parts)))
            file = next(filter(Path.is_file, (self._folder.joinpath(*t) for t in tails)), file)
        if file not in self.sizes:
            if not file.is_file() and is_reference:
                raise InputError(
                    f"its weights lie in {str(location)!r}, which has moved or is not in its "
                    "folder. Keep a dump beside the model that it was made from"
                )
            if not file.is_file():
                raise InputError(f"its {label} is missing from its folder")
            if not any(map(file.resolve().is_relative_to, self._homes)):
                raise InputError(f"the {label} links out of the model's folder. Copy it there")
            self.sizes[file] = file.stat().st_size
        return file

    def _require_unchanged(self, file: Path, tensor: ir.ExternalTensor, mark: str) -> None:
        kind = MESSAGE if mark.startswith(MESSAGE) else PLAIN
        offset, length = tensor.offset or 0, tensor.length or tensor.nbytes
        is_there = offset + length <= self.sizes[file]
        if not is_there or checksum(kind, file_chunks(file, offset, length)) != mark:
            raise InputError(
                f"{file} has changed since this dump was made, and no longer holds its weights. "
                "Restore that file, or dump it again"
            )


def _decoded(file: Path, tensor: ir.ExternalTensor) -> ir.TensorProtocol | None:
    """Read the `TensorProto` that a reference leads to, if it has the declared type and shape."""
    data = b"".join(file_chunks(file, tensor.offset or 0, tensor.length or 0))
    try:
        proto = onnx.TensorProto.FromString(data)
    except DecodeError:
        return None
    is_as_declared = (proto.data_type, tuple(proto.dims)) == (tensor.dtype, tensor.shape.numpy())
    if not is_as_declared or proto.data_location:
        return None
    proto.name = tensor.name or ""
    return ir.serde.deserialize_tensor(proto)


def data_files(model: ir.Model) -> list[Path]:
    """Return the files beside a loaded model that its weights were stored in."""
    return _DATA_FILES.get(model) or []


def stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Yield every initializer and tensor attribute."""
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value.const_value
        for attribute in (a for node in graph for a in node.attributes.values()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                yield tensor_of(attribute)
            elif attribute.type == ir.AttributeType.TENSORS and not attribute.is_ref():
                yield from attribute.as_tensors()


def replace_tensors(
    model: ir.Model, replacement: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replacement(value.const_value)
        for node in graph:
            for name, held in list(node.attributes.items()):
                if held.type == ir.AttributeType.TENSOR and not held.is_ref():
                    if (tensor := replacement(tensor_of(held))) is not held.value:
                        node.attributes[name] = ir.AttrTensor(name, tensor, held.doc_string)
                elif held.type == ir.AttributeType.TENSORS and not held.is_ref():
                    tensors = list(map(replacement, held.as_tensors()))
                    node.attributes[name] = ir.AttrTensors(name, tensors, held.doc_string)
