"""Reading a state dict from an .npz or .safetensors file."""

from __future__ import annotations

from pathlib import Path

import safetensors.numpy

from graphpass.errors import InputError, reading
from graphpass.formats.arrays import read_arrays
from graphpass.graph.constants import Array

_HOW = "Save the state dict with numpy.savez or safetensors.torch.save_file"


def read_weights(path: Path) -> dict[str, Array]:
    with reading(path):
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        if is_zip and isinstance(arrays := read_arrays(path, _HOW), dict):
            return arrays
        return _from_safetensors(path)


def _from_safetensors(path: Path) -> dict[str, Array]:
    try:
        return safetensors.numpy.load_file(path)
    except (AttributeError, TypeError) as error:  # numpy has no type of that name.
        raise InputError(f"{path}: an element type is not supported: {error}") from error
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is not an .npz or .safetensors file, or is damaged. {_HOW}"
        ) from error
