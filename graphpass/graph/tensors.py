"""These tensors take no memory until something reads them."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from graphpass.errors import InputError

LARGE_BYTES = 2**16
_CHUNK_BYTES = 2**22


class FileTensor(ir.LazyTensor):
    """A stretch of a model's file or data file, which is mapped only while it is in use."""

    def __init__(self, path: Path, offset: int, like: ir.TensorProtocol) -> None:
        super().__init__(
            self._map,
            like.dtype,
            ir.Shape(like.shape.numpy()),
            name=like.name,
            doc_string=like.doc_string,
            metadata_props=dict(like.metadata_props),
        )
        self.path, self.offset = path.absolute(), offset

    def _map(self) -> ir.TensorProtocol:
        data = np.empty(0, np.uint8)
        if self.nbytes:
            skipped = self.offset % mmap.ALLOCATIONGRANULARITY
            with self.path.open("rb") as file:
                length, start = self.nbytes + skipped, self.offset - skipped
                mapped = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start)
            data = np.frombuffer(mapped, np.uint8, offset=skipped)
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(data, self.dtype, shape=self.shape)
        return ir.Tensor(data.view(self.dtype.numpy()).reshape(self.shape.numpy()), self.dtype)


def derived_tensor(
    compute: Callable[[], NDArray[Any]], dtype: ir.DataType, shape: Sequence[int]
) -> ir.TensorProtocol:
    """Wrap a computed array. A large one is computed anew for each reader, to spare memory."""

    def tensor() -> ir.TensorProtocol:
        return ir.Tensor(np.asarray(compute(), order="C").reshape(shape), dtype)

    lazy = ir.LazyTensor(tensor, dtype, ir.Shape(shape))
    return lazy if lazy.nbytes >= LARGE_BYTES else ir.Tensor(np.array(lazy.numpy()), dtype)


def is_derived(tensor: ir.TensorProtocol) -> bool:
    return isinstance(tensor, ir.LazyTensor) and not isinstance(tensor, FileTensor)


def chunks(tensor: ir.TensorProtocol) -> Iterator[bytes | memoryview]:
    """Yield the bytes of a numeric tensor as ONNX stores them."""
    if isinstance(tensor, FileTensor):
        yield from file_chunks(tensor.path, tensor.offset, tensor.nbytes)
    elif is_derived(tensor):
        yield tensor.numpy().reshape(-1).view(np.uint8).data
    else:
        yield tensor.tobytes()


def file_chunks(path: Path, offset: int, length: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        for done in range(0, length, _CHUNK_BYTES):
            wanted = min(_CHUNK_BYTES, length - done)
            if len(chunk := file.read(wanted)) < wanted:
                raise InputError(f"{path} was cut short while it was being read")
            yield chunk
