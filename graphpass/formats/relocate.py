"""Moving the weights of finished models into the data files that their originals had."""

from __future__ import annotations

import hashlib
import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from graphpass.formats.protos import graphs_and_functions
from graphpass.formats.save import append_aligned
from graphpass.formats.weights import data_files
from graphpass.graph.tensors import FileTensor
from graphpass.graph.walk import nested_graphs


@dataclass(frozen=True)
class DataLayout:
    """A model's data files, by their paths from its folder."""

    sizes: Mapping[str, int]
    homes: Mapping[str, str]
    """The file of each initializer."""


def layout_of(model: ir.Model, folder: Path) -> DataLayout:
    names = {file.absolute(): file.relative_to(folder).as_posix() for file in data_files(model)}
    homes = {
        name: names[value.const_value.path]
        for graph in nested_graphs(model.graph)
        for name, value in graph.initializers.items()
        if isinstance(value.const_value, FileTensor) and value.const_value.path in names
    }
    return DataLayout({name: file.stat().st_size for file, name in names.items()}, homes)


class DataFiles:
    """Several models may write to one file, and then share the weights that are equal."""

    def __init__(self) -> None:
        self._offsets: dict[tuple[Path, bytes], int] = {}

    def relocate(self, model: Path, data: Path, folder: Path, layout: DataLayout) -> None:
        """Copy the weights from `data` into `folder`, and point the model at them.

        A weight goes where it was, and a new one to the file that has shrunk most.
        """
        proto, room = onnx.ModelProto.FromString(model.read_bytes()), dict(layout.sizes)
        graphs = (g for g in graphs_and_functions(proto) if isinstance(g, onnx.GraphProto))
        tensors = [
            tensor for graph in graphs for tensor in graph.initializer if tensor.external_data
        ]
        tensors.sort(key=lambda tensor: tensor.name not in layout.homes)
        earlier = dict(self._offsets)
        with data.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
            for tensor in tensors:
                entries = {entry.key: entry for entry in tensor.external_data}
                start, length = (int(entries[key].value) for key in ("offset", "length"))
                name = layout.homes.get(tensor.name) or max(room, key=room.__getitem__)
                room[name] -= length
                with memoryview(whole)[start : start + length] as weight:
                    key = (folder / name).resolve(), hashlib.sha256(weight).digest()
                    if key not in earlier:
                        with key[0].open("ab") as target:
                            self._offsets[key] = append_aligned([weight], target)
                entries["location"].value, entries["offset"].value = name, str(self._offsets[key])
        model.write_bytes(proto.SerializeToString())
