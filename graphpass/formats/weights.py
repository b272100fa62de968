"""Tensors that are stored in files beside the model."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from graphpass.errors import InputError
from graphpass.graph.walk import nested_graphs, root_graphs

DATA_FILES = "graphpass.data_files"


def attach_external_data(model: ir.Model, folder: Path) -> None:
    """Point external tensors at their files, and check that the data is all there."""
    sizes: dict[Path, int] = {}
    for tensor in stored_tensors(model):
        if not isinstance(tensor, ir.ExternalTensor):
            continue
        location = Path(tensor.location)
        if location.is_absolute() or ".." in location.parts:
            raise InputError(f"the data file {str(location)!r} lies outside the model's folder")
        tensor.base_dir = folder.absolute()
        path = folder / location
        if path not in sizes:
            if not path.is_file():
                raise InputError(f"its data file {str(location)!r} is missing from its folder")
            if not path.resolve().is_relative_to(folder.resolve()):
                raise InputError(f"the data file {str(location)!r} links out of the model's folder")
            sizes[path] = path.stat().st_size
        if (tensor.offset or 0) + tensor.nbytes > sizes[path]:
            raise InputError(f"its data file {str(location)!r} is truncated")
    model.meta[DATA_FILES] = list(sizes)


def data_files(model: ir.Model) -> list[Path]:
    """The files that a loaded model's weights were stored in."""
    files: list[Path] = model.meta.get(DATA_FILES, [])
    return files


def stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Every initializer and tensor attribute."""
    for root in root_graphs(model):
        for graph in nested_graphs(root):
            for value in graph.initializers.values():
                if value.const_value is not None:
                    yield value.const_value
            for attribute in (a for node in graph for a in node.attributes.values()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield attribute.as_tensor()
                elif attribute.type == ir.AttributeType.TENSORS and not attribute.is_ref():
                    yield from attribute.as_tensors()
