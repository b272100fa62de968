"""A model stores its tensors in its own file, or in files beside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import onnx_ir as ir

from graphpass.errors import InputError
from graphpass.formats.wire import Span
from graphpass.graph.constants import tensor_of
from graphpass.graph.state import Key
from graphpass.graph.tensors import FileTensor
from graphpass.graph.walk import all_graphs

_DATA_FILES: Key[list[Path]] = Key("data_files", show=None)


def attach_inline_data(model: ir.Model, path: Path, spans: Mapping[str, Span]) -> None:
    for name, span in spans.items():
        value = model.graph.initializers.get(name)
        if value is None or value.const_value is None or value.const_value.nbytes != span.length:
            raise InputError(f"malformed model: the data of {name!r} does not fit its shape")
        value.const_value = FileTensor(path, span.offset, value.const_value)


def attach_external_data(model: ir.Model, path: Path | None) -> None:
    """Point external tensors at their files, and check that the data is all there."""
    folder = Path() if path is None else path.parent
    # In a Hugging Face cache, the model and its data are both links into one folder of blobs.
    homes = [folder.resolve(), *([] if path is None else [path.resolve().parent])]
    sizes: dict[Path, int] = {}

    def attach(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        location, offset = Path(tensor.location), tensor.offset or 0
        label, file = f"data file {str(location)!r}", folder / location
        if location.is_absolute() or ".." in location.parts:
            raise InputError(f"the {label} lies outside the model's folder")
        if file not in sizes:
            if not file.is_file():
                raise InputError(f"its {label} is missing from its folder")
            if not any(map(file.resolve().is_relative_to, homes)):
                raise InputError(f"the {label} links out of the model's folder")
            sizes[file] = file.stat().st_size
        if (
            tensor.dtype == ir.DataType.STRING
            or offset < 0
            or tensor.length not in (None, 0, tensor.nbytes)
        ):
            raise InputError(f"malformed model: the data of {tensor.name!r} does not fit its shape")
        if offset + tensor.nbytes > sizes[file]:
            raise InputError(f"its {label} is truncated")
        return FileTensor(file, offset, tensor)

    _replace_tensors(model, attach)
    _DATA_FILES.set(model, list(sizes))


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


def _replace_tensors(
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
