"""Reading a state dict from an .npz or .safetensors file."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx_ir as ir
import safetensors

from graphpass.errors import InputError, reading
from graphpass.formats.arrays import read_arrays
from graphpass.graph.constants import Array

_DTYPES = {
    "BOOL": ir.DataType.BOOL,
    "BF16": ir.DataType.BFLOAT16,
    "F16": ir.DataType.FLOAT16,
    "F32": ir.DataType.FLOAT,
    "F64": ir.DataType.DOUBLE,
    "U8": ir.DataType.UINT8,
    **{f"I{bits}": ir.DataType[f"INT{bits}"] for bits in (8, 16, 32, 64)},
}
_HOW = "Save the state dict with numpy.savez or safetensors.torch.save_file"


def read_weights(path: Path) -> dict[str, Array]:
    with reading(path):
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        return _from_npz(path) if is_zip else _from_safetensors(path)


def _from_npz(path: Path) -> dict[str, Array]:
    arrays = read_arrays(path)
    if not isinstance(arrays, dict) or any(name.endswith("data.pkl") for name in arrays):
        raise InputError(
            f"{path} is a PyTorch checkpoint, which would have to be unpickled. {_HOW}"
        )
    return arrays


def _from_safetensors(path: Path) -> dict[str, Array]:
    try:
        return {
            name: np.frombuffer(entry["data"], _DTYPES[entry["dtype"]].numpy()).reshape(
                entry["shape"]
            )
            for name, entry in safetensors.deserialize(path.read_bytes())
        }
    except KeyError as error:
        raise InputError(f"{path}: the element type {error} is not supported") from error
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is not an .npz or .safetensors file, or is damaged. {_HOW}"
        ) from error
